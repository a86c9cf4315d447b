"""The clients of failover.py: on each node, a publisher and a consumer of each protocol."""

import base64
import itertools
import json
import logging
import queue
import secrets
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import amqp  # type: ignore[import-untyped]
import stomp  # type: ignore[import-untyped]
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion

USER = "failover"
PASSWORD = secrets.token_hex()
PAUSE_SECONDS = 0.05
# Longer than any fault, so that only a lost connection ends a wait.
RESPONSE_TIMEOUT_SECONDS = 20
# Every queue receives every message, and there are enough for each node to lead some. "audit" is
# consumed only at the end, to check for reordering and duplicates.
QUEUES = ["amqp", "stomp", *(f"more{number}" for number in range(6)), "audit"]


@dataclass
class DeliveryHistory:
    confirmed: set[str] = field(default_factory=set)
    received: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    is_draining: bool = False

    def count_missing(self) -> int:
        confirmed = self.confirmed.copy()
        return sum(len(confirmed - set(bodies)) for bodies in list(self.received.values()))

    def find_violations(self) -> list[str]:
        counts = defaultdict(list)
        for publisher, count in (body.split() for body in self.received["audit"]):
            counts[publisher].append(int(count))
        unsorted = [name for name, sequence in counts.items() if sequence != sorted(set(sequence))]
        return [f"the messages of {name} are repeated or out of order" for name in unsorted]


@dataclass
class NodeObserver:
    """Connection address of one node, and the events that its clients have observed."""

    host: str
    # The times of the confirms received, keyed by the publisher's protocol.
    confirms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The time and description of each lost connection.
    disconnects: list[tuple[float, str]] = field(default_factory=list)

    def has_confirm_after(self, timestamp: float) -> bool:
        return any(times[-1] > timestamp for times in self.confirms.values())

    def have_all_confirmed_after(self, timestamp: float) -> bool:
        return sum(times[-1] > timestamp for times in list(self.confirms.values())) == len(
            PUBLISHERS
        )

    def get_longest_wait_since(self, timestamp: float) -> float:
        waits = (pair for times in self.confirms.values() for pair in itertools.pairwise(times))
        return max(end - start for start, end in waits if end > timestamp)

    def is_converged(self, node_count: int = 1) -> bool:
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        url, headers = f"http://{self.host}:15672/api/cluster", {"authorization": f"Basic {login}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(url, headers=headers), timeout=5) as response:
                status = json.load(response)
        except OSError:
            return False
        running = [node["running"] for node in status["nodes"]]
        have_leaders = all(group["leader"] and not group["moving"] for group in status["groups"])
        return (
            bool(status["has_majority"])
            and len(running) >= node_count
            and all(running)
            and have_leaders
        )


Publish = Callable[[str], None]


@contextmanager
def open_amqp_channel(host: str) -> Iterator[Any]:
    connection = amqp.Connection(host, USER, PASSWORD, confirm_publish=True)
    try:
        connection.connect()
        yield connection.channel()
    finally:
        connection.collect()


@contextmanager
def open_amqp_publisher(host: str) -> Iterator[Publish]:
    with open_amqp_channel(host) as channel:
        yield lambda body: channel.basic_publish(
            amqp.Message(body, delivery_mode=2),
            "amq.topic",
            "load",
            confirm_timeout=RESPONSE_TIMEOUT_SECONDS,
        )


@contextmanager
def open_mqtt_client(host: str, client_id: str, events: queue.Queue[Any]) -> Iterator[paho.Client]:
    """Puts PUBACK reason codes and messages in `events`, and None on disconnect."""
    client = paho.Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        protocol=paho.MQTTv5,
        manual_ack=True,
        reconnect_on_failure=False,
    )
    client.username_pw_set(USER, PASSWORD)
    client.on_publish = lambda _, __, ___, reason, ____: events.put(reason)
    client.on_message = lambda _, __, message: events.put(message)
    client.on_disconnect = lambda *_: events.put(None)
    properties = paho.Properties(paho.PacketTypes.CONNECT)  # type: ignore[attr-defined,no-untyped-call]
    properties.SessionExpiryInterval = 3600 if client_id else 0
    client.connect(host, clean_start=not client_id, properties=properties)
    client.loop_start()
    try:
        yield client
    finally:
        client.disconnect()
        client.loop_stop()


@contextmanager
def open_mqtt_publisher(host: str) -> Iterator[Publish]:
    events: queue.Queue[Any] = queue.Queue()
    with open_mqtt_client(host, "", events) as client:

        def publish(body: str) -> None:
            client.publish("load", body, qos=1)
            reason = events.get(timeout=RESPONSE_TIMEOUT_SECONDS)
            if reason is None or reason.is_failure:
                raise ConnectionError(f"publish of {body!r} was not confirmed")

        yield publish


@contextmanager
def open_stomp_connection(host: str, events: queue.Queue[Any]) -> Iterator[Any]:
    """Puts receipts and messages in `events`, and None when its connection ends."""
    listener = stomp.ConnectionListener()
    listener.on_receipt = listener.on_message = events.put
    listener.on_disconnected = lambda: events.put(None)
    connection = stomp.Connection12([(host, 61613)], vhost="/", reconnect_attempts_max=1)
    connection.set_listener("", listener)
    try:
        connection.connect(USER, PASSWORD, wait=True)
        yield connection
    finally:
        connection.transport.disconnect_socket()


@contextmanager
def open_stomp_publisher(host: str) -> Iterator[Publish]:
    events: queue.Queue[Any] = queue.Queue()
    with open_stomp_connection(host, events) as connection:

        def publish(body: str) -> None:
            connection.send("/topic/load", body, persistent="true", receipt=body)
            if events.get(timeout=RESPONSE_TIMEOUT_SECONDS) is None:
                raise ConnectionError(f"publish of {body!r} was not confirmed")

        yield publish


PUBLISHERS = {
    "amqp": open_amqp_publisher,
    "mqtt": open_mqtt_publisher,
    "stomp": open_stomp_publisher,
}


def run_publisher(observer: NodeObserver, history: DeliveryHistory, protocol: str) -> None:
    name = f"{protocol}-{secrets.token_hex(4)}"
    with PUBLISHERS[protocol](observer.host) as send:
        for count in itertools.count():
            time.sleep(PAUSE_SECONDS)
            if not history.is_draining:
                send(f"{name} {count}")
                history.confirmed.add(f"{name} {count}")
                observer.confirms[protocol].append(time.monotonic())


def consume_amqp(observer: NodeObserver, history: DeliveryHistory, *names: str) -> None:
    with open_amqp_channel(observer.host) as channel:

        def handle_message(message: Any) -> None:
            body = message.body if isinstance(message.body, str) else message.body.decode()
            history.received[message.delivery_info["consumer_tag"]].append(body)
            channel.basic_ack(message.delivery_tag)

        channel.basic_qos(0, 100, False)
        for name in names:
            channel.basic_consume(name, consumer_tag=name, callback=handle_message)
        while True:
            channel.connection.drain_events()


def consume_mqtt(observer: NodeObserver, history: DeliveryHistory) -> None:
    events: queue.Queue[Any] = queue.Queue()
    with open_mqtt_client(observer.host, observer.host, events) as client:
        client.subscribe("load", qos=1)
        for message in iter(events.get, None):
            history.received[observer.host].append(message.payload.decode())
            client.ack(message.mid, message.qos)


def consume_stomp(observer: NodeObserver, history: DeliveryHistory) -> None:
    events: queue.Queue[Any] = queue.Queue()
    with open_stomp_connection(observer.host, events) as connection:
        connection.subscribe("/amq/queue/stomp", "1", ack="client-individual")
        for frame in iter(events.get, None):
            history.received["stomp"].append(frame.body)
            connection.ack(frame.headers["ack"])


def consume_audit_queue(observer: NodeObserver, history: DeliveryHistory) -> None:
    while not history.is_draining:
        time.sleep(PAUSE_SECONDS)
    consume_amqp(observer, history, "audit")


def start_with_retry(
    client: Callable[..., None], observer: NodeObserver, *arguments: object
) -> None:
    def retry_forever() -> None:
        while True:
            reason = "connection closed"
            try:
                client(observer, *arguments)
            # Each client library raises its own exception types for a closed connection.
            except Exception as error:  # noqa: BLE001
                reason = repr(error)
            observer.disconnects.append(
                (time.monotonic(), f"{client.__name__} on {observer.host}: {reason}")
            )
            time.sleep(PAUSE_SECONDS)

    threading.Thread(target=retry_forever, daemon=True).start()


def start_clients(observers: list[NodeObserver], history: DeliveryHistory) -> None:
    logging.getLogger("stomp.py").disabled = True
    sessions = [observer.host for observer in observers]
    history.received.update({name: [] for name in QUEUES + sessions})
    for observer in observers:
        start_with_retry(consume_mqtt, observer, history)
    with open_amqp_channel(observers[0].host) as channel:
        for name in QUEUES:
            channel.queue_declare(name, durable=True, auto_delete=False)
            channel.queue_bind(name, "amq.topic", "load")
        while not all(history.received[session] for session in sessions):
            channel.basic_publish(amqp.Message("probe 0"), "amq.topic", "load")
            time.sleep(PAUSE_SECONDS)
        channel.queue_purge("audit")
    start_with_retry(consume_audit_queue, observers[0], history)
    for observer in observers:
        start_with_retry(consume_amqp, observer, history, *(set(QUEUES) - {"stomp", "audit"}))
        start_with_retry(consume_stomp, observer, history)
        for protocol in PUBLISHERS:
            start_with_retry(run_publisher, observer, history, protocol)
