// The state of the open page: its URL parameters and its pollers.
//
// A page URL is `#/PAGE?PARAMETERS`. Resource names are parameters, so any character is allowed.

import { formatQuery } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { session } from "./session.js";

/** @import { Query } from "./api.js" */
/** @import { Child } from "./dom.js" */

const POLL_MS = 2000;
/** The poll delay as a multiple of the response time: a page uses at most 10% of a broker core. */
const POLL_BACKOFF_FACTOR = 10;

/**
 * @param {string} page
 * @param {Query} [query]
 */
export const buildPageUrl = (page, query = {}) => `#/${page}${formatQuery(query)}`;

/**
 * @param {string} page
 * @param {Query} [query]
 */
export const navigateTo = (page, query) => location.assign(buildPageUrl(page, query));

export class View {
  #abortController = new AbortController();
  /** @type {Poller<any>[]} */
  #pollers = [];
  signal = this.#abortController.signal;

  /** @param {(error: Error | undefined) => void} onError called after each poll */
  constructor(onError) {
    const [, page = "", query] = /^#\/([^?]*)\??(.*)/s.exec(location.hash) ?? [];
    this.page = page;
    /** @type {Record<string, string | undefined>} */
    this.params = Object.fromEntries(new URLSearchParams(query));
    this.reportError = () => onError(this.#pollers.find((poller) => poller.error)?.error);
    document.addEventListener("visibilitychange", () => this.#resumePolling(), {
      signal: this.signal,
    });
  }

  /** The vhost for a page that needs exactly one. */
  get vhost() {
    return this.params.vhost ?? (session.vhosts.includes("/") ? "/" : (session.vhosts[0] ?? "/"));
  }

  /** The vhost and name of the resource that a detail page shows. */
  get resource() {
    return { vhost: this.vhost, name: this.params.name ?? "" };
  }

  /**
   * Returns this page's URL with `changes` applied to its parameters.
   * @param {Query} changes
   */
  buildUrl(changes) {
    return buildPageUrl(this.page, { ...this.params, ...changes });
  }

  /**
   * Applies `changes` to the URL parameters and reloads the data, without rebuilding the page.
   * @param {Record<string, string | undefined>} changes
   * @param {"pushState" | "replaceState"} [historyMethod]
   */
  setParams(changes, historyMethod = "pushState") {
    if (this.signal.aborted) return;
    history[historyMethod](null, "", this.buildUrl(changes));
    Object.assign(this.params, changes);
    this.refresh();
  }

  /**
   * Calls `load` now, then every `intervalMs` while the page is open and visible.
   * @template T
   * @param {() => Promise<T>} load
   * @param {number} [intervalMs] `Infinity` to load again only on `refresh`
   */
  async startPolling(load, intervalMs = POLL_MS) {
    const poller = new Poller(this, load, intervalMs, await load());
    this.#pollers.push(poller);
    return poller;
  }

  refresh() {
    for (const poller of this.#pollers) poller.poll();
  }

  close() {
    this.#abortController.abort();
  }

  #resumePolling() {
    for (const poller of this.#pollers) if (poller.intervalMs < Infinity) poller.poll();
  }
}

/** @template T */
export class Poller {
  /** @type {((value: T) => void)[]} */
  #listeners = [];
  #timer = 0;
  #latestRequestId = 0;
  /** @type {Error | undefined} */
  error;

  /**
   * @param {View} view
   * @param {() => Promise<T>} load
   * @param {number} intervalMs
   * @param {T} value
   */
  constructor(view, load, intervalMs, value) {
    this.view = view;
    this.load = load;
    this.intervalMs = intervalMs;
    this.value = value;
    this.#schedulePoll(0);
  }

  /** @param {(value: T) => void} listener called now and after each successful poll */
  subscribe(listener) {
    this.#listeners.push(listener);
    listener(this.value);
  }

  /**
   * Returns an element whose content is rendered again after each successful poll.
   * @param {(value: T) => Child} render
   */
  renderLive(render) {
    const region = h("div", { class: "live" });
    this.subscribe((value) => patchChildren(region, render(value)));
    return region;
  }

  async poll() {
    clearTimeout(this.#timer);
    if (document.hidden || this.view.signal.aborted) return;
    const requestId = ++this.#latestRequestId;
    const start = performance.now();
    const [result] = await Promise.allSettled([this.load()]);
    // Discard a stale response: a later request may have different parameters.
    if (requestId !== this.#latestRequestId || this.view.signal.aborted) return;
    this.#schedulePoll(performance.now() - start);
    this.error = result.status === "rejected" ? result.reason : undefined;
    this.view.reportError();
    if (result.status === "rejected") return;
    this.value = result.value;
    for (const listener of this.#listeners) listener(this.value);
  }

  /** @param {number} elapsedMs */
  #schedulePoll(elapsedMs) {
    const delayMs = Math.max(this.intervalMs, Math.min(elapsedMs * POLL_BACKOFF_FACTOR, 30_000));
    if (delayMs < Infinity) this.#timer = window.setTimeout(() => this.poll(), delayMs);
  }
}
