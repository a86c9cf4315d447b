// Form fields, forms and confirmation dialogs.

import { h, isolateText, patchChildren } from "../lib/dom.js";
import { parseInputValue, formatInputValue } from "../lib/json.js";
import { session } from "../lib/session.js";
import { renderButton, renderNotice } from "./basics.js";

/** @import { Attributes, Child, Children } from "../lib/dom.js" */
/** @import { View } from "../lib/view.js" */

/** @typedef {Record<string, string>} Values keyed by field name; unchecked boxes are absent */
/** @typedef {(values: Values, data: FormData) => Promise<Child | void>} Submit */

const TOAST_MS = 6000;

let lastId = 0;
const generateId = () => `field-${++lastId}`;

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} [hint]
 */
export function renderField(label, control, hint) {
  const id = (control.id = generateId());
  if (hint) control.setAttribute("aria-describedby", `${id}-hint`);
  const small = hint && h("small", { id: `${id}-hint` }, hint);
  return h("div", { class: "field" }, h("label", { for: id }, label), control, small);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Attributes & { hint?: Child }} [options]
 */
export const renderInput = (label, name, { hint, ...attributes } = {}) =>
  renderField(label, h("input", { name, ...NO_AUTOCORRECT, ...attributes }), hint);

export const NO_AUTOCORRECT = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

/**
 * Renders a text field with suggestions, which `suggest` loads as the user types.
 * @param {string} label
 * @param {string} name
 * @param {(text: string) => Promise<string[]>} suggest
 * @param {Attributes & { hint?: Child }} [options]
 */
export function renderAutocomplete(label, name, suggest, options = {}) {
  const list = h("datalist", { id: generateId() });
  /** @param {{ target: HTMLInputElement }} event */
  async function updateSuggestions({ target }) {
    const text = target.value;
    // The form works without suggestions, and reports its own errors.
    const names = await suggest(text).catch(() => []);
    if (text === target.value)
      patchChildren(
        list,
        names.map((value) => h("option", { value })),
      );
  }
  return [
    renderInput(label, name, {
      list: list.id,
      oninput: updateSuggestions,
      onfocus: updateSuggestions,
      ...options,
    }),
    list,
  ];
}

/**
 * @param {string[]} values
 * @param {string | undefined} selected
 */
const renderOptions = (values, selected) =>
  values.map((value) => h("option", { value, selected: value === selected }, value));

/**
 * @param {string} label
 * @param {string} name
 * @param {string[]} values
 * @param {string} [selected]
 */
export const renderSelect = (label, name, values, selected) =>
  renderField(label, h("select", { name }, renderOptions(values, selected)));

/** @param {View} view */
export const renderVhostField = (view) =>
  session.vhosts.length > 1
    ? renderSelect("Vhost", "vhost", session.vhosts, view.vhost)
    : h("input", { type: "hidden", name: "vhost", value: view.vhost });

/**
 * @param {string} label
 * @param {string} name
 * @param {string} [hint]
 */
export const renderCheckbox = (label, name, checked = false, hint) =>
  h(
    "label",
    { class: "checkbox" },
    h("input", { type: "checkbox", name, checked }),
    h("span", {}, label, hint && h("small", {}, hint)),
  );

/** @param {Children} fields */
export const renderRow = (...fields) => h("div", { class: "row" }, fields);

/**
 * Renders editable name-value rows. `readTable` reads them from the submitted form.
 * @param {string} rowLabel the label of one row, such as "Header"
 * @param {Record<string, string>} valueHints suggested names, each with a placeholder for its value
 * @param {FieldTable} [initial]
 */
export function renderTableField(rowLabel, valueHints, initial = {}) {
  const list = h(
    "datalist",
    { id: generateId() },
    renderOptions(Object.keys(valueHints), undefined),
  );
  const rows = h("div", { class: "table-rows" });
  function addRow(key = "", text = "") {
    const renderCell = (/** @type {string} */ part, /** @type {Attributes} */ attributes) =>
      h("input", {
        name: `${rowLabel} ${part}`,
        "aria-label": `${rowLabel} ${part}`,
        ...NO_AUTOCORRECT,
        ...attributes,
      });
    const value = renderCell("value", { value: text, placeholder: 'text, 42, true or "42"' });
    const updateHint = () => (value.placeholder = valueHints[name.value] ?? value.placeholder);
    const name = renderCell("name", {
      value: key,
      placeholder: "name",
      list: list.id,
      oninput: updateHint,
    });
    function removeRow() {
      rowElement.remove();
      addButton.focus();
    }
    const rowElement = h("div", {}, name, value, renderButton("Remove", removeRow, "link"));
    rows.append(rowElement);
    return name;
  }
  const addButton = renderButton(`+ Add ${rowLabel.toLowerCase()}`, () => addRow().focus(), "link");
  for (const [key, value] of Object.entries(initial)) addRow(key, formatInputValue(value));
  return h("div", { class: "table-field" }, rows, addButton, list);
}

/**
 * @param {FormData} data
 * @param {string} rowLabel
 * @returns {FieldTable}
 */
export function readTable(data, rowLabel) {
  const values = data.getAll(`${rowLabel} value`).map((text) => parseInputValue(String(text)));
  const entries = data.getAll(`${rowLabel} name`).map((name, index) => [name, values[index]]);
  return Object.fromEntries(entries.filter(([name]) => name));
}

/**
 * Renders a form that shows the result or error of `submit` below its fields.
 * @param {Child} fields
 * @param {Child} buttons
 * @param {Submit} submit
 */
export function renderForm(fields, buttons, submit) {
  const resultElement = h("div", { class: "live", "aria-live": "polite" });
  const element = h("form", { onsubmit }, fields, resultElement, h("footer", {}, buttons));
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    patchChildren(resultElement, []);
    const data = new FormData(element);
    try {
      patchChildren(
        resultElement,
        (await submit(/** @type {Values} */ (Object.fromEntries(data)), data)) ?? [],
      );
    } catch (error) {
      patchChildren(
        resultElement,
        renderNotice("bad", isolateText(/** @type {Error} */ (error).message)),
      );
    }
    element.ariaBusy = null;
  }
  return element;
}

/** @param {string} label */
export const renderSubmitButton = (label, style = "primary") =>
  h("button", { class: style }, label);

/**
 * @param {View} view the dialog closes when this view closes
 * @param {Child} title
 * @param {(close: () => void) => Child} content
 */
export function openDialog(view, title, content) {
  const id = generateId();
  const element = h("dialog", { "aria-labelledby": id, onclose: () => element.remove() });
  const close = () => element.close();
  patchChildren(element, [h("h2", { id }, title), content(close)]);
  view.signal.addEventListener("abort", close);
  document.body.append(element);
  element.showModal();
}

/**
 * Opens a form in a dialog. On success, shows the result of `submit` and refreshes `view`.
 * @param {View} view
 * @param {{ title: Child, fields: Child, action: string, danger?: boolean, submit: Submit }} options
 */
export function openFormDialog(view, { title, fields, action, danger, submit }) {
  openDialog(view, title, (close) => {
    const buttons = [
      renderButton("Cancel", close),
      renderSubmitButton(action, danger ? "destroy" : "primary"),
    ];
    return renderForm(fields, buttons, async (values, data) => {
      const notification = await submit(values, data);
      close();
      if (notification) showToast(notification);
      view.refresh();
    });
  });
}

/**
 * Renders a button that asks to confirm an irreversible action. Cancel has the initial focus.
 * @param {View} view
 * @param {string} action
 * @param {() => [title: Child, consequence: Child]} getPrompt
 * @param {Submit} submit
 */
export const renderDestructiveButton = (view, action, getPrompt, submit) =>
  renderButton(
    action,
    () => {
      const [title, consequence] = getPrompt();
      openFormDialog(view, {
        title,
        fields: h("p", {}, consequence),
        action,
        danger: true,
        submit,
      });
    },
    "danger",
  );

/** @param {Child} notification */
export function showToast(notification) {
  const element = h("p", {}, notification);
  document.getElementById("toasts")?.append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}
