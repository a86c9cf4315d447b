import { createResource, getExchangePath, getJson, apiPath } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { navigateTo } from "../lib/view.js";
import { renderButton, renderEmptyState, renderHeading } from "../parts/basics.js";
import {
  openFormDialog,
  renderCheckbox,
  renderInput,
  readTable,
  renderRow,
  renderSelect,
  renderTableField,
  renderVhostField,
} from "../parts/form.js";
import { renderExchangeLink, renderFeatureBadges } from "../parts/links.js";
import {
  renderPagedList,
  renderPanel,
  createRateColumn,
  createVhostColumn,
} from "../parts/list.js";

/** @import { View } from "../lib/view.js" */

const ARGUMENTS = {
  "alternate-exchange": "the exchange for unroutable messages",
  "x-delayed-type": "direct, fanout, topic or headers",
  "x-cache-size": "maximum number of keys",
  "x-cache-ttl": "milliseconds",
  "hash-header": "a header's name",
  "hash-property": "message_id, correlation_id or timestamp",
};

/** @param {View} view */
export async function renderExchangesPage(view) {
  /** @type {{ exchange_types: { name: string }[] }} */
  const { exchange_types } = await getJson("overview", { columns: "exchange_types" });
  const openAddDialog = () =>
    openExchangeDialog(
      view,
      exchange_types.map(({ name }) => name),
    );
  const list = await renderPagedList(view, {
    path: apiPath`exchanges/${view.params.vhost}`,
    search: "Search exchanges",
    key: (/** @type {Exchange} */ exchange) => [exchange.vhost, exchange.name],
    columns: [
      {
        label: "Name",
        sort: "name",
        cell: (exchange) => renderExchangeLink(exchange.vhost, exchange.name),
        class: "name",
      },
      createVhostColumn(view),
      { label: "Type", sort: "type", cell: ({ type }) => isolateText(type) },
      { label: "Features", cell: renderFeatureBadges, class: "wide-only" },
      createRateColumn("In", "publish_in"),
      createRateColumn("Out", "publish_out"),
    ],
    empty: () =>
      renderEmptyState(
        "No accessible exchanges",
        "An administrator can give you permissions in a vhost.",
      ),
  });
  const description = "An exchange routes each message to queues, by its bindings.";
  return [
    renderHeading("Exchanges", description, renderButton("Add exchange", openAddDialog, "primary")),
    renderPanel(list),
  ];
}

/**
 * @param {View} view
 * @param {string[]} types
 */
const openExchangeDialog = (view, types) =>
  openFormDialog(view, {
    title: "Add an exchange",
    fields: [
      renderInput("Name", "name", { required: true }),
      renderRow(renderSelect("Type", "type", types, "direct"), renderVhostField(view)),
      renderCheckbox("Durable", "durable", true, "Survives a restart."),
      renderCheckbox(
        "Auto-delete",
        "auto_delete",
        false,
        "Deleted when its last binding is removed.",
      ),
      renderCheckbox("Internal", "internal", false, "Only other exchanges can publish to it."),
      renderTableField("Argument", ARGUMENTS),
    ],
    action: "Add",
    async submit({ vhost, name, type, durable, auto_delete, internal }, data) {
      await createResource(getExchangePath({ vhost, name }), {
        type,
        durable: Boolean(durable),
        auto_delete: Boolean(auto_delete),
        internal: Boolean(internal),
        arguments: readTable(data, "Argument"),
      });
      navigateTo("exchange", { vhost, name });
    },
  });
