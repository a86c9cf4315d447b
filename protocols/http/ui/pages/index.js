// The page registry, keyed by the page name in the URL.

import { renderClusterPage } from "./cluster.js";
import { renderConnectionPage } from "./connection.js";
import { renderConnectionsPage } from "./connections.js";
import { renderDefinitionsPage } from "./definitions.js";
import { renderExchangePage } from "./exchange.js";
import { renderExchangesPage } from "./exchanges.js";
import { renderHeldPage } from "./held.js";
import { renderOverviewPage } from "./overview.js";
import { renderPoliciesPage } from "./policies.js";
import { renderPublishPage } from "./publish.js";
import { renderQueuePage } from "./queue.js";
import { renderQueuesPage } from "./queues.js";
import { renderRetainedPage } from "./retained.js";
import { renderSessionsPage } from "./sessions.js";
import { renderTopologyPage } from "./topology.js";
import { renderTracePage } from "./trace.js";
import { renderUserPage } from "./user.js";
import { renderUsersPage } from "./users.js";
import { renderVhostPage } from "./vhost.js";
import { renderVhostsPage } from "./vhosts.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { View } from "../lib/view.js" */

/**
 * @typedef {object} Page
 * @property {(view: View) => Child | Promise<Child>} render
 * @property {string} [tag] the user tag required to open the page
 * @property {boolean} [clustered] listed in the menu only in a cluster
 * @property {{ group: string, label: string, icon: string }} [menu]
 * @property {string} [listPage] for a detail page, the name of its list page
 * @property {"one" | "none"} [vhosts] how many vhosts it shows; by default, one or all
 */

/** @type {(group: string, label: string, icon: string) => Page["menu"]} */
const createMenuItem = (group, label, icon) => ({ group, label, icon });

const ADMIN = /** @type {const} */ ({ tag: "administrator", vhosts: "none" });

/** @type {Record<string, Page>} */
const pages = {
  "": {
    render: renderOverviewPage,
    vhosts: "none",
    menu: createMenuItem("", "Overview", "M2 11h3.5l2.5-7 4 12 2.5-5H18"),
  },
  connections: {
    render: renderConnectionsPage,
    menu: createMenuItem("", "Connections", "M7 2v4m6-4v4M5 6h10v3a5 5 0 0 1-10 0zm5 8v4"),
  },
  connection: { render: renderConnectionPage, listPage: "connections" },
  exchanges: {
    render: renderExchangesPage,
    menu: createMenuItem("", "Exchanges", "M2 10h6l5-5h4m-2-2 2 2-2 2m-7 3 5 5h4m-2-2 2 2-2 2"),
  },
  exchange: { render: renderExchangePage, listPage: "exchanges" },
  queues: {
    render: renderQueuesPage,
    menu: createMenuItem("", "Queues", "M2.5 6h15v8h-15zM10 6v8m3.75-8v8"),
  },
  queue: { render: renderQueuePage, listPage: "queues" },
  held: {
    render: renderHeldPage,
    menu: createMenuItem(
      "",
      "Held messages",
      "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14zm0 3.5V10l2.5 1.5",
    ),
  },
  topology: {
    render: renderTopologyPage,
    vhosts: "one",
    menu: createMenuItem(
      "Diagnostics",
      "Topology",
      "M2 8h4v4H2zm12-5h4v4h-4zm0 10h4v4h-4zm-8-3h4m4-5h-4v10h4",
    ),
  },
  trace: {
    render: renderTracePage,
    vhosts: "one",
    menu: createMenuItem(
      "Diagnostics",
      "Trace",
      "M9 3a6 6 0 1 0 0 12A6 6 0 0 0 9 3zm4.5 10.5L17 17",
    ),
  },
  publish: {
    render: renderPublishPage,
    vhosts: "one",
    menu: createMenuItem("Diagnostics", "Publish", "M17 3 3 8.5l6 2.5 2.5 6zm0 0-8 8"),
  },
  sessions: {
    render: renderSessionsPage,
    menu: createMenuItem("MQTT", "Sessions", "M6 2.5h8v15H6zm3.5 12h1"),
  },
  retained: {
    render: renderRetainedPage,
    vhosts: "one",
    menu: createMenuItem("MQTT", "Retained", "M5 3h10v14l-5-4-5 4z"),
  },
  cluster: {
    render: renderClusterPage,
    tag: "monitoring",
    clustered: true,
    vhosts: "none",
    menu: createMenuItem(
      "Manage",
      "Cluster",
      "M8 2.5h4v4H8zm-5.5 11h4v4h-4zm11 0h4v4h-4zM9 6.5l-4 7m6-7 4 7m-8.5 2h7",
    ),
  },
  vhosts: {
    render: renderVhostsPage,
    ...ADMIN,
    menu: createMenuItem("Manage", "Vhosts", "m10 3 7 4-7 4-7-4zm-7 9 7 4 7-4"),
  },
  vhost: { render: renderVhostPage, ...ADMIN, listPage: "vhosts" },
  users: {
    render: renderUsersPage,
    ...ADMIN,
    menu: createMenuItem(
      "Manage",
      "Users",
      "M10 3a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM4 17c0-6.5 12-6.5 12 0",
    ),
  },
  user: { render: renderUserPage, ...ADMIN, listPage: "users" },
  policies: {
    render: renderPoliciesPage,
    tag: "policymaker",
    menu: createMenuItem("Manage", "Policies", "M3 6.5h14m-14 7h14M7 4v5m6 2v5"),
  },
  definitions: {
    render: renderDefinitionsPage,
    tag: "administrator",
    menu: createMenuItem("Manage", "Definitions", "M4.5 2.5h7l4 4v11h-11zm3 8h5m-5 3.5h5"),
  },
};

export const PAGES = new Map(Object.entries(pages));
