// Shows the beds' readings and switches their fans. An MQTT topic `greenhouse/herbs/reading` is
// the STOMP destination `/topic/greenhouse.herbs.reading`, in both directions.

import { Client } from "@stomp/stompjs";

/** @typedef {{ celsius: number, humidity: number, fan: boolean }} Reading */

const CHART_POINTS = 40;
const TRAFFIC_LINES = 6;

/** @type {Map<string, { card: Element, history: number[] }>} */
const beds = new Map();

const client = new Client({
  brokerURL: new URLSearchParams(location.search).get("broker") ?? "ws://localhost:15674/ws",
  connectHeaders: { login: "guest", passcode: "guest" },
  onConnect() {
    showStatus("Live");
    client.subscribe("/topic/greenhouse.*.reading", ({ headers, body }) => {
      showReading(headers.destination.split(".")[1], JSON.parse(body));
      showTraffic("received", headers.destination, body);
    });
  },
  onStompError({ body }) {
    client.deactivate();
    showStatus(body);
  },
  onWebSocketClose() {
    if (client.active) showStatus("Reconnecting");
  },
});
client.activate();

/**
 * Publishes a fan command. The button changes only when the next reading reports the new state.
 * @param {string} name
 * @param {boolean} fan
 */
function switchFan(name, fan) {
  if (!client.connected) return;
  const command = { destination: `/topic/greenhouse.${name}.command`, body: JSON.stringify({ fan }) };
  client.publish(command);
  showTraffic("sent", command.destination, command.body);
}

/** @param {string} name */
function addBed(name) {
  const template = /** @type {HTMLTemplateElement} */ (findElement(document, "#bed"));
  const card = findElement(document.importNode(template.content, true), "article");
  const button = findElement(card, "button");
  card.ariaLabel = findElement(card, "h2").textContent = name;
  button.addEventListener("click", () => switchFan(name, button.ariaChecked !== "true"));

  const bed = { card, history: /** @type {number[]} */ ([]) };
  beds.set(name, bed);
  const index = [...beds.keys()].sort().indexOf(name);
  const grid = findElement(document, "#beds");
  grid.insertBefore(card, grid.children.item(index));
  return bed;
}

/**
 * @param {string} name
 * @param {Reading} reading
 */
function showReading(name, { celsius, humidity, fan }) {
  const { card, history } = beds.get(name) ?? addBed(name);
  findElement(card, ".temperature span").textContent = celsius.toFixed(1);
  findElement(card, ".humidity").textContent = `${humidity}% humidity`;
  findElement(card, "button").ariaChecked = String(fan);

  if (history.push(celsius) > CHART_POINTS) history.shift();
  const [low, high] = [Math.min(...history) - 1, Math.max(...history) + 1];
  const step = 100 / Math.max(history.length - 1, 1);
  const line = history.map((value, index) => `${index * step},${(30 * (high - value)) / (high - low)}`);
  findElement(card, "polyline").setAttribute("points", line.join(" "));
  findElement(card, "polygon").setAttribute("points", ["0,30", ...line, "100,30"].join(" "));
}

/**
 * @param {"sent" | "received"} direction
 * @param {string} destination
 * @param {string} body
 */
function showTraffic(direction, destination, body) {
  const list = findElement(document, "#traffic");
  const line = document.createElement("li");
  line.className = direction;
  line.textContent = `${direction === "sent" ? "→" : "←"} ${destination.padEnd(38)}${body}`;
  list.prepend(line);
  list.children.item(TRAFFIC_LINES)?.remove();
}

/** @param {string} text */
function showStatus(text) {
  const status = findElement(document, "#status");
  status.textContent = text;
  status.classList.toggle("live", text === "Live");
}

/**
 * @param {ParentNode} parent
 * @param {string} selector
 */
function findElement(parent, selector) {
  const element = parent.querySelector(selector);
  if (!element) throw new Error(`no element matches selector "${selector}"`);
  return element;
}
