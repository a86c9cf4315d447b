// Tables, and lists with search, sorting and pagination.

import { ApiError, getJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatCount, getRate } from "../lib/format.js";
import { session } from "../lib/session.js";
import { renderNumber, renderBadge, renderButton, renderEmptyState, renderRate } from "./basics.js";

/** @import { Child, Children } from "../lib/dom.js" */
/** @import { View } from "../lib/view.js" */

/**
 * @template T
 * @typedef {object} Column
 * @property {string} label
 * @property {(row: T) => Child} cell
 * @property {string} [sort] the API field to sort this column by
 * @property {string} [class] `number`, `name`, `row-actions`; `wide-only` (hidden on phones)
 */

/**
 * @template T
 * @typedef {object} TableSpec
 * @property {NoInfer<(Column<T> | false)[]>} columns
 * @property {(row: T) => unknown} key identifies a row across polls
 * @property {() => Child} empty
 */

export const PAGE_SIZE = 50;
/** The delay between the last keystroke and the search request. */
const SEARCH_DEBOUNCE_MS = 200;

/**
 * @template T
 * @param {TableSpec<T>} spec
 * @param {T[]} items
 * @param {(column: Column<T>) => Node} [renderHeader]
 */
export function renderTable(spec, items, renderHeader = renderPlainHeader) {
  if (items.length === 0) return spec.empty();
  const columns = spec.columns.filter((column) => column !== false);
  const renderRow = (/** @type {T} */ item) =>
    h(
      "tr",
      { "data-key": JSON.stringify(spec.key(item)) },
      columns.map((column) => h("td", { class: column.class }, column.cell(item))),
    );
  const head = h("thead", {}, h("tr", {}, columns.map(renderHeader)));
  return h(
    "div",
    { class: "table-scroll" },
    h("table", {}, head, h("tbody", {}, items.map(renderRow))),
  );
}

/** @param {Column<any>} column */
const renderPlainHeader = (column) => h("th", { class: column.class }, h("span", {}, column.label));

/**
 * @param {View} view
 * @param {Column<any>} column
 */
function renderSortingHeader(view, column) {
  const field = column.sort;
  if (!field) return renderPlainHeader(column);
  const [current, descending] = [view.params.sort, `-${field}`];
  const [first, second] = column.class?.includes("number")
    ? [descending, field]
    : [field, descending];
  const toggleSort = () =>
    view.setParams({ sort: current === first ? second : first, page: undefined });
  const order = (current === field && "ascending") || (current === descending && "descending");
  return h(
    "th",
    { class: column.class, "aria-sort": order },
    renderButton(column.label, toggleSort, "link"),
  );
}

/**
 * Renders one page of a list, selected by the URL parameters `search`, `sort` and `page`.
 * @template T
 * @param {View} view
 * @param {TableSpec<T> & { path: string, search?: string, pageParam?: string }} list `search` labels
 *   the search box; a second list on a page needs its own `pageParam`
 */
export async function renderPagedList(view, list) {
  const pageParam = list.pageParam ?? "page";
  const getRequestedPage = () => Math.max(Math.trunc(Number(view.params[pageParam])) || 1, 1);
  const poller = await view.startPolling(() => loadPage(view, list.path, getRequestedPage()));
  const createPageHandler = (/** @type {number} */ page) => () =>
    view.setParams({ [pageParam]: String(page) });
  const content = poller.renderLive(({ items, page, page_count, filtered_count }) => {
    if (filtered_count === 0 && view.params.search) {
      return renderEmptyState(
        ["Nothing matches “", isolateText(view.params.search), "”"],
        "Try a part of the name.",
      );
    }
    return [
      renderTable(list, items, (column) => renderSortingHeader(view, column)),
      (page_count > 1 || (list.search && items.length > 0)) &&
        renderPager(
          formatRange((page - 1) * PAGE_SIZE, items.length, filtered_count),
          page > 1 && createPageHandler(page - 1),
          page < page_count && createPageHandler(page + 1),
        ),
    ];
  });
  return [list.search && renderToolbar(renderSearchBox(view, list.search)), content];
}

/**
 * @param {View} view
 * @param {string} path
 * @param {number} page
 * @returns {Promise<Paged<any> & { page: number }>}
 */
async function loadPage(view, path, page) {
  const { search: name, sort } = view.params;
  const order = sort ? { sort: sort.replace(/^-/, ""), sort_reverse: sort.startsWith("-") } : {};
  const fetchPage = (/** @type {number} */ page) =>
    getJson(path, { page, page_size: PAGE_SIZE, name, ...order });
  try {
    return await fetchPage(page);
  } catch (error) {
    if (page === 1 || !(error instanceof ApiError && error.status === 400)) throw error;
    // The list has shrunk, and no longer has this page.
    return fetchPage(Math.max((await fetchPage(1)).page_count, 1));
  }
}

/**
 * Renders a list with cursor pagination. The `after` URL parameter holds the cursor.
 * @template T
 * @param {View} view
 * @param {TableSpec<T>} spec
 * @param {(after: string | undefined) => Promise<{ items: T[], next: string | null }>} load
 */
export async function renderCursorList(view, spec, load) {
  const poller = await view.startPolling(() => load(view.params.after));
  return poller.renderLive(({ items, next }) => {
    const onFirst = view.params.after !== undefined && (() => view.setParams({ after: undefined }));
    const onNext = next !== null && (() => view.setParams({ after: next }));
    return [
      renderTable(spec, items),
      (onFirst || onNext) && renderPager(`${items.length} shown`, onFirst, onNext, "First"),
    ];
  });
}

/**
 * @param {number} offset
 * @param {number} itemCount
 * @param {number} total
 */
export const formatRange = (offset, itemCount, total) =>
  `${formatCount(offset + 1)}–${formatCount(offset + itemCount)} of ${formatCount(total)}`;

/**
 * @param {string} position
 * @param {(() => void) | false} onBack
 * @param {(() => void) | false} onNext
 */
export function renderPager(position, onBack, onNext, backLabel = "Previous") {
  // Uses `aria-disabled`, because a button that becomes `disabled` loses the focus.
  const renderPagerButton = (
    /** @type {string} */ label,
    /** @type {(() => void) | false} */ onclick,
  ) => h("button", { type: "button", "aria-disabled": String(!onclick), onclick }, label);
  const buttons = (onBack || onNext) && [
    renderPagerButton(backLabel, onBack),
    renderPagerButton("Next", onNext),
  ];
  return h("footer", { class: "pager" }, h("span", {}, position), buttons);
}

/** @param {Children} children */
export const renderToolbar = (...children) => h("div", { class: "toolbar" }, children);

/** @param {Children} children */
export const renderPanel = (...children) => h("section", { class: "card" }, children);

/**
 * @param {View} view
 * @param {string} label
 */
export function renderSearchBox(view, label) {
  let timer = 0;
  const inputElement = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    "aria-keyshortcuts": "/",
    spellcheck: "false",
    value: view.params.search,
    oninput() {
      clearTimeout(timer);
      const changes = {
        search: inputElement.value || undefined,
        page: undefined,
        after: undefined,
      };
      timer = window.setTimeout(() => view.setParams(changes, "replaceState"), SEARCH_DEBOUNCE_MS);
    },
  });
  return inputElement;
}

/**
 * Returns the vhost column, or false if the list cannot span several vhosts.
 * @param {View} view
 * @returns {Column<{ vhost: string }> | false}
 */
export const createVhostColumn = (view) =>
  view.params.vhost === undefined &&
  session.vhosts.length > 1 && { label: "Vhost", cell: (row) => isolateText(row.vhost) };

/** @returns {Column<{ node: string, state: string }> | false} */
export const createNodeColumn = () =>
  session.clustered && { label: "Node", sort: "node", cell: renderNodeName, class: "wide-only" };

/** @param {{ node: string, state: string }} row */
export const renderNodeName = ({ node, state }) =>
  state === "down" ? renderBadge("down", "bad") : isolateText(node);

/**
 * @param {string} label
 * @param {string} counter one of `message_stats`
 * @returns {Column<{ message_stats?: Counters }>}
 */
export const createRateColumn = (label, counter) => ({
  label,
  sort: `message_stats.${counter}_details.rate`,
  cell: (row) => renderRate(getRate(row.message_stats, counter)),
  class: "number wide-only",
});

/**
 * @template {string} Field
 * @param {string} label
 * @param {Field} field
 * @returns {Column<Partial<Record<Field, number>>>}
 */
export const createCountColumn = (label, field, className = "") => ({
  label,
  sort: field,
  cell: (row) => renderNumber(row[field]),
  class: `number ${className}`,
});
