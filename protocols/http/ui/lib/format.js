// Formatting of numbers, sizes and times for display.

const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const decimalFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/** @type {[string, number][]} */
const TIME_UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export const formatCount = (number = 0) => integerFormat.format(number);

export const formatCompact = (number = 0) =>
  (number < 1 ? decimalFormat : compactFormat).format(number);

export const formatRate = (perSecond = 0) => `${formatCompact(perSecond)}/s`;

/**
 * @param {number} number
 * @param {string} noun
 */
export const formatPlural = (number, noun) =>
  `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

export function formatBytes(size = 0) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  const scaled = size / 1024 ** power;
  const numberFormat = power === 0 || scaled >= 100 ? integerFormat : decimalFormat;
  return `${numberFormat.format(scaled)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * Formats `ms` with its two largest units, as in "3 h 20 min".
 * @param {number} ms
 */
export function formatDuration(ms) {
  const seconds = Math.max(Math.round(ms / 1000), 0);
  const index = TIME_UNITS.findIndex(([, size]) => seconds >= size);
  if (index < 0 || index === TIME_UNITS.length - 1) return `${seconds} s`;
  const [[unit, size], [smallUnit, smallSize]] = TIME_UNITS.slice(index);
  const remainder = Math.floor((seconds % size) / smallSize);
  return `${formatCount(Math.floor(seconds / size))} ${unit}${remainder ? ` ${remainder} ${smallUnit}` : ""}`;
}

/** @param {number} time */
export const formatRelativeTime = (time) =>
  time > Date.now()
    ? `in ${formatDuration(time - Date.now())}`
    : `${formatDuration(Date.now() - time)} ago`;

/** @param {number} time */
export const formatTime = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @param {number} time */
export const formatDateTime = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

/**
 * Formats a snake_case identifier as a label: `delivery_limit` becomes "Delivery limit".
 * @param {string} identifier
 */
export const formatIdentifier = (identifier) =>
  identifier.replaceAll("_", " ").replace(/^./, (firstLetter) => firstLetter.toUpperCase());

/**
 * @param {Counters | undefined} counters
 * @param {string} name
 * @returns {number}
 */
export const getRate = (counters, name) => counters?.[`${name}_details`]?.rate ?? 0;
