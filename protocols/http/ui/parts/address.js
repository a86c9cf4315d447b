// Form fields for a message's destination, in AMQP, MQTT or STOMP terms.

import { getJson, apiPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { renderInput, renderRow, renderAutocomplete } from "./form.js";

/** @import { Child } from "../lib/dom.js" */

const SUGGESTIONS_MAX = 12;

/**
 * @param {"queues" | "exchanges"} kind
 * @param {string} vhost
 * @param {string} searchText
 * @returns {Promise<string[]>}
 */
export async function searchNames(kind, vhost, searchText) {
  const query = {
    page: 1,
    page_size: SUGGESTIONS_MAX,
    name: searchText || undefined,
    columns: "name",
  };
  const { items } = await getJson(apiPath`${kind}/${vhost}`, query);
  return items.map((/** @type {ResourceId} */ item) => item.name).filter(Boolean);
}

/**
 * Extracts the address from form values or URL parameters. Returns `undefined` if there is none.
 * @param {Record<string, string | undefined>} values
 * @returns {Address | undefined}
 */
export function readAddress({ exchange, routing_key = "", mqtt_topic, stomp_destination }) {
  if (mqtt_topic !== undefined) return { mqtt_topic };
  if (stomp_destination !== undefined) return { stomp_destination };
  return exchange === undefined ? undefined : { exchange, routing_key };
}

/**
 * Only the selected protocol's fields are enabled, so the form submits only those.
 * @param {string} vhost
 * @param {Address} [initial]
 * @param {Child} [mqttExtras]
 */
export function renderAddressFields(vhost, initial = {}, mqttExtras) {
  const { exchange, routing_key, mqtt_topic, stomp_destination } = initial;
  const fields = {
    AMQP: renderRow(
      renderAutocomplete(
        "Exchange",
        "exchange",
        (searchText) => searchNames("exchanges", vhost, searchText),
        {
          value: exchange,
          placeholder: "default exchange",
        },
      ),
      renderInput("Routing key", "routing_key", { value: routing_key }),
    ),
    MQTT: [
      renderInput("Topic", "mqtt_topic", {
        value: mqtt_topic,
        required: true,
        placeholder: "plant/boiler/temp",
      }),
      mqttExtras,
    ],
    STOMP: renderInput("Destination", "stomp_destination", {
      value: stomp_destination,
      required: true,
      placeholder: "/topic/plant.boiler.temp",
    }),
  };
  const initialProtocol =
    ("mqtt_topic" in initial && "MQTT") || (stomp_destination && "STOMP") || "AMQP";
  const fieldsets = Object.entries(fields).map(([name, children]) =>
    h("fieldset", { name, disabled: name !== initialProtocol }, children),
  );
  const choices = fieldsets.map(({ name }) => {
    const onchange = () =>
      fieldsets.forEach((fieldset) => (fieldset.disabled = fieldset.name !== name));
    const radio = h("input", {
      type: "radio",
      name: "protocol",
      checked: name === initialProtocol,
      onchange,
    });
    return h("label", {}, radio, name);
  });
  const protocolSelector = h(
    "div",
    { class: "segmented-control", role: "radiogroup", "aria-label": "Protocol" },
    choices,
  );
  return h("div", { class: "address" }, protocolSelector, fieldsets);
}
