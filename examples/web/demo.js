// Starts three simulated beds, and serves this directory to the browser.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname } from "node:path";
import { parseArgs } from "node:util";

import { startBed } from "./device.js";

const TYPES = new Map([
  [".html", "text/html"],
  [".css", "text/css"],
  [".js", "text/javascript"],
]);

const { values: flags } = parseArgs({
  options: {
    mqtt: { type: "string", default: "mqtt://127.0.0.1:1883" },
    port: { type: "string", default: "8000" },
  },
});

await startBed(flags.mqtt, "herbs", 21);
await startBed(flags.mqtt, "seedlings", 24);
await startBed(flags.mqtt, "tomatoes", 29);

const server = createServer(async (request, response) => {
  try {
    // Parsing removes every `..`, so the file is in this directory.
    const { pathname } = new URL(request.url ?? "/", "http://localhost");
    const path = pathname === "/" ? "/index.html" : pathname;
    const body = await readFile(new URL(`.${path}`, import.meta.url));
    response.writeHead(200, { "content-type": TYPES.get(extname(path)) ?? "text/plain" }).end(body);
  } catch {
    response.writeHead(404).end();
  }
});

server.listen(Number(flags.port), "127.0.0.1", () => {
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  console.log(`Open http://localhost:${port}`);
});
