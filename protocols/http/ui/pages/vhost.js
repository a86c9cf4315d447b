import { getJson, apiPath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { formatCount, formatPlural } from "../lib/format.js";
import { loadSession } from "../lib/session.js";
import { navigateTo, buildPageUrl } from "../lib/view.js";
import {
  renderBadge,
  renderButton,
  renderCard,
  renderDetailsList,
  renderGrid,
  renderHeading,
  renderLinkButton,
  renderMuted,
} from "../parts/basics.js";
import {
  openFormDialog,
  renderCheckbox,
  renderDestructiveButton,
  renderInput,
} from "../parts/form.js";
import { renderBreadcrumb } from "../parts/links.js";
import { renderLimitsCard, renderPermissionsCard } from "../parts/permissions.js";

/** @import { Poller, View } from "../lib/view.js" */

const LIMITS = { "max-connections": "Connections", "max-queues": "Queues" };

/** @param {View} view */
export async function renderVhostPage(view) {
  const { name } = view.resource;
  const resourcePath = apiPath`vhosts/${name}`;
  /** @type {Poller<Vhost>} */
  const poller = await view.startPolling(() => getJson(resourcePath));
  const openEditDialog = () =>
    openFormDialog(view, {
      title: "Edit the vhost",
      fields: [
        renderInput("Description", "description", { value: poller.value.description }),
        renderCheckbox(
          "Firehose",
          "tracing",
          poller.value.tracing,
          "Copies each publish and delivery to amq.rabbitmq.trace.",
        ),
        renderCheckbox(
          "Deletion protection",
          "protection",
          poller.value.protected_from_deletion,
          "Refuses to delete the vhost.",
        ),
      ],
      action: "Save",
      async submit({ description, tracing, protection }) {
        const { tags, default_queue_type } = await getJson(resourcePath);
        await sendJson("PUT", resourcePath, {
          tags,
          default_queue_type,
          description,
          tracing: Boolean(tracing),
          protected_from_deletion: Boolean(protection),
        });
      },
    });
  const deleteButton = renderDestructiveButton(
    view,
    "Delete",
    () => [
      ["Delete the vhost ", isolateText(name), "?"],
      `All its queues and exchanges are deleted, with ${formatPlural(poller.value.messages ?? 0, "message")}. Its clients are disconnected.`,
    ],
    async () => {
      await sendJson("DELETE", resourcePath);
      await loadSession();
      navigateTo("vhosts");
      return ["Deleted ", isolateText(name), "."];
    },
  );
  const details = poller.renderLive(({ description, messages, tracing, protected_from_deletion }) =>
    renderDetailsList([
      ["Description", description && isolateText(description)],
      ["Messages", formatCount(messages)],
      ["Firehose", tracing ? renderBadge("on", "warn") : renderMuted("off")],
      ["Deletion protection", protected_from_deletion ? renderBadge("on") : renderMuted("off")],
    ]),
  );
  return [
    renderHeading(
      ["Vhost ", isolateText(name)],
      renderBreadcrumb("vhosts", "Vhosts"),
      renderLinkButton("Show queues", buildPageUrl("queues", { vhost: name })),
      deleteButton,
    ),
    renderGrid(
      renderCard("Details", details, renderButton("Edit", openEditDialog)),
      await renderLimitsCard(view, "vhost", LIMITS),
    ),
    await renderPermissionsCard(view, "vhost", "permissions"),
    await renderPermissionsCard(view, "vhost", "topic-permissions"),
  ];
}
