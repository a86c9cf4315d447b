// DOM construction and patching. Strings become text nodes, so nothing is parsed as HTML.

/** @typedef {Node | string | number | false | null | undefined | Children} Child */
/** @typedef {Child[]} Children */
/** @typedef {Record<string, unknown>} Attributes `on…` is an event handler; `data-key` is a key */

/** Control characters, zero-width characters, and characters that change text direction. */
const INVISIBLE_CHARACTERS = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}\u200b\u2060\ufeff]/gu;

/** @type {WeakMap<Node, Record<string, unknown>>} */
const handlers = new WeakMap();

/**
 * Replaces invisible characters with escape sequences, except those in `allowed`.
 * @param {string} text
 */
export function escapeInvisible(text, allowed = "") {
  return text.replace(INVISIBLE_CHARACTERS, (character) =>
    allowed.includes(character) ? character : `\\u{${character.charCodeAt(0).toString(16)}}`,
  );
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {Children} children
 */
export function h(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} [attributes]
 * @param {Children} children
 */
export function svg(tag, attributes = {}, ...children) {
  return populateElement(
    document.createElementNS("http://www.w3.org/2000/svg", tag),
    attributes,
    children,
  );
}

/**
 * Wraps user-supplied `text` in `<bdi>`, so that its direction cannot affect adjacent text.
 * @param {string} text
 */
export const isolateText = (text) => h("bdi", {}, text);

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Children} children
 */
function populateElement(element, attributes, children) {
  /** @type {Record<string, unknown>} */
  const eventHandlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) eventHandlers[name] = value;
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  handlers.set(Object.assign(element, eventHandlers), eventHandlers);
  element.append(...toNodes(children, element.localName === "pre" ? "\t\r\n" : ""));
  return element;
}

/**
 * @param {Child} child
 * @param {string} allowed
 * @returns {Node[]}
 */
function toNodes(child, allowed) {
  if (Array.isArray(child)) return child.flatMap((item) => toNodes(item, allowed));
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : new Text(escapeInvisible(String(child), allowed))];
}

/** @param {Node} node */
const getNodeKey = (node) =>
  node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key")}` : "";

/**
 * Updates the children of `parent` to match `content`, preserving focus, selection and scroll
 * position. `content` must consist of newly created, stateless nodes.
 * @param {Element} parent
 * @param {Child} content
 */
export function patchChildren(parent, content) {
  const reusableNodes = Map.groupBy([...parent.childNodes], getNodeKey);
  const targetNodes = toNodes(content, "").map((newNode) => {
    const oldNode = reusableNodes.get(getNodeKey(newNode))?.shift();
    return oldNode ? patchNode(oldNode, newNode) : newNode;
  });
  for (const unused of [...reusableNodes.values()].flat()) unused.remove();

  let next = parent.firstChild;
  for (const node of targetNodes) {
    // Moving a node clears its focus and selection, so move its siblings instead.
    while (next && next !== node && hasFocusOrSelection(node)) {
      const skippedNode = next;
      next = next.nextSibling;
      skippedNode.remove();
    }
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} node */
const hasFocusOrSelection = (node) =>
  node.contains(document.activeElement) || node.contains(getSelection()?.anchorNode ?? null);

/**
 * @param {Node} oldNode
 * @param {Node} newNode
 */
function patchNode(oldNode, newNode) {
  if (!(oldNode instanceof Element && newNode instanceof Element)) {
    if (oldNode.nodeValue !== newNode.nodeValue) oldNode.nodeValue = newNode.nodeValue;
    return oldNode;
  }
  for (const name of oldNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  }
  for (const name in handlers.get(oldNode)) Object.assign(oldNode, { [name]: null });
  const eventHandlers = handlers.get(newNode) ?? {};
  handlers.set(Object.assign(oldNode, eventHandlers), eventHandlers);
  // The value of a `<select>` is not an attribute, and changes when its options are patched.
  const selectState = newNode instanceof HTMLSelectElement && { value: newNode.value };
  patchChildren(oldNode, [...newNode.childNodes]);
  return Object.assign(oldNode, selectState);
}
