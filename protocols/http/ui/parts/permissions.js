// The permissions and limits of a user or of a vhost.

import { getJson, apiPath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { session } from "../lib/session.js";
import {
  renderButton,
  renderCard,
  renderCode,
  renderEmptyState,
  renderDetailsList,
  renderMuted,
} from "./basics.js";
import {
  openFormDialog,
  renderDestructiveButton,
  renderInput,
  renderRow,
  renderSelect,
  renderAutocomplete,
} from "./form.js";
import { renderLink } from "./links.js";
import { renderPagedList } from "./list.js";

/** @import { View } from "../lib/view.js" */

/** @typedef {"user" | "vhost"} Owner */

const KINDS = {
  permissions: {
    title: "Permissions",
    operations: /** @type {const} */ (["configure", "write", "read"]),
    hint: "Each is a regular expression for the names of queues and exchanges. Empty allows none.",
    emptyHint: "A user cannot connect to a vhost without permissions in it.",
  },
  "topic-permissions": {
    title: "Topic permissions",
    operations: /** @type {const} */ (["write", "read"]),
    hint: "Each is a regular expression for routing keys, in which {username} is the user's name.",
    emptyHint: "Set some to restrict which routing keys may be used on a topic exchange.",
  },
};

/** @param {string} word */
const capitalize = (word) => word[0].toUpperCase() + word.slice(1);

/**
 * @param {View} view
 * @param {Owner} owner whether the page shows a user or a vhost
 * @param {keyof typeof KINDS} kind
 */
export async function renderPermissionsCard(view, owner, kind) {
  const { title, operations, emptyHint } = KINDS[kind];
  const { name } = view.resource;
  const otherKind = owner === "user" ? "vhost" : "user";
  const createEditHandler = (/** @type {Partial<Permission>} */ permission) => () =>
    openPermissionDialog(view, kind, permission);
  const renderRevokeButton = (/** @type {Permission} */ { vhost, user, exchange }) =>
    renderDestructiveButton(
      view,
      "Remove",
      () => [
        `Remove these ${title.toLowerCase()}?`,
        exchange === undefined
          ? [isolateText(user), " will lose all access to vhost ", isolateText(vhost), "."]
          : [
              isolateText(user),
              " will be free to use any routing key on ",
              isolateText(exchange),
              ".",
            ],
      ],
      () => sendJson("DELETE", apiPath`${kind}/${vhost}/${user}/${exchange}`),
    );
  const list = await renderPagedList(view, {
    path: apiPath`${`${owner}s`}/${name}/${kind}`,
    pageParam: kind,
    key: (/** @type {Permission} */ permission) => [permission[otherKind], permission.exchange],
    columns: [
      {
        label: capitalize(otherKind),
        cell: (permission) => renderLink(otherKind, undefined, permission[otherKind]),
        class: "name",
      },
      kind === "topic-permissions" && {
        label: "Exchange",
        cell: (permission) => isolateText(permission.exchange ?? ""),
      },
      ...operations.map((operation) => ({
        label: capitalize(operation),
        cell: (/** @type {Permission} */ permission) =>
          permission[operation] ? renderCode(permission[operation]) : renderMuted("nothing"),
      })),
      {
        label: "Actions",
        cell: (permission) => [
          renderButton("Edit", createEditHandler(permission)),
          renderRevokeButton(permission),
        ],
        class: "row-actions",
      },
    ],
    empty: () => renderEmptyState(`No ${title.toLowerCase()}`, emptyHint),
  });
  return renderCard(
    title,
    list,
    renderButton(`Set ${title.toLowerCase()}`, createEditHandler({ [owner]: name })),
  );
}

/** @param {string} text */
async function searchUsers(text) {
  const { items } = await getJson("users", { page: 1, page_size: 12, name: text || undefined });
  return items.map((/** @type {User} */ user) => user.name);
}

/**
 * @param {View} view
 * @param {keyof typeof KINDS} kind
 * @param {Partial<Permission>} permission
 */
function openPermissionDialog(view, kind, permission) {
  const { title, operations, hint } = KINDS[kind];
  openFormDialog(view, {
    title: `Set ${title.toLowerCase()}`,
    fields: [
      permission.user === undefined &&
        renderAutocomplete("User", "user", searchUsers, { required: true }),
      permission.vhost === undefined && renderSelect("Vhost", "vhost", session.vhosts),
      kind === "topic-permissions" &&
        permission.exchange === undefined &&
        renderInput("Exchange", "exchange", { value: "amq.topic", required: true }),
      renderRow(
        operations.map((operation) =>
          renderInput(capitalize(operation), operation, { value: permission[operation] ?? ".*" }),
        ),
      ),
      renderMuted(hint),
    ],
    action: "Save",
    async submit(values) {
      const { vhost, user, ...body } = { ...permission, ...values };
      await sendJson("PUT", apiPath`${kind}/${vhost}/${user}`, body);
      return `Saved the ${title.toLowerCase()}.`;
    },
  });
}

/**
 * @param {View} view
 * @param {Owner} owner
 * @param {Record<string, string>} labels keyed by limit name
 */
export async function renderLimitsCard(view, owner, labels) {
  const limitsPath = apiPath`${`${owner}-limits`}/${view.resource.name}`;
  /** @type {() => Promise<Record<string, number>>} */
  const loadLimits = async () => (await getJson(limitsPath))[0]?.value ?? {};
  const poller = await view.startPolling(loadLimits);
  const entries = Object.entries(labels);
  const openEditDialog = () =>
    openFormDialog(view, {
      title: "Set limits",
      fields: entries.map(([limit, label]) =>
        renderInput(label, limit, {
          type: "number",
          min: -1,
          value: poller.value[limit],
          placeholder: "no limit",
        }),
      ),
      action: "Save",
      async submit(values) {
        for (const [limit, text] of Object.entries(values)) {
          if (text) await sendJson("PUT", `${limitsPath}/${limit}`, { value: Number(text) });
          else if (limit in poller.value) await sendJson("DELETE", `${limitsPath}/${limit}`);
        }
        return "Saved the limits.";
      },
    });
  const content = poller.renderLive((limits) =>
    renderDetailsList(
      entries.map(([limit, label]) => [
        label,
        limits[limit] >= 0 ? formatCount(limits[limit]) : renderMuted("no limit"),
      ]),
    ),
  );
  return renderCard("Limits", content, renderButton("Set limits", openEditDialog));
}
