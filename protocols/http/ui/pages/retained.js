import { getJson, apiPath, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { buildPageUrl } from "../lib/view.js";
import {
  renderEmptyState,
  renderHeading,
  renderMuted,
  renderRelativeTime,
} from "../parts/basics.js";
import { renderDestructiveButton } from "../parts/form.js";
import {
  PAGE_SIZE,
  renderCursorList,
  renderPanel,
  renderSearchBox,
  renderToolbar,
} from "../parts/list.js";
import { BODY_BYTES, BODY_COLUMNS, renderViewButton } from "../parts/message.js";

/** @import { View } from "../lib/view.js" */

/** @param {View} view */
export async function renderRetainedPage(view) {
  const { vhost } = view;
  const renderActions = (/** @type {RetainedMessage} */ message) => [
    renderDestructiveButton(
      view,
      "Delete",
      () => [
        ["Delete the retained message of ", isolateText(message.topic), "?"],
        "New subscribers will not get it.",
      ],
      async () => {
        await sendJson("DELETE", apiPath`mqtt/retained/${vhost}/${message.topic}`);
        return "Deleted the retained message.";
      },
    ),
    renderViewButton(view, message, [["Topic", isolateText(message.topic)]]),
  ];
  const renderPublishLink = () =>
    h("a", { href: buildPageUrl("publish", { vhost, mqtt_topic: "" }) }, "Publish one");
  const list = await renderCursorList(
    view,
    {
      key: (/** @type {RetainedMessage} */ message) => message.topic,
      columns: [
        { label: "Topic", cell: (message) => isolateText(message.topic), class: "name" },
        ...BODY_COLUMNS,
        {
          label: "Expires",
          cell: ({ expires }) => (expires ? renderRelativeTime(expires) : renderMuted("never")),
          class: "number wide-only",
        },
        { label: "Actions", cell: renderActions, class: "row-actions" },
      ],
      empty: () =>
        view.params.search
          ? renderEmptyState(
              "No topic matches this filter",
              "Write + for one level, and # for all the rest.",
            )
          : renderEmptyState("No retained messages", renderPublishLink(), " with Retain ticked."),
    },
    (after) =>
      getJson(apiPath`mqtt/retained/${vhost}`, {
        filter: view.params.search,
        after,
        count: PAGE_SIZE,
        truncate: BODY_BYTES,
      }),
  );
  return [
    renderHeading(
      "Retained messages",
      "The last value of each MQTT topic, which a new subscriber gets at once.",
    ),
    renderPanel(renderToolbar(renderSearchBox(view, "Filter, such as plant/+/temp")), list),
  ];
}
