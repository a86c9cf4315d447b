// An MQTT 5 client over WebSocket, which takes commands on stdin and reports on stdout.

import { createInterface } from "node:readline";
import mqtt from "mqtt";

const client = await mqtt.connectAsync(process.argv[2], { protocolVersion: 5, reconnectPeriod: 0 });
client.on("message", (topic, body, { qos }) => {
  console.log("delivered", JSON.stringify({ topic, body: body.toString("hex"), qos }));
});

for await (const line of createInterface({ input: process.stdin })) {
  const { filter, topic, body, qos } = JSON.parse(line);
  if (filter) {
    await client.subscribeAsync(filter, { qos });
  } else {
    await client.publishAsync(topic, Buffer.from(body, "hex"), { qos });
  }
  console.log("done");
}
await client.endAsync();
