import { h } from "../lib/dom.js";
import { readAddress } from "../parts/address.js";
import { renderHeading, renderNotice } from "../parts/basics.js";
import { renderForm, renderSubmitButton } from "../parts/form.js";
import { renderMessageFields, publishMessage } from "../parts/publishing.js";

/** @import { View } from "../lib/view.js" */

/** @param {View} view */
export function renderPublishPage(view) {
  const fields = renderMessageFields(view.vhost, readAddress(view.params));
  const publishForm = renderForm(fields, renderSubmitButton("Publish"), async (values, data) => {
    const { routed, notification } = await publishMessage(view.vhost, values, data);
    return renderNotice(routed ? "good" : "warn", notification);
  });
  return [
    renderHeading("Publish", "Send a test message, addressed as a client of any protocol would."),
    h("section", { class: "card narrow" }, publishForm),
  ];
}
