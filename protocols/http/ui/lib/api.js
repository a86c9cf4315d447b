// Requests to the management API.

import { parseJson } from "./json.js";

/** @typedef {Record<string, string | number | boolean | undefined>} Query */

export class ApiError extends Error {
  /**
   * @param {number} status 0 if no response was received
   * @param {FieldTable} body
   */
  constructor(status, body) {
    super(body.reason ?? `The broker responded with HTTP status ${status}.`);
    this.status = status;
    this.body = body;
  }
}

/**
 * Encodes `name` as a URL path segment. Browsers remove `.` and `..` segments however they are
 * encoded, so a name of only dots gets two more, which the broker strips. A name that equals a
 * literal route segment, as in `queues/detailed`, has its first letter percent-encoded.
 * @param {string} name
 */
function encodeSegment(name) {
  if (["detailed", "without-permissions", "bulk-delete"].includes(name)) {
    return `%${name.charCodeAt(0).toString(16)}${name.slice(1)}`;
  }
  return /^\.+$/.test(name) ? `..${name}` : encodeURIComponent(name);
}

/**
 * Template tag for API paths. Encodes each value as one segment, and omits `undefined` values.
 * @param {TemplateStringsArray} parts
 * @param {(string | undefined)[]} values
 */
export const apiPath = (parts, ...values) =>
  values.reduce(
    (/** @type {string} */ prefix, value, index) =>
      (value === undefined ? prefix.slice(0, -1) : prefix + encodeSegment(value)) +
      parts[index + 1],
    parts[0],
  );

/** @param {ResourceId} queue */
export const getQueuePath = ({ vhost, name }) => apiPath`queues/${vhost}/${name}`;

/** @param {ResourceId} exchange */
export const getExchangePath = ({ vhost, name }) =>
  apiPath`exchanges/${vhost}/${name || "amq.default"}`;

/**
 * @param {string} path
 * @param {Query} query
 * @param {RequestInit} options
 */
async function sendRequest(path, query, options) {
  // CSRF protection: the broker accepts its cookie only with `X-Requested-With`.
  const headers = { "X-Requested-With": "trivium", "Content-Type": "application/json" };
  const response = await fetch(`api/${path}${formatQuery(query)}`, { ...options, headers }).catch(
    () => Promise.reject(new ApiError(0, { reason: "The broker cannot be reached." })),
  );
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => ({}));
  // The `reason` of a 404 is always "Not Found". `X-Trivium-Detail` names the missing resource.
  const detail = response.headers.get("X-Trivium-Detail");
  if (detail) errorBody.reason = decodeURIComponent(detail);
  throw new ApiError(response.status, errorBody);
}

/** @param {Query} query */
export function formatQuery(query) {
  const pairs = Object.entries(query).filter(([, value]) => value !== undefined);
  const text = new URLSearchParams(pairs.map(([name, value]) => [name, String(value)])).toString();
  return text && `?${text}`;
}

/** @param {Response} response */
const parseResponse = async (response) => parseJson((await response.text()) || "null");

/**
 * @param {string} path
 * @param {Query} [query]
 */
export const getJson = (path, query = {}) => sendRequest(path, query, {}).then(parseResponse);

/**
 * @param {"PUT" | "POST" | "DELETE"} method
 * @param {string} path
 * @param {object} [body] a `Blob` is sent unchanged; any other value is serialized as JSON
 */
export const sendJson = (method, path, body) =>
  sendRequest(path, {}, { method, body: body instanceof Blob ? body : JSON.stringify(body) }).then(
    parseResponse,
  );

/** @param {string} path */
export const downloadBlob = async (path) => (await sendRequest(path, {}, {})).blob();

/**
 * A `catch` handler that converts a 404 to `undefined` and rethrows any other error.
 * @param {unknown} error
 */
export function ignoreNotFound(error) {
  if (!(error instanceof ApiError && error.status === 404)) throw error;
}

/** @param {string} path */
export const resourceExists = async (path) => Boolean(await getJson(path).catch(ignoreNotFound));

/**
 * Sends a PUT to `path`, or throws if the resource already exists.
 * @param {string} path
 * @param {object} body
 */
export async function createResource(path, body) {
  if (await resourceExists(path)) throw new Error(`${decodeURIComponent(path)} already exists.`);
  await sendJson("PUT", path, body);
}

/**
 * Yields the objects of a streaming newline-delimited JSON response.
 * @param {string} path
 * @param {Query} query
 * @param {AbortSignal} signal
 */
export async function* streamJsonLines(path, query, signal) {
  const { body } = await sendRequest(path, query, { signal });
  const reader = /** @type {ReadableStream} */ (body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop() ?? "";
    yield* lines.filter(Boolean).map(parseJson);
  }
}
