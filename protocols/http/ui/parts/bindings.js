// The bindings of a queue or an exchange.

import { getExchangePath, apiPath, getQueuePath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { searchNames } from "./address.js";
import {
  renderBadge,
  renderButton,
  renderCard,
  renderEmptyState,
  renderMuted,
  renderKeyValues,
  renderRoutingKey,
} from "./basics.js";
import {
  openFormDialog,
  renderDestructiveButton,
  renderInput,
  readTable,
  renderSelect,
  renderAutocomplete,
  renderTableField,
} from "./form.js";
import { renderExchangeLink, renderLink } from "./links.js";
import { renderPagedList } from "./list.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { View } from "../lib/view.js" */

/**
 * @param {string} vhost
 * @param {Pick<RouteStep, "source" | "destination" | "destination_type">} endpoints
 */
const getBindingsPath = (vhost, { source, destination, destination_type }) =>
  apiPath`bindings/${vhost}/e/${source}/${destination_type[0]}/${destination}`;

/**
 * Renders the bindings whose destination is this page's queue or exchange.
 * @param {View} view
 * @param {"queue" | "exchange"} destination_type
 */
export async function renderIncomingBindings(view, destination_type) {
  const { vhost, name: destination } = view.resource;
  const list = await renderBindingList(view, {
    path:
      destination_type === "queue"
        ? `${getQueuePath(view.resource)}/bindings`
        : `${getExchangePath(view.resource)}/bindings/destination`,
    pageParam: "incoming",
    endpointColumn: {
      label: "From",
      cell: (binding) => renderExchangeLink(vhost, binding.source),
      class: "name",
    },
    empty: () =>
      renderEmptyState(
        "No exchange routes to this one",
        "It receives only messages published to it directly.",
      ),
  });
  const openAddDialog = () =>
    openBindingDialog(
      view,
      renderAutocomplete(
        "From exchange",
        "source",
        (searchText) => searchNames("exchanges", vhost, searchText),
        {
          required: true,
        },
      ),
      { destination, destination_type },
    );
  return renderCard(
    "Incoming bindings",
    list,
    renderButton("Bind from an exchange", openAddDialog),
  );
}

/**
 * Renders the bindings whose source is this page's exchange.
 * @param {View} view
 */
export async function renderOutgoingBindings(view) {
  const { vhost, name: source } = view.resource;
  const renderDestination = (/** @type {Binding} */ { destination, destination_type }) => [
    renderLink(destination_type, vhost, destination),
    destination_type === "exchange" && [" ", renderBadge("exchange")],
  ];
  const list = await renderBindingList(view, {
    path: `${getExchangePath(view.resource)}/bindings/source`,
    endpointColumn: { label: "To", cell: renderDestination, class: "name" },
    empty: () =>
      renderEmptyState("Nothing is bound", "Bind a queue or an exchange to route messages to it."),
  });
  function openAddDialog() {
    const typeField = renderSelect("To", "destination_type", ["queue", "exchange"]);
    const suggestNames = (/** @type {string} */ searchText) =>
      searchNames(
        typeField.querySelector("select")?.value === "queue" ? "queues" : "exchanges",
        vhost,
        searchText,
      );
    openBindingDialog(
      view,
      [typeField, renderAutocomplete("Name", "destination", suggestNames, { required: true })],
      {
        source,
      },
    );
  }
  return renderCard(
    "Outgoing bindings",
    list,
    source && renderButton("Add binding", openAddDialog),
  );
}

/**
 * @param {View} view
 * @param {{ path: string, pageParam?: string, empty: () => Child,
 *   endpointColumn: import("./list.js").Column<Binding> }} list
 */
function renderBindingList(view, { endpointColumn, ...list }) {
  const renderUnbindButton = (/** @type {Binding} */ binding) =>
    renderDestructiveButton(
      view,
      "Unbind",
      () => [
        "Remove this binding?",
        [
          isolateText(binding.source),
          " will stop routing ",
          renderRoutingKey(binding.routing_key),
          " to ",
          isolateText(binding.destination),
          ".",
        ],
      ],
      async () => {
        await sendJson(
          "DELETE",
          getBindingsPath(view.vhost, binding) + apiPath`/${binding.properties_key}`,
        );
        return "Removed the binding.";
      },
    );
  return renderPagedList(view, {
    ...list,
    key: (binding) => [
      binding.source,
      binding.destination_type,
      binding.destination,
      binding.properties_key,
    ],
    columns: [
      endpointColumn,
      { label: "Routing key", cell: (binding) => renderRoutingKey(binding.routing_key) },
      {
        label: "Arguments",
        cell: (binding) => renderKeyValues(binding.arguments) || renderMuted("none"),
        class: "wide-only",
      },
      {
        label: "Actions",
        cell: (binding) => binding.source && renderUnbindButton(binding),
        class: "row-actions",
      },
    ],
  });
}

/**
 * @param {View} view
 * @param {Child} endpointFields inputs for the source or destination that `knownEndpoint` lacks
 * @param {Partial<RouteStep>} knownEndpoint
 */
const openBindingDialog = (view, endpointFields, knownEndpoint) =>
  openFormDialog(view, {
    title: "Add a binding",
    fields: [
      endpointFields,
      renderInput("Routing key", "routing_key", {
        hint: "On a topic exchange, * stands for one word and # for any number.",
      }),
      renderTableField("Argument", { "x-match": "all or any" }),
    ],
    action: "Bind",
    async submit(values, data) {
      const step = /** @type {RouteStep} */ ({ ...values, ...knownEndpoint });
      const body = { routing_key: step.routing_key, arguments: readTable(data, "Argument") };
      await sendJson("POST", getBindingsPath(view.vhost, step), body);
      return "Added the binding.";
    },
  });
