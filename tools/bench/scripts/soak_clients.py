"""The clients of soak.py. Each runs in its own process until it is killed."""

import itertools
import os
import queue
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import amqp  # type: ignore[import-untyped]
import stomp  # type: ignore[import-untyped]
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

HOST = "127.0.0.1"
# Generous enough for a heavily loaded machine.
RESPONSE_TIMEOUT_SECONDS = 60
KEEP_ALIVE_SECONDS = 10
# Large enough that a low message rate fills, and so reclaims, many log segments.
BODY_BYTES_MAX = 16 * 1024
PREFETCH = 20
RETAINED_TOPICS = 20
TRANSACTION_MESSAGES = 3


@dataclass(frozen=True)
class ClientRun:
    """One run of a client, from its start to its crash."""

    flow: str
    number: int
    ports: dict[str, int]
    pause_seconds: float
    # Opened for appending. Each line is one write, so a crash cannot leave a partial line.
    event_log: int

    def log_event(self, event: str, *names: str) -> None:
        os.write(self.event_log, f"{event} {' '.join(names)}\n".encode())

    def generate_names(self) -> Iterator[str]:
        return (f"{self.flow}:{self.number}:{count}" for count in itertools.count())

    def generate_paced_names(self) -> Iterator[str]:
        for name in self.generate_names():
            time.sleep(random.expovariate(1 / self.pause_seconds))
            yield name

    def simulate_work(self) -> None:
        """Sleeps briefly, so that a crash can occur between two protocol steps."""
        time.sleep(random.uniform(0, self.pause_seconds / 4))

    def record_delivery(self, body: bytes) -> None:
        """Logs a delivery. Must precede the ack, so that a crash can only cause a duplicate."""
        name = body.partition(b" ")[0].decode()
        self.simulate_work()
        self.log_event("received" if body == generate_body(name) else "corrupted", name)
        self.simulate_work()


def generate_body(name: str) -> bytes:
    rng = random.Random(name)
    return f"{name} ".encode() + rng.randbytes(rng.randrange(BODY_BYTES_MAX))


def run_transactions(
    client_run: ClientRun, run_transaction: Callable[[list[str], bool], None]
) -> None:
    """Calls `run_transaction` with batches of messages, committing 80% of the batches."""
    for group in client_run.generate_paced_names():
        names = [f"{group}:{part}" for part in range(TRANSACTION_MESSAGES)]
        should_commit = random.random() < 0.8
        client_run.log_event("commit" if should_commit else "rollback", *names)
        run_transaction(names, should_commit)
        if should_commit:
            client_run.log_event("confirmed", *names)


def open_amqp_channel(port: int, confirms: bool = False) -> Any:
    connection = amqp.Connection(f"{HOST}:{port}", confirm_publish=confirms)
    connection.connect()
    return connection.channel()


def amqp_publish(channel: Any, name: str, exchange: str, key: str, **properties: object) -> None:
    message = amqp.Message(generate_body(name), **properties)
    channel.basic_publish(message, exchange, key, confirm_timeout=RESPONSE_TIMEOUT_SECONDS)


def run_amqp_publisher(
    client_run: ClientRun, mode: int = 2, exchange: str = "", delay_ms_max: int = 0
) -> None:
    channel = open_amqp_channel(client_run.ports["amqp"], confirms=True)
    for name in client_run.generate_paced_names():
        delay = {"x-delay": random.randint(0, delay_ms_max)}
        amqp_publish(
            channel, name, exchange, client_run.flow, delivery_mode=mode, application_headers=delay
        )
        client_run.log_event("confirmed", name)


def run_amqp_tx_publisher(client_run: ClientRun) -> None:
    channel = open_amqp_channel(client_run.ports["amqp"])
    channel.tx_select()

    def run_transaction(names: list[str], should_commit: bool) -> None:
        for name in names:
            channel.basic_publish(
                amqp.Message(generate_body(name), delivery_mode=2), "", client_run.flow
            )
        client_run.simulate_work()
        (channel.tx_commit if should_commit else channel.tx_rollback)()

    run_transactions(client_run, run_transaction)


def run_amqp_consumer(client_run: ClientRun, source: str = "", rejects: bool = False) -> None:
    channel = open_amqp_channel(client_run.ports["amqp"])

    def handle_message(message: Any) -> None:
        if rejects:
            channel.basic_reject(message.delivery_tag, requeue=False)
        elif random.random() < 0.05:
            channel.basic_reject(message.delivery_tag, requeue=True)
        else:
            client_run.record_delivery(message.body)
            channel.basic_ack(message.delivery_tag)

    channel.basic_qos(0, PREFETCH, False)
    channel.basic_consume(source or client_run.flow, callback=handle_message)
    client_run.log_event("ready", client_run.flow)
    while True:
        channel.connection.drain_events()


def run_amqp_echo(client_run: ClientRun) -> None:
    """Consumes its own messages through an auto-delete exchange and an exclusive queue."""
    channel = open_amqp_channel(client_run.ports["amqp"], confirms=True)
    exclusive_queue = channel.queue_declare(exclusive=True).queue
    # Auto-delete needs a binding. Reusing the name avoids a leak if a crash precedes the bind.
    channel.exchange_declare(client_run.flow, "topic", auto_delete=True)
    channel.queue_bind(exclusive_queue, client_run.flow, f"{client_run.number}.#")
    for name in client_run.generate_paced_names():
        amqp_publish(channel, name, client_run.flow, f"{client_run.number}.{name}")
        client_run.log_event("confirmed", name)
        client_run.record_delivery(channel.basic_get(exclusive_queue, no_ack=True).body)


class MqttClient:
    """A paho client that is driven by its caller's thread, and never reconnects."""

    def __init__(self, client_run: ClientRun, session: str = "", version: int = 5) -> None:
        self.responses: list[Any] = []
        self.deliveries: list[paho.MQTTMessage] = []
        self.client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id=session or f"{client_run.flow}-{client_run.number}",
            clean_session=None if version == 5 else not session,
            protocol=paho.MQTTv5 if version == 5 else paho.MQTTv311,
            manual_ack=True,
        )
        client.on_connect = lambda _client, _data, _flags, code, _properties: self.responses.append(
            code
        )
        client.on_subscribe = lambda _client, _data, _id, codes, _properties: self.responses.extend(
            codes
        )
        client.on_publish = lambda _client, _data, _id, code, _properties: self.responses.append(
            code
        )
        client.on_message = lambda _client, _data, message: self.deliveries.append(message)
        client.will_set(f"wills/{client_run.number}", b"crashed", qos=1)
        address = HOST, client_run.ports["mqtt"], KEEP_ALIVE_SECONDS
        if version == 5 and session:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = 3600
            client.connect(*address, clean_start=False, properties=properties)
        else:
            client.connect(*address)
        self.expect_success()

    def subscribe(self, topic: str) -> None:
        self.client.subscribe(topic, qos=1)
        self.expect_success()

    def publish(self, topic: str, name: str, qos: int = 1, retain: bool = False) -> None:
        self.client.publish(topic, generate_body(name), qos, retain)
        self.expect_success()

    def receive(
        self, client_run: ClientRun, timeout_seconds: float = RESPONSE_TIMEOUT_SECONDS
    ) -> None:
        message = self.wait_for_item(self.deliveries, timeout_seconds)
        client_run.record_delivery(message.payload)
        self.client.ack(message.mid, message.qos)

    def expect_success(self) -> None:
        code = self.wait_for_item(self.responses, RESPONSE_TIMEOUT_SECONDS)
        if code.is_failure:
            raise RuntimeError(f"the broker responded with reason code {code}")

    def wait_for_item(self, inbox: list[Any], timeout_seconds: float) -> Any:
        deadline = time.monotonic() + timeout_seconds
        while not inbox:
            if error := self.client.loop():
                raise ConnectionError(paho.error_string(error))
            if time.monotonic() > deadline:
                raise TimeoutError(f"no response from the broker within {timeout_seconds} s")
        return inbox.pop(0)


def run_mqtt_publisher(
    client_run: ClientRun, qos: int = 1, prefix: str = "", retain: bool = False
) -> None:
    client = MqttClient(client_run)
    for count, name in enumerate(client_run.generate_paced_names()):
        client.publish(f"{prefix}{client_run.flow}/{count % RETAINED_TOPICS}", name, qos, retain)
        client_run.log_event("confirmed", name)


def run_mqtt_subscriber(client_run: ClientRun, member: str = "", version: int = 5) -> None:
    """Subscribes in a persistent session. A non-empty `member` joins a shared subscription."""
    client = MqttClient(client_run, client_run.flow + member, version)
    client.subscribe(f"$share/soak/{client_run.flow}/+" if member else f"{client_run.flow}/+")
    client_run.log_event("ready", client_run.flow)
    while True:
        client.receive(client_run, timeout_seconds=float("inf"))


def run_mqtt_echo(client_run: ClientRun) -> None:
    """Consumes its own messages in a clean session, with a new client id and topic per run."""
    client = MqttClient(client_run)
    topic = f"{client_run.flow}/{client_run.number}"
    client.subscribe(topic)
    for name in client_run.generate_paced_names():
        client.publish(topic, name)
        client_run.log_event("confirmed", name)
        client.receive(client_run)


class StompClient:
    """A stomp.py connection that queues received frames for the calling thread."""

    def __init__(self, client_run: ClientRun) -> None:
        self.responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.deliveries: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.on_connected = self.on_receipt = self.responses.put
        self.on_message = self.deliveries.put
        self.connection = stomp.Connection12(
            [(HOST, client_run.ports["stomp"])],
            try_loopback_connect=False,
            vhost="/",
            auto_decode=False,
        )
        self.connection.set_listener("soak", self)
        self.connection.connect("guest", "guest")
        self.wait_for_response()

    def on_error(self, frame: Any) -> None:
        os.write(2, f"the broker sent ERROR {frame.headers} {frame.body}\n".encode())

    def on_disconnected(self) -> None:
        os._exit(1)

    def wait_for_response(self) -> None:
        self.responses.get(timeout=RESPONSE_TIMEOUT_SECONDS)

    def subscribe(self, destination: str, **headers: str) -> None:
        headers |= {"prefetch-count": str(PREFETCH), "receipt": "subscribed"}
        self.connection.subscribe(destination, "soak", "client-individual", headers)
        self.wait_for_response()

    def send(self, destination: str, name: str, **headers: str) -> None:
        self.connection.send(destination, generate_body(name), persistent="true", **headers)

    def receive(
        self, client_run: ClientRun, timeout_seconds: float | None = RESPONSE_TIMEOUT_SECONDS
    ) -> None:
        frame = self.deliveries.get(timeout=timeout_seconds)
        client_run.record_delivery(frame.body)
        self.connection.ack(frame.headers["ack"])


def run_stomp_publisher(client_run: ClientRun) -> None:
    client = StompClient(client_run)
    for name in client_run.generate_paced_names():
        client.send(f"/topic/{client_run.flow}.news", name, receipt=name)
        client.wait_for_response()
        client_run.log_event("confirmed", name)


def run_stomp_tx_publisher(client_run: ClientRun) -> None:
    client = StompClient(client_run)

    def run_transaction(names: list[str], should_commit: bool) -> None:
        transaction = client.connection.begin()
        for name in names:
            client.send(f"/queue/{client_run.flow}", name, transaction=transaction)
        client_run.simulate_work()
        end = client.connection.commit if should_commit else client.connection.abort
        end(transaction, receipt=transaction)
        client.wait_for_response()

    run_transactions(client_run, run_transaction)


def run_stomp_consumer(client_run: ClientRun, is_topic: bool = False) -> None:
    client = StompClient(client_run)
    if is_topic:
        client.subscribe(
            f"/topic/{client_run.flow}.*", **{"durable": "true", "auto-delete": "false"}
        )
    else:
        client.subscribe(f"/amq/queue/{client_run.flow}")
    client_run.log_event("ready", client_run.flow)
    while True:
        client.receive(client_run, timeout_seconds=None)


def run_stomp_echo(client_run: ClientRun) -> None:
    """Consumes its own messages through the auto-delete queue of a topic subscription."""
    client = StompClient(client_run)
    topic = f"/topic/{client_run.flow}.{client_run.number}"
    client.subscribe(topic)
    for name in client_run.generate_paced_names():
        client.send(topic, name, receipt=name)
        client.wait_for_response()
        client_run.log_event("confirmed", name)
        client.receive(client_run)
