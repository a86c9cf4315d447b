import { downloadBlob, apiPath, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { loadSession } from "../lib/session.js";
import { renderCard, renderGrid, renderHeading, renderNotice } from "../parts/basics.js";
import { openFormDialog, renderForm, renderInput, renderSubmitButton } from "../parts/form.js";

/** @import { View } from "../lib/view.js" */

/** @param {View} view */
export function renderDefinitionsPage(view) {
  const { vhost } = view.params;
  const resourcePath = apiPath`definitions/${vhost}`;
  const renderScope = () =>
    vhost === undefined ? "the whole broker" : ["the vhost ", isolateText(vhost)];
  const contents =
    vhost === undefined
      ? "vhosts, users with their password hashes, permissions, policies, exchanges, queues and bindings"
      : "policies, exchanges, queues and bindings";

  const exportForm = renderForm(
    h("p", {}, "One JSON file for ", renderScope(), `: ${contents}. It has no messages.`),
    renderSubmitButton("Download"),
    async () => {
      const file = URL.createObjectURL(await downloadBlob(resourcePath));
      h("a", { href: file, download: "definitions.json" }).click();
      URL.revokeObjectURL(file);
    },
  );

  const resultElement = h("div", { class: "live", role: "status" });
  const importForm = renderForm(
    [
      h("p", {}, "Imports a Trivium or RabbitMQ definitions file into ", renderScope(), "."),
      renderInput("File", "file", {
        type: "file",
        accept: ".json,application/json",
        required: true,
      }),
      resultElement,
    ],
    renderSubmitButton("Import", ""),
    async (_values, data) => {
      const file = /** @type {File} */ (data.get("file"));
      openFormDialog(view, {
        title: ["Import ", isolateText(file.name), "?"],
        fields: h(
          "p",
          {},
          "Users, permissions and policies of the same names are replaced. Nothing else is removed.",
        ),
        action: "Import",
        danger: true,
        async submit() {
          resultElement.replaceChildren(
            renderImportResult(await sendJson("POST", resourcePath, file)),
          );
          await loadSession();
        },
      });
    },
  );
  return [
    renderHeading("Definitions", "Export or import the broker's definitions as JSON."),
    renderGrid(renderCard("Export", exportForm), renderCard("Import", importForm)),
  ];
}

/** @param {{ skipped?: string[] } | null} response */
function renderImportResult(response) {
  const skipped = response?.skipped ?? [];
  if (skipped.length === 0) return renderNotice("good", "Imported everything.");
  return renderNotice(
    "warn",
    "Imported, with these items skipped:",
    skipped.map((description) => [h("br"), isolateText(description)]),
  );
}
