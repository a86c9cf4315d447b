// The form for a test message, on its own page and in a dialog.

import { apiPath, sendJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { buildPageUrl } from "../lib/view.js";
import { renderAddressFields, readAddress } from "./address.js";
import { renderButton } from "./basics.js";
import {
  NO_AUTOCORRECT,
  openFormDialog,
  renderCheckbox,
  renderField,
  readTable,
  renderRow,
  renderTableField,
} from "./form.js";

/** @import { View } from "../lib/view.js" */
/** @import { Values } from "./form.js" */

const PROPERTIES = {
  content_type: "application/json",
  content_encoding: "gzip",
  correlation_id: "text",
  message_id: "text",
  reply_to: "a queue",
  expiration: "milliseconds",
  priority: "0 to 255",
  timestamp: "seconds since 1970",
  type: "text",
  app_id: "text",
};
const NUMERIC_PROPERTIES = ["priority", "timestamp", "delivery_mode"];

/**
 * @param {string} vhost
 * @param {Address} [address]
 */
export const renderMessageFields = (vhost, address) => [
  renderAddressFields(vhost, address, renderCheckbox("Retain", "retain")),
  renderField("Body", h("textarea", { name: "payload", rows: 5, ...NO_AUTOCORRECT })),
  renderRow(
    renderCheckbox("Persistent", "persistent", true),
    renderCheckbox("Decode from base64", "base64"),
  ),
  renderTableField("Header", { "x-delay": "milliseconds" }),
  renderTableField("Property", PROPERTIES),
];

/**
 * @param {string} vhost
 * @param {Values} values
 * @param {FormData} data
 */
export async function publishMessage(vhost, values, data) {
  const address = readAddress(values);
  const headers = readTable(data, "Header");
  /** @type {FieldTable} */
  const properties = { delivery_mode: values.persistent ? 2 : 1 };
  if (Object.keys(headers).length > 0) properties.headers = headers;
  for (const [name, value] of Object.entries(readTable(data, "Property"))) {
    const keepsType = typeof value === "string" || NUMERIC_PROPERTIES.includes(name);
    properties[name] = keepsType ? value : JSON.stringify(value);
  }
  const { routed } = await sendJson("POST", apiPath`publish/${vhost}`, {
    ...address,
    properties,
    payload: values.payload,
    payload_encoding: values.base64 ? "base64" : "string",
    retain: values.retain ? true : undefined,
  });
  const routeUrl = buildPageUrl("topology", {
    vhost,
    ...address,
    headers: JSON.stringify(properties.headers),
  });
  const notification = routed ? "Published. " : "Published, but it reached no queue. ";
  return { routed, notification: [notification, h("a", { href: routeUrl }, "Explain its route")] };
}

/**
 * @param {View} view
 * @param {Address} address
 */
export const renderPublishButton = (view, address) =>
  renderButton("Publish", () =>
    openFormDialog(view, {
      title: "Publish a message",
      fields: renderMessageFields(view.vhost, address),
      action: "Publish",
      submit: async (values, data) => (await publishMessage(view.vhost, values, data)).notification,
    }),
  );
