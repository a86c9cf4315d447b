/** An integer that a double would round, such as a 64-bit id in a header. */
class LargeInteger {
  /** @param {string} digits */
  constructor(digits) {
    this.digits = digits;
  }

  valueOf() {
    return Number(this.digits);
  }

  toJSON() {
    return JSON.rawJSON(this.digits);
  }
}

/**
 * Parses JSON without rounding large integers, so that `JSON.stringify` reproduces them exactly.
 * @param {string} text
 */
export const parseJson = (text) =>
  JSON.parse(text, (_key, value, context) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER
      ? new LargeInteger(context.source)
      : value,
  );

/**
 * Parses the text of an input field as JSON. Returns `text` unchanged if it is not valid JSON.
 * @param {string} text
 * @returns {unknown}
 */
export function parseInputValue(text) {
  try {
    return parseJson(text);
  } catch {
    return text;
  }
}

/**
 * Formats `value` for an input field. The inverse of `parseInputValue`.
 * @param {unknown} value
 */
export const formatInputValue = (value) =>
  typeof value === "string" && value !== "" && parseInputValue(value) === value
    ? value
    : JSON.stringify(value);
