import { getJson, apiPath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { session } from "../lib/session.js";
import { navigateTo } from "../lib/view.js";
import {
  renderButton,
  renderCard,
  renderDetailsList,
  renderGrid,
  renderHeading,
  renderNotice,
} from "../parts/basics.js";
import { openFormDialog, renderDestructiveButton } from "../parts/form.js";
import { renderBreadcrumb } from "../parts/links.js";
import { renderLimitsCard, renderPermissionsCard } from "../parts/permissions.js";
import {
  renderPasswordField,
  renderPasswordState,
  readTags,
  renderTagBadges,
  renderTagFields,
} from "./users.js";

/** @import { Poller, View } from "../lib/view.js" */

const LIMITS = { "max-connections": "Connections", "max-channels": "Channels" };

/** @param {View} view */
export async function renderUserPage(view) {
  const { name } = view.resource;
  const resourcePath = apiPath`users/${name}`;
  const isSelf = name === session.name;
  /** @type {Poller<User>} */
  const poller = await view.startPolling(() => getJson(resourcePath));
  const openEditDialog = () =>
    openFormDialog(view, {
      title: ["Edit ", isolateText(name)],
      fields: [
        isSelf &&
          renderNotice(
            "warn",
            "This is your own user. Removing the administrator tag revokes your access to this page.",
          ),
        renderPasswordField("Leave it empty to keep the current password."),
        renderTagFields(poller.value.tags),
      ],
      action: "Save",
      async submit({ password, ...values }) {
        // A PUT with neither `password` nor `password_hash` clears the password.
        const { password_hash, hashing_algorithm } = await getJson(resourcePath);
        const secret = password ? { password } : { password_hash, hashing_algorithm };
        await sendJson("PUT", resourcePath, { ...secret, tags: readTags(values) });
        return "Saved the user.";
      },
    });
  const deleteButton = renderDestructiveButton(
    view,
    "Delete",
    () => [
      ["Delete the user ", isolateText(name), "?"],
      [
        "Its connections are closed, and its permissions removed.",
        isSelf && " This is your own user: you will be logged out.",
      ],
    ],
    async () => {
      await sendJson("DELETE", resourcePath);
      navigateTo("users");
      return ["Deleted ", isolateText(name), "."];
    },
  );
  const details = poller.renderLive((user) =>
    renderDetailsList([
      ["Tags", renderTagBadges(user)],
      ["Password", renderPasswordState(user)],
    ]),
  );
  return [
    renderHeading(isolateText(name), renderBreadcrumb("users", "Users"), deleteButton),
    renderGrid(
      renderCard("Details", details, renderButton("Edit", openEditDialog)),
      await renderLimitsCard(view, "user", LIMITS),
    ),
    await renderPermissionsCard(view, "user", "permissions"),
    await renderPermissionsCard(view, "user", "topic-permissions"),
  ];
}
