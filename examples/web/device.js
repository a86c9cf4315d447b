// A simulated greenhouse bed, which uses only MQTT over TCP.

import mqtt from "mqtt";

const REPORT_INTERVAL_MS = 500;
const FAN_COOLING_CELSIUS = 6;

/**
 * @param {string} broker
 * @param {string} name
 * @param {number} baseCelsius Where the temperature settles while the fan is off.
 */
export async function startBed(broker, name, baseCelsius) {
  const client = await mqtt.connectAsync(broker, { clientId: `greenhouse-${name}` });
  let celsius = baseCelsius;
  let fan = false;

  function publishReading() {
    const target = baseCelsius - (fan ? FAN_COOLING_CELSIUS : 0);
    celsius += (target - celsius) / 10 + (Math.random() - 0.5) / 2;
    const reading = { celsius: Number(celsius.toFixed(1)), humidity: Math.round(110 - 2 * celsius), fan };
    client.publish(`greenhouse/${name}/reading`, JSON.stringify(reading));
  }

  client.on("message", (_topic, command) => {
    fan = JSON.parse(command.toString()).fan === true;
    console.log(`${name}: fan ${fan ? "on" : "off"}`);
    publishReading();
  });
  await client.subscribeAsync(`greenhouse/${name}/command`);
  setInterval(publishReading, REPORT_INTERVAL_MS);
}
