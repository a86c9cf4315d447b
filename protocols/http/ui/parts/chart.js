// Line charts over time. The legend gives the latest values, or those under the pointer.

import { h, patchChildren, svg } from "../lib/dom.js";
import { formatBytes, formatTime, formatCompact, formatCount, formatRate } from "../lib/format.js";
import { renderCard } from "./basics.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Poller } from "../lib/view.js" */

/** @typedef {[time: number, value: number]} Point */
/** @typedef {{ label: string, tone: string, points: Point[] }} Series */
/** @typedef {(value: number) => string} Formatter */
/** @typedef {{ value: Formatter, tick: Formatter, base: number }} Unit */

/** @satisfies {Record<string, Unit>} */
export const UNITS = {
  messages: { value: formatCount, tick: formatCompact, base: 1000 },
  rate: { value: formatRate, tick: formatCompact, base: 1000 },
  bytes: { value: formatBytes, tick: formatBytes, base: 1024 },
};

/** The length of the history that the broker keeps. */
export const HISTORY_MS = 600_000;
const SPAN_MIN_MS = 20_000;
const HEIGHT = 168;
const MARGIN = { top: 10, right: 8, bottom: 24 };
const TIME_STEPS_MS = [5000, 10_000, 15_000, 30_000, 60_000, 120_000, 300_000];
const TIME_LABEL_WIDTH = 80;

/**
 * @template T
 * @param {string} title
 * @param {Unit} unit
 * @param {Poller<T>} poller
 * @param {(value: T) => Series[]} readSeries
 * @param {Child} [note]
 */
export function renderChart(title, unit, poller, readSeries, note) {
  /** @type {Series[]} */
  let series = [];
  /** @type {number | undefined} */
  let cursorTime;
  const legend = h("ul", { class: "legend" });
  const plot = h("div", {
    class: "plot",
    tabindex: 0,
    role: "img",
    "aria-label": `${title} over time`,
  });
  const listTimes = () => series[0]?.points.map(([time]) => time) ?? [];

  function drawChart() {
    if (plot.clientWidth > 0)
      patchChildren(
        plot,
        renderPlot(computeScales(series, unit, plot.clientWidth), series, cursorTime),
      );
    const renderLegendEntry = (/** @type {Series} */ { label, tone, points }) =>
      h(
        "li",
        { class: tone },
        label,
        h("b", {}, unit.value(findNearestPoint(points, cursorTime)?.[1] ?? 0)),
      );
    patchChildren(
      legend,
      series.length > 0
        ? series.map(renderLegendEntry)
        : h("li", { class: "idle" }, "No data in the last ten minutes"),
    );
  }
  const setCursor = (/** @type {number | undefined} */ time) => ((cursorTime = time), drawChart());

  plot.onpointermove = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    setCursor(
      findNearestPoint(
        series[0]?.points ?? [],
        computeScales(series, unit, width).time(clientX - left),
      )?.[0],
    );
  };
  plot.onpointerleave = plot.onblur = () => setCursor(undefined);
  plot.onkeydown = ({ key }) => {
    if (key === "ArrowLeft")
      setCursor(listTimes().findLast((time) => time < (cursorTime ?? Infinity)) ?? cursorTime);
    if (key === "ArrowRight")
      setCursor(listTimes().find((time) => time > (cursorTime ?? Infinity)));
  };
  const resizeObserver = new ResizeObserver(drawChart);
  resizeObserver.observe(plot);
  poller.view.signal.addEventListener("abort", () => resizeObserver.disconnect());
  poller.subscribe((value) => ((series = readSeries(value)), drawChart()));
  return renderCard(title, h("div", { class: "chart" }, legend, plot), note);
}

/**
 * Returns a `readSeries` function that records each polled value, for metrics with no history.
 * @template T
 * @param {[label: string, tone: string, read: (value: T) => number | undefined][]} lines
 * @returns {(value: T) => Series[]}
 */
export function createSeriesRecorder(...lines) {
  /** @type {Series[]} */
  const series = lines.map(([label, tone]) => ({ label, tone, points: [] }));
  return (value) => {
    const now = Date.now();
    series.forEach((line, index) => {
      line.points = line.points.filter(([time]) => time > now - HISTORY_MS);
      line.points.push([now, lines[index][2](value) ?? 0]);
    });
    return series;
  };
}

/**
 * @param {MetricDetails | undefined} details
 * @returns {Point[]} the broker's samples, oldest first
 */
export const toSamplePoints = (details) =>
  (details?.samples ?? [])
    .map(({ timestamp, sample }) => /** @type {Point} */ ([timestamp, sample]))
    .reverse();

/**
 * @param {MetricDetails | undefined} details
 * @returns {Point[]} the counter's rate per second between consecutive samples
 */
export function toRatePoints(details) {
  const totals = toSamplePoints(details);
  return totals.slice(1).map(([time, total], index) => {
    const [previousTime, previousTotal] = totals[index];
    return [time, Math.max(((total - previousTotal) * 1000) / (time - previousTime), 0)];
  });
}

/**
 * @param {Point[]} points
 * @param {number | undefined} time
 */
function findNearestPoint(points, time) {
  if (time === undefined) return points.at(-1);
  const getDistance = (/** @type {Point} */ point) => Math.abs(point[0] - time);
  return points.toSorted((left, right) => getDistance(left) - getDistance(right)).at(0);
}

/**
 * @param {Series[]} series
 * @param {Unit} unit
 * @param {number} width
 */
function computeScales(series, unit, width) {
  const points = series.flatMap((line) => line.points);
  const times = points.length > 0 ? points.map(([time]) => time) : [Date.now()];
  const end = Math.max(...times);
  const span = Math.max(end - Math.min(...times), SPAN_MIN_MS);
  const highest = Math.max(...points.map(([, value]) => value), 2);
  const step = roundStep(highest / 4, unit.base);
  const top = Math.ceil(highest / step) * step;
  const left = unit.base === 1024 ? 60 : 40;
  const plotWidth = width - left - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const timeStep =
    TIME_STEPS_MS.find((ms) => (ms / span) * plotWidth > TIME_LABEL_WIDTH) ?? HISTORY_MS;
  return {
    unit,
    width,
    left,
    bottom,
    valueTicks: listMultiples(step, 0, top),
    timeTicks: listMultiples(timeStep, end - span, end - (span * TIME_LABEL_WIDTH) / plotWidth / 4),
    x: (/** @type {number} */ time) => left + plotWidth * (1 - (end - time) / span),
    y: (/** @type {number} */ value) => bottom - (value / top) * (bottom - MARGIN.top),
    time: (/** @type {number} */ x) => end - span * (1 - (x - left) / plotWidth),
  };
}

/**
 * Returns the smallest of 1, 2, 5, 10… times a power of `base` that is at least `minimum`.
 * @param {number} minimum
 * @param {number} base
 */
function roundStep(minimum, base) {
  const scale = base ** Math.max(Math.floor(Math.log(minimum) / Math.log(base)), 0);
  const steps = [1, 2, 5, 10, 20, 50, 100, 200, 500, base];
  return scale * (steps.find((step) => step * scale >= minimum) ?? base);
}

/**
 * @param {number} step
 * @param {number} from
 * @param {number} to
 */
function listMultiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from(
    { length: Math.floor(to / step) - first + 1 },
    (_, index) => (first + index) * step,
  );
}

/**
 * @param {ReturnType<typeof computeScales>} scale
 * @param {Series[]} series
 * @param {number | undefined} cursorTime
 */
function renderPlot(
  { unit, width, left, bottom, valueTicks, timeTicks, x, y },
  series,
  cursorTime,
) {
  const valueAxis = valueTicks.map((value) => [
    svg("line", { class: "gridline", x1: left, x2: width, y1: y(value), y2: y(value) }),
    svg(
      "text",
      { x: left - 8, y: y(value) + 4, "text-anchor": "end" },
      value ? unit.tick(value) : "0",
    ),
  ]);
  /** @type {(time: number, labelX: number) => Element} */
  const renderTimeLabel = (time, labelX) =>
    svg("text", { x: labelX, y: HEIGHT - 4, "text-anchor": "middle" }, formatTime(time));
  const timeAxis =
    cursorTime === undefined
      ? timeTicks.map((time) => renderTimeLabel(time, x(time)))
      : [
          svg("line", { class: "cursor", x1: x(cursorTime), x2: x(cursorTime), y1: 0, y2: bottom }),
          renderTimeLabel(cursorTime, Math.min(x(cursorTime), width - 28)),
        ];
  const lines = series.toReversed().map(({ tone, points }) => {
    const dot = findNearestPoint(points, cursorTime);
    if (!dot) return null;
    const line = `M${points.map(([time, value]) => `${x(time).toFixed(1)} ${y(value).toFixed(1)}`).join("L")}`;
    return svg(
      "g",
      { class: tone },
      svg("path", { class: "area", d: `${line}V${bottom}H${x(points[0][0])}Z` }),
      svg("path", { class: "line", d: line }),
      svg("circle", { cx: x(dot[0]), cy: y(dot[1]), r: 3 }),
    );
  });
  return svg("svg", { width, height: HEIGHT }, valueAxis, timeAxis, lines);
}
