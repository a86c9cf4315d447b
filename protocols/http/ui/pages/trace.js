import { apiPath, streamJsonLines } from "../lib/api.js";
import { h, isolateText, patchChildren } from "../lib/dom.js";
import {
  formatBytes,
  formatTime,
  formatCount,
  formatPlural,
  formatIdentifier,
} from "../lib/format.js";
import {
  renderBadge,
  renderButton,
  renderEmptyState,
  renderHeading,
  renderMuted,
  renderNotice,
  renderProtocolBadge,
  renderRoutingKey,
  renderRelativeTime,
} from "../parts/basics.js";
import { renderCheckbox, renderForm, renderInput, renderRow } from "../parts/form.js";
import { renderExchangeLink, renderLink } from "../parts/links.js";
import { renderPanel } from "../parts/list.js";
import { renderPreview, renderViewButton } from "../parts/message.js";

/** @import { View } from "../lib/view.js" */

/** Only the first messages are kept, so that the list does not shift while it is being read. */
const MESSAGES_MAX = 100;
const EVENTS_PER_MESSAGE_MAX = 40;
const QUEUES_SHOWN = 6;
const RENDER_INTERVAL_MS = 200;

const FILTERS = [
  ["exchange", "Exchange", "any"],
  ["key", "Routing key", "such as plant.*.temp"],
  ["queue", "Queue", "any"],
  ["client", "Client", "user, id or connection"],
  ["message_id", "Message id", "any"],
];

/** @type {Record<string, string>} */
const TONES = {
  acked: "green",
  held: "violet",
  requeued: "amber",
  dead_lettered: "amber",
  discarded: "red",
};

/** The events of one trace session, grouped by message. */
class Recording {
  /** @type {Map<unknown, { events: TraceEvent[], overflowCount: number }>} */
  traces = new Map();
  /** @type {"idle" | "tracing" | "stopped"} */
  state = "idle";
  abortController = new AbortController();
  omittedEventCount = 0;
  skippedEventCount = 0;
  /** @type {string[]} */
  missingNodes = [];
  errorMessage = "";

  /** @param {TraceEvent} event */
  add(event) {
    const id = event.trace_id ?? Symbol();
    const trace = this.traces.get(id);
    if (event.event === "started") this.state = "tracing";
    else if (event.event === "skipped") this.skippedEventCount += event.count ?? 0;
    else if (event.event === "missing") this.missingNodes = event.nodes ?? [];
    else if (trace && trace.events.length < EVENTS_PER_MESSAGE_MAX) trace.events.push(event);
    else if (trace) trace.overflowCount += 1;
    else if (this.traces.size < MESSAGES_MAX)
      this.traces.set(id, { events: [event], overflowCount: 0 });
    else this.omittedEventCount += 1;
  }
}

/** @param {View} view */
export function renderTracePage(view) {
  let recording = new Recording();
  let timer = 0;
  const status = h("div", { class: "actions", role: "status" });
  const results = h("div", { class: "live" });
  function renderRecording() {
    timer = 0;
    const stopRecording = () => recording.abortController.abort();
    patchChildren(
      status,
      recording.state === "tracing" && [
        renderBadge("Tracing", "good"),
        renderButton("Stop", stopRecording),
      ],
    );
    patchChildren(results, renderTraces(view, recording));
  }

  /** @param {Record<string, string | undefined>} filters */
  async function recordTrace(filters) {
    recording.abortController.abort();
    const thisRecording = (recording = new Recording());
    const signal = AbortSignal.any([view.signal, thisRecording.abortController.signal]);
    try {
      for await (const event of streamJsonLines(apiPath`trace/${view.vhost}`, filters, signal)) {
        thisRecording.add(event);
        timer ||= window.setTimeout(renderRecording, RENDER_INTERVAL_MS);
      }
      thisRecording.errorMessage = "The broker ended the trace.";
    } catch (error) {
      if (!signal.aborted)
        thisRecording.errorMessage = `The trace failed: ${/** @type {Error} */ (error).message}`;
    }
    thisRecording.state = "stopped";
    renderRecording();
  }

  const fields = renderRow(
    FILTERS.map(([name, label, placeholder]) =>
      renderInput(label, name, { value: view.params[name], placeholder }),
    ),
  );
  const buttons = [
    renderCheckbox("Show bodies", "bodies", Boolean(view.params.bodies)),
    status,
    h("button", { class: "primary" }, "Start trace"),
  ];
  const controls = renderForm(fields, buttons, async (values) => {
    const entries = FILTERS.map(([name]) => [name, values[name] || undefined]);
    const filters = { ...Object.fromEntries(entries), bodies: values.bodies && "true" };
    view.setParams(filters, "replaceState");
    recordTrace(filters);
  });
  renderRecording();
  return [
    renderHeading("Trace", "Follow messages across protocols, from publish to acknowledgement."),
    renderPanel(controls),
    results,
  ];
}

/**
 * @param {View} view
 * @param {Recording} recording
 */
function renderTraces(
  view,
  { traces, state, omittedEventCount, skippedEventCount, missingNodes, errorMessage },
) {
  const items = [...traces.values()].map(({ events, overflowCount }) =>
    h(
      "article",
      { class: "message-trace" },
      renderSummary(view, events[0]),
      h(
        "ol",
        {},
        events.map((event) => renderEvent(view.vhost, event, events[0].time)),
      ),
      overflowCount > 0 && renderMuted(`and ${formatPlural(overflowCount, "more event")}`),
    ),
  );
  const emptyState =
    state === "tracing"
      ? renderEmptyState(
          "Waiting for a message",
          "Each matching message appears here with its events.",
        )
      : renderEmptyState(
          "No trace is running",
          "Set filters if the broker is busy, then start a trace.",
        );
  return [
    h(
      "div",
      { class: "live" },
      errorMessage && renderNotice("bad", isolateText(errorMessage)),
      missingNodes.length > 0 &&
        renderNotice(
          "warn",
          "The events of ",
          isolateText(missingNodes.join(", ")),
          " are missing.",
        ),
      skippedEventCount > 0 &&
        renderNotice(
          "warn",
          `The broker skipped ${formatPlural(skippedEventCount, "event")} under load. Narrow the filters.`,
        ),
      omittedEventCount > 0 &&
        renderNotice(
          "info",
          `Following the first ${MESSAGES_MAX} messages. ${formatCount(omittedEventCount)} events of later ones are not shown.`,
        ),
    ),
    renderPanel(items.length > 0 ? items : emptyState),
  ];
}

/**
 * @param {View} view
 * @param {TraceEvent} firstEvent
 */
function renderSummary(view, firstEvent) {
  const message = /** @type {Message} */ ({ properties: {}, ...firstEvent });
  return h(
    "header",
    {},
    h("time", {}, formatTime(firstEvent.time)),
    firstEvent.routing_key !== undefined && renderRoutingKey(firstEvent.routing_key),
    firstEvent.exchange !== undefined &&
      h("span", {}, renderMuted("on "), renderExchangeLink(view.vhost, firstEvent.exchange)),
    firstEvent.message_id && renderMuted(["id ", isolateText(firstEvent.message_id)]),
    firstEvent.payload_bytes !== undefined && renderMuted(formatBytes(firstEvent.payload_bytes)),
    firstEvent.payload !== undefined && [
      h("span", { class: "body" }, renderPreview(message)),
      renderViewButton(view, message),
    ],
  );
}

/**
 * @param {string} vhost
 * @param {TraceEvent} event
 * @param {number} start
 */
function renderEvent(vhost, { event, time, count: messageCount = 1, ...rest }, start) {
  const { client, queue, queues, reason, due, node } = rest;
  const queueLinks = queues
    ?.slice(0, QUEUES_SHOWN)
    .map((name, index) => [index > 0 && ", ", renderLink("queue", vhost, name)]);
  const details = [
    messageCount > 1 && `${formatCount(messageCount)} messages `,
    client && [renderMuted(event === "delivered" ? "to " : "by "), renderClient(vhost, client)],
    queue !== undefined && [
      renderMuted(event === "delivered" ? " from " : " in "),
      renderLink("queue", vhost, queue),
    ],
    queueLinks?.length ? [renderMuted(" routed to "), queueLinks] : null,
    queues &&
      queues.length > QUEUES_SHOWN &&
      renderMuted(` and ${formatCount(queues.length - QUEUES_SHOWN)} more`),
    reason && [
      " ",
      renderBadge(reason.replaceAll("_", " "), event === "discarded" ? "bad" : "warn"),
    ],
    due && [renderMuted(" due "), renderRelativeTime(due)],
    node !== undefined && renderMuted([" · ", isolateText(node)]),
  ];
  return h(
    "li",
    { class: TONES[event] ?? "blue" },
    h("b", {}, formatIdentifier(event).replace("Dead l", "Dead-l")),
    h("span", {}, details),
    h("time", {}, `+${formatCount(time - start)} ms`),
  );
}

/**
 * @param {string} vhost
 * @param {NonNullable<TraceEvent["client"]>} client
 */
function renderClient(vhost, { name, protocol, user, client_id }) {
  const label = isolateText(client_id ?? user);
  // An HTTP request has no connection page to link to.
  return [
    protocol === "http" ? label : renderLink("connection", vhost, name, label),
    " ",
    renderProtocolBadge(protocol),
  ];
}
