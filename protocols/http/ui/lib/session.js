// The logged-in user and the vhosts visible to that user.

import { getJson } from "./api.js";

export const session = {
  name: "",
  /** @type {string[]} */
  tags: [],
  /** @type {string[]} */
  vhosts: [],
  clustered: false,
};

export async function loadSession() {
  const user = await getJson("whoami");
  const vhosts = await getJson("vhosts", { columns: "name" });
  const overview = await getJson("overview", { columns: "has_majority" });
  session.clustered = "has_majority" in overview;
  session.name = user.name;
  session.tags = user.tags;
  session.vhosts = vhosts.map((/** @type {Vhost} */ vhost) => vhost.name);
}

/**
 * Whether the user has `tag` or is an administrator. Only hides controls; the broker enforces tags.
 * @param {string} tag
 */
export const hasTag = (tag) => session.tags.includes(tag) || session.tags.includes("administrator");
