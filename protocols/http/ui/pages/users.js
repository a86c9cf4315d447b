import { createResource, apiPath } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { navigateTo } from "../lib/view.js";
import {
  renderBadge,
  renderBadges,
  renderButton,
  renderEmptyState,
  renderHeading,
  renderMuted,
} from "../parts/basics.js";
import { openFormDialog, renderCheckbox, renderInput } from "../parts/form.js";
import { renderLink } from "../parts/links.js";
import { renderPagedList, renderPanel } from "../parts/list.js";

/** @import { View } from "../lib/view.js" */

const TAGS = new Map([
  ["management", "Can log in to this UI and view its own vhosts."],
  ["policymaker", "Also sets the policies of its vhosts."],
  ["monitoring", "Also sees every vhost, every connection and the node."],
  ["administrator", "Has full access, including users and permissions."],
]);

/** @param {User} user */
export const renderTagBadges = ({ tags }) =>
  tags.length > 0
    ? renderBadges(tags.map((tag) => renderBadge(isolateText(tag))))
    : renderMuted("none");

/** @param {User} user */
export const renderPasswordState = (user) => (user.password_hash ? "set" : renderMuted("none"));

/**
 * Renders a checkbox for each built-in tag and for each custom tag in `userTags`.
 * @param {string[]} userTags
 */
export const renderTagFields = (userTags) =>
  [...new Set([...TAGS.keys(), ...userTags])].map((tag) =>
    renderCheckbox(tag, `tag ${tag}`, userTags.includes(tag), TAGS.get(tag)),
  );

/** @param {Record<string, string>} values */
export const readTags = (values) =>
  Object.keys(values).flatMap((name) => /^tag (.*)/s.exec(name)?.[1] ?? []);

/** @param {string} hint */
export const renderPasswordField = (hint) =>
  renderInput("Password", "password", { type: "password", autocomplete: "new-password", hint });

/** @param {View} view */
export async function renderUsersPage(view) {
  const list = await renderPagedList(view, {
    path: "users",
    search: "Search users",
    key: (/** @type {User} */ user) => user.name,
    columns: [
      {
        label: "Name",
        sort: "name",
        cell: ({ name }) => renderLink("user", undefined, name),
        class: "name",
      },
      { label: "Tags", cell: renderTagBadges },
      { label: "Password", cell: renderPasswordState, class: "wide-only" },
    ],
    empty: () =>
      renderEmptyState("No users", "Add one for each service, and for each kind of device."),
  });
  const openAddDialog = () =>
    openFormDialog(view, {
      title: "Add a user",
      fields: [
        renderInput("Name", "name", { required: true }),
        renderPasswordField("Leave it empty for a user who logs in with a certificate."),
        renderTagFields([]),
      ],
      action: "Add",
      async submit({ name, password, ...values }) {
        const secret = password ? { password } : { password_hash: "" };
        await createResource(apiPath`users/${name}`, { ...secret, tags: readTags(values) });
        navigateTo("user", { name });
      },
    });
  const description = "A client needs permissions in a vhost; only this UI needs a tag.";
  return [
    renderHeading("Users", description, renderButton("Add user", openAddDialog, "primary")),
    renderPanel(list),
  ];
}
