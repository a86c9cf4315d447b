// Runs one scenario with amqplib, and prints what happened. Usage: amqplib.js delete|traffic URI

import { connect } from "amqplib";

const DELETE_COUNT = 50;

const [scenario, uri] = process.argv.slice(2);
const connection = await connect(uri);

/** Deletes durable queues whose consumers close the channel when they are cancelled. */
async function deleteWhileConsuming() {
  for (let index = 0; index < DELETE_COUNT; index++) {
    const channel = await connection.createChannel();
    const closed = new Promise((resolve) => channel.once("close", resolve));
    const { queue } = await channel.assertQueue(`jobs-${index}`, { durable: true });
    await channel.consume(queue, (message) => message === null && channel.close());
    const { messageCount } = await channel.deleteQueue(queue);
    await closed;
    console.log("deleted with", messageCount);
  }
}

async function exchangeMessages() {
  const channel = await connection.createConfirmChannel();
  const { queue } = await channel.assertQueue("tasks", { durable: true });
  await channel.bindQueue(queue, "amq.topic", "tasks.*");
  channel.on("return", ({ fields }) => console.log("returned", fields.routingKey));
  for (const key of ["tasks.first", "unbound", "tasks.last"]) {
    const options = { persistent: true, mandatory: true, headers: { attempt: 1 } };
    channel.publish("amq.topic", key, Buffer.from("žluť"), options);
  }
  await channel.waitForConfirms();
  await channel.prefetch(1);
  await new Promise((resolve) =>
    channel.consume(queue, (message) => {
      if (message === null) throw new Error(`the consumer of ${queue} was cancelled`);
      const { content, fields, properties } = message;
      console.log(fields.routingKey, content.toString(), properties.headers?.attempt);
      channel.ack(message);
      if (fields.routingKey === "tasks.last") resolve(undefined);
    }),
  );
  await channel.close();
  const inspector = await connection.createChannel();
  console.log("remaining", (await inspector.checkQueue(queue)).messageCount);
}

await (scenario === "delete" ? deleteWhileConsuming() : exchangeMessages());
await connection.close();
