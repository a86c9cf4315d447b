import { createResource, apiPath } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { loadSession } from "../lib/session.js";
import { navigateTo } from "../lib/view.js";
import { renderBadge, renderButton, renderEmptyState, renderHeading } from "../parts/basics.js";
import { openFormDialog, renderInput } from "../parts/form.js";
import { renderLink } from "../parts/links.js";
import {
  createCountColumn,
  renderPagedList,
  renderPanel,
  createRateColumn,
} from "../parts/list.js";

/** @import { View } from "../lib/view.js" */

/** @param {View} view */
export async function renderVhostsPage(view) {
  const list = await renderPagedList(view, {
    path: "vhosts",
    search: "Search vhosts",
    key: (/** @type {Vhost} */ vhost) => vhost.name,
    columns: [
      {
        label: "Name",
        sort: "name",
        cell: ({ name, tracing }) => [
          renderLink("vhost", undefined, name),
          tracing && [" ", renderBadge("firehose", "warn")],
        ],
        class: "name",
      },
      {
        label: "Description",
        cell: ({ description = "" }) => isolateText(description),
        class: "wide-only",
      },
      createCountColumn("Messages", "messages"),
      createRateColumn("In", "publish"),
      createRateColumn("Out", "deliver_get"),
    ],
    empty: () => renderEmptyState("No vhosts", "Clients need a vhost to connect to."),
  });
  const openAddDialog = () =>
    openFormDialog(view, {
      title: "Add a vhost",
      fields: [
        renderInput("Name", "name", { required: true }),
        renderInput("Description", "description"),
      ],
      action: "Add",
      async submit({ name, description }) {
        await createResource(apiPath`vhosts/${name}`, { description });
        await loadSession();
        navigateTo("vhost", { name });
      },
    });
  const description = "Each has its own exchanges, queues and permissions.";
  return [
    renderHeading("Vhosts", description, renderButton("Add vhost", openAddDialog, "primary")),
    renderPanel(list),
  ];
}
