import { createResource, apiPath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { hasTag } from "../lib/session.js";
import {
  renderButton,
  renderCard,
  renderCode,
  renderEmptyState,
  renderHeading,
  renderKeyValues,
} from "../parts/basics.js";
import {
  openFormDialog,
  renderDestructiveButton,
  renderInput,
  readTable,
  renderRow,
  renderSelect,
  renderTableField,
  renderVhostField,
} from "../parts/form.js";
import { renderPagedList, createVhostColumn } from "../parts/list.js";
import { QUEUE_SETTINGS } from "./queues.js";

/** @import { View } from "../lib/view.js" */

const USER_POLICY = {
  title: "Policies",
  noun: "policy",
  resource: "policies",
  tag: "policymaker",
  targets: ["queues", "exchanges", "all", "classic_queues", "quorum_queues"],
  emptyHint:
    "Add one to set a TTL, a length limit or a dead-letter exchange on many queues at once.",
};

const OPERATOR_POLICY = {
  title: "Operator policies",
  noun: "operator policy",
  resource: "operator-policies",
  tag: "administrator",
  targets: ["queues", "classic_queues", "quorum_queues"],
  emptyHint: "An administrator can add one to set limits that no policy or argument may exceed.",
};

/** @param {View} view */
export const renderPoliciesPage = async (view) => [
  renderHeading(
    "Policies",
    "Settings for every queue or exchange whose name matches. The highest priority wins.",
  ),
  await renderPolicyCard(view, USER_POLICY),
  await renderPolicyCard(view, OPERATOR_POLICY),
];

/**
 * @param {View} view
 * @param {typeof USER_POLICY} kind
 */
async function renderPolicyCard(view, kind) {
  const renderActions = (/** @type {Policy} */ policy) => [
    renderButton("Edit", () => openPolicyDialog(view, kind, policy)),
    renderDestructiveButton(
      view,
      "Delete",
      () => [
        [`Delete the ${kind.noun} `, isolateText(policy.name), "?"],
        "Matching queues and exchanges lose these settings immediately.",
      ],
      () => sendJson("DELETE", apiPath`${kind.resource}/${policy.vhost}/${policy.name}`),
    ),
  ];
  const list = await renderPagedList(view, {
    path: apiPath`${kind.resource}/${view.params.vhost}`,
    pageParam: kind.resource,
    key: (/** @type {Policy} */ policy) => [policy.vhost, policy.name],
    columns: [
      { label: "Name", cell: (policy) => isolateText(policy.name), class: "name" },
      createVhostColumn(view),
      { label: "Pattern", cell: (policy) => renderCode(policy.pattern) },
      { label: "Applies to", cell: (policy) => policy["apply-to"], class: "wide-only" },
      {
        label: "Settings",
        cell: (policy) => renderKeyValues(policy.definition),
        class: "wide-only",
      },
      { label: "Priority", cell: (policy) => policy.priority, class: "number wide-only" },
      hasTag(kind.tag) && { label: "Actions", cell: renderActions, class: "row-actions" },
    ],
    empty: () => renderEmptyState(`No ${kind.title.toLowerCase()}`, kind.emptyHint),
  });
  return renderCard(
    kind.title,
    list,
    hasTag(kind.tag) && renderButton(`Add ${kind.noun}`, () => openPolicyDialog(view, kind)),
  );
}

/**
 * @param {View} view
 * @param {typeof USER_POLICY} kind
 * @param {Policy} [existing]
 */
const openPolicyDialog = (view, kind, existing) =>
  openFormDialog(view, {
    title: existing ? ["Edit ", isolateText(existing.name)] : `New ${kind.noun}`,
    fields: [
      !existing &&
        renderRow(renderInput("Name", "name", { required: true }), renderVhostField(view)),
      renderInput("Pattern", "pattern", {
        value: existing?.pattern,
        placeholder: "^orders\\.",
        hint: "A regular expression. A lower limit or TTL also applies to messages already queued.",
      }),
      renderRow(
        renderSelect(
          "Applies to",
          "apply-to",
          [...new Set([...kind.targets, existing?.["apply-to"] ?? "queues"])],
          existing?.["apply-to"],
        ),
        renderInput("Priority", "priority", { type: "number", value: existing?.priority ?? 0 }),
      ),
      renderTableField(
        "Setting",
        { ...QUEUE_SETTINGS, "alternate-exchange": "an exchange" },
        existing?.definition,
      ),
    ],
    action: "Save",
    async submit(values, data) {
      const { vhost, name } = existing ?? values;
      const resourcePath = apiPath`${kind.resource}/${vhost}/${name}`;
      const body = {
        pattern: values.pattern,
        "apply-to": values["apply-to"],
        priority: Number(values.priority),
        definition: readTable(data, "Setting"),
      };
      await (existing ? sendJson("PUT", resourcePath, body) : createResource(resourcePath, body));
      return `Saved the ${kind.noun}.`;
    },
  });
