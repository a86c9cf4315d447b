#!/usr/bin/env python3
"""Runs mixed traffic through a broker while clients crash. Fails on a leak or message loss.

Needs Linux, and the packages of tests/interop/requirements.txt.
"""

import argparse
import base64
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import soak_clients as clients
from brokers import ROOT, RunningBroker, run_trivium_nodes
from soak_clients import ClientRun

ClientMain = Callable[[ClientRun], None]

SAMPLE_SECONDS = 5
# Long enough for the keep-alive timeout to disconnect a paused MQTT client.
FREEZE_SECONDS = 2 * clients.KEEP_ALIVE_SECONDS
DOWN_SECONDS_MAX = 3
DRAIN_TIMEOUT_SECONDS = 60
# Enough to span a change of leader, during which no node counts a shard's messages.
EMPTY_SAMPLES = 15
# How much a peak in the last quarter may exceed the peak in the first half. The limits allow for
# random variation: a paused consumer's backlog, the number of running clients, one log segment.
GROWTH_MAX = {"memory_kb": 4_000, "descriptors": 4, "queues": 2, "disk_kb": 34_000}


@dataclass(frozen=True)
class Flow:
    """A publisher and its consumers. With none, the publisher consumes from a temporary queue."""

    publisher: ClientMain
    consumers: list[ClientMain] = field(default_factory=list)


FLOWS = {
    "durable": Flow(
        clients.run_amqp_publisher, [clients.run_amqp_consumer, clients.run_stomp_consumer]
    ),
    "transient": Flow(partial(clients.run_amqp_publisher, mode=1), [clients.run_amqp_consumer]),
    "delayed": Flow(
        partial(clients.run_amqp_publisher, exchange="later", delay_ms_max=5000),
        [clients.run_stomp_consumer],
    ),
    "dead-letters": Flow(
        clients.run_amqp_publisher,
        [
            partial(clients.run_amqp_consumer, rejects=True),
            partial(clients.run_amqp_consumer, source="dead"),
        ],
    ),
    "amqp-tx": Flow(clients.run_amqp_tx_publisher, [clients.run_amqp_consumer]),
    "stomp-tx": Flow(clients.run_stomp_tx_publisher, [clients.run_stomp_consumer]),
    "stomp-to-mqtt": Flow(
        clients.run_stomp_publisher, [partial(clients.run_mqtt_subscriber, version=3)]
    ),
    "qos2-to-stomp": Flow(
        partial(clients.run_mqtt_publisher, qos=2),
        [partial(clients.run_stomp_consumer, is_topic=True)],
    ),
    "shared": Flow(
        clients.run_mqtt_publisher,
        [partial(clients.run_mqtt_subscriber, member=member) for member in "ab"],
    ),
    "retained": Flow(
        partial(clients.run_mqtt_publisher, retain=True), [clients.run_mqtt_subscriber]
    ),
    "mqtt-delayed": Flow(
        partial(clients.run_mqtt_publisher, prefix="$delayed/2/"), [clients.run_mqtt_subscriber]
    ),
    "exclusive": Flow(clients.run_amqp_echo),
    "clean-session": Flow(clients.run_mqtt_echo),
    "stomp-topic": Flow(clients.run_stomp_echo),
}


def declare_topology(port: int) -> None:
    channel = clients.open_amqp_channel(port)
    declare_queue = partial(channel.queue_declare, durable=True, auto_delete=False)
    for name in ["durable", "delayed", "dead", "amqp-tx", "stomp-tx"]:
        declare_queue(name)
    declare_queue("transient", durable=False)
    # Its messages are rejected, or expire while the consumer is down.
    expiry_arguments = {"x-message-ttl": 500, "x-dead-letter-exchange": ""}
    declare_queue(
        "dead-letters", arguments=expiry_arguments | {"x-dead-letter-routing-key": "dead"}
    )
    delay_arguments = {"x-delayed-type": "direct"}
    channel.exchange_declare(
        "later", "x-delayed-message", durable=True, auto_delete=False, arguments=delay_arguments
    )
    channel.queue_bind("delayed", "later", "delayed")
    channel.connection.close()


@dataclass
class Client:
    flow: str
    entry_point: ClientMain
    process: BaseProcess | None = None
    # When the client is next started or, if it is paused, killed.
    due: float | None = 0


@dataclass
class ClientSupervisor:
    """Starts clients, crashes them, and starts them again on any node."""

    nodes: list[RunningBroker]
    pause_seconds: float
    event_log_fd: int
    run_count: int = 0
    crash_count: int = 0
    failures: list[str] = field(default_factory=list)

    def supervise(self, group: list[Client]) -> None:
        for client in group:
            is_due = client.due is not None and client.due <= time.monotonic()
            if client.process and (is_due or not client.process.is_alive()):
                self.kill(client)
            elif is_due:
                self.run_count += 1
                ports = random.choice(self.nodes).ports
                client_run = ClientRun(
                    client.flow, self.run_count, ports, self.pause_seconds, self.event_log_fd
                )
                fork = multiprocessing.get_context("fork")
                client.process = fork.Process(
                    target=client.entry_point, args=[client_run], daemon=True
                )
                client.process.start()
                client.due = None

    def crash(self, client: Client) -> None:
        """Kills `client`, or with 5% probability pauses it first, leaving its socket open."""
        if client.due is not None or not client.process or not client.process.pid:
            return
        self.crash_count += 1
        if random.random() < 0.05:
            os.kill(client.process.pid, signal.SIGSTOP)
            client.due = time.monotonic() + FREEZE_SECONDS
        else:
            self.kill(client)

    def kill(self, *group: Client) -> None:
        for client in group:
            if client.process:
                client.process.kill()
                client.process.join()
                if client.process.exitcode != -signal.SIGKILL:
                    self.failures.append(
                        f"a client of {client.flow} exited with status {client.process.exitcode}"
                    )
                client.process = None
                client.due = time.monotonic() + random.uniform(0, DOWN_SECONDS_MAX)


@dataclass(frozen=True)
class Sample:
    memory_kb: int
    descriptors: int
    queues: int
    disk_kb: int
    connections: int
    messages: int


@dataclass(frozen=True)
class Probe:
    """Samples the broker's resource usage. For a cluster, it reports the mean per node."""

    nodes: list[RunningBroker]
    data_dir: Path

    def get_json(self, path: str) -> Any:
        login = {"Authorization": f"Basic {base64.b64encode(b'guest:guest').decode()}"}
        url = f"http://{self.nodes[0].addresses['http']}/api/{path}"
        request = urllib.request.Request(url, headers=login)
        with urllib.request.urlopen(request, timeout=clients.RESPONSE_TIMEOUT_SECONDS) as response:
            return json.load(response)

    def take_sample(self) -> Sample:
        memory_kb = descriptors = disk_bytes = 0
        for process in (Path(f"/proc/{node.pid}") for node in self.nodes):
            memory_kb += int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
            descriptors += len(list((process / "fd").iterdir()))
        for file in self.data_dir.glob("*/*"):
            with suppress(FileNotFoundError):
                disk_bytes += file.stat().st_size
        # Count held messages first, or one released between the two requests is missed.
        held = sum(exchange.get("messages_held", 0) for exchange in self.get_json("exchanges"))
        overview = self.get_json("overview")
        totals = overview["object_totals"]
        return Sample(
            memory_kb // len(self.nodes),
            descriptors // len(self.nodes),
            totals["queues"],
            disk_bytes // 1000 // len(self.nodes),
            totals["connections"],
            overview["queue_totals"]["messages"] + held,
        )

    def take_idle_sample(self) -> Sample:
        wait_until("all connections to close", lambda: self.take_sample().connections == 0)
        return self.take_sample()


def wait_until(description: str, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            raise SystemExit(f"timed out after {DRAIN_TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(0.2)


def read_event_log(path: Path) -> dict[str, list[list[str]]]:
    events = defaultdict(list)
    for event, *names in map(str.split, path.read_text().splitlines()):
        events[event].append(names)
    return events


def parse_message_name(name: str) -> tuple[str, int, int]:
    """Returns a message's flow, its publisher's run number, and its index in that run."""
    flow, run_number, count, *_ = name.split(":")
    return flow, int(run_number), int(count)


def check_deliveries(events: dict[str, list[list[str]]], retained: list[Any]) -> list[str]:
    """Prints delivery counts per flow, and returns the violated delivery guarantees."""
    confirmed = [name for names in events["confirmed"] for name in names]
    received = Counter(name for (name,) in events["received"])
    last_of_each_run = {parse_message_name(name)[1]: name for name in confirmed}.values()
    orphans = {
        name for name in last_of_each_run if not FLOWS[parse_message_name(name)[0]].consumers
    }
    orphans -= received.keys()
    lost = set(confirmed) - received.keys() - orphans

    print("\n| Flow | Confirmed | Duplicates | Deleted with its temporary queue | Lost |")
    print("|---|--:|--:|--:|--:|")
    duplicates = (received - Counter(received.keys())).elements()
    columns = [
        Counter(parse_message_name(name)[0] for name in names)
        for names in (confirmed, duplicates, orphans, lost)
    ]
    for flow in FLOWS:
        print(f"| {flow} | {' | '.join(str(column[flow]) for column in columns)} |")
    print(f"| all | {' | '.join(str(column.total()) for column in columns)} |")

    newest = {
        f"retained/{count % clients.RETAINED_TOPICS}": (flow, run_number, count)
        for flow, run_number, count in map(parse_message_name, confirmed)
        if flow == "retained"
    }
    retained_by_topic = {
        message["topic"]: parse_message_name(get_message_name(message)) for message in retained
    }
    violations: dict[str, list[str]] = {
        "had no traffic": [flow for flow in FLOWS if not columns[0][flow]],
        "lost": sorted(lost),
        "corrupted": [name for (name,) in events["corrupted"]],
        "delivered after a rollback": [
            name for names in events["rollback"] for name in names if name in received
        ],
        "committed in part": [
            names[0] for names in events["commit"] if len({name in received for name in names}) > 1
        ],
        "not retained": [
            topic
            for topic, last in newest.items()
            if topic not in retained_by_topic or retained_by_topic[topic] < last
        ],
    }
    return [
        f"{len(names)} {description}, such as {names[0]}"
        for description, names in violations.items()
        if names
    ]


def get_message_name(message: Any) -> str:
    payload = message["payload"].encode()
    body = base64.b64decode(payload) if message["payload_encoding"] == "base64" else payload
    return str(body.partition(b" ")[0].decode())


def check_growth(before: Sample, samples: list[Sample], after: Sample) -> list[str]:
    """Prints the peak usage in each quarter of the run, and returns the leaks found."""
    size = len(samples) / 4
    quarters = [samples[round(index * size) : round((index + 1) * size)] for index in range(4)]
    print("\n| | Before | Peak of quarter 1 | 2 | 3 | 4 | After |\n|---|" + "--:|" * 6)
    failures = []
    for name, allowed in GROWTH_MAX.items():
        peaks = [max(getattr(sample, name) for sample in quarter) for quarter in quarters]
        row = [getattr(before, name), *peaks, getattr(after, name)]
        print(f"| {name} | {' | '.join(map(str, row))} |")
        if peaks[3] > max(peaks[:2]) + allowed:
            failures.append(f"{name} grew from {max(peaks[:2])} to {peaks[3]}, over {allowed}")
    if after.messages:
        failures.append(f"{after.messages} messages were still queued, and may be listed as lost")
    if after.queues != before.queues:
        failures.append(f"queue count changed from {before.queues} to {after.queues}")
    if after.descriptors > before.descriptors + GROWTH_MAX["descriptors"]:
        failures.append(f"descriptors grew from {before.descriptors} to {after.descriptors}")
    return failures


def run_crash_loop(
    supervisor: ClientSupervisor, group: list[Client], probe: Probe, options: Any
) -> list[Sample]:
    print("seconds", *(sample_field.name for sample_field in fields(Sample)), file=sys.stderr)
    samples: list[Sample] = []
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < options.minutes * 60:
        supervisor.supervise(group)
        time.sleep(random.expovariate(options.crashes))
        supervisor.crash(random.choice(group))
        if elapsed >= len(samples) * SAMPLE_SECONDS:
            samples.append(probe.take_sample())
            print(round(elapsed), *astuple(samples[-1]), file=sys.stderr)
    return samples


def run_soak(
    supervisor: ClientSupervisor, probe: Probe, event_log: Path, options: Any
) -> list[str]:
    publishers = [Client(name, flow.publisher) for name, flow in FLOWS.items()]
    consumers = [
        Client(name, entry_point) for name, flow in FLOWS.items() for entry_point in flow.consumers
    ]

    counts: list[int] = []

    def is_drained() -> bool:
        supervisor.supervise(consumers)
        counts.append(probe.take_sample().messages)
        return counts[-EMPTY_SAMPLES:] == [0] * EMPTY_SAMPLES

    try:
        # Sessions and subscriptions must exist before anything is published to them.
        declare_topology(supervisor.nodes[0].ports["amqp"])
        supervisor.supervise(consumers)
        wait_until(
            "the consumers", lambda: len(read_event_log(event_log)["ready"]) == len(consumers)
        )
        supervisor.kill(*consumers)
        before = probe.take_idle_sample()
        samples = run_crash_loop(supervisor, publishers + consumers, probe, options)
        supervisor.kill(*publishers)
        wait_until("the queues to drain", is_drained)
    finally:
        supervisor.kill(*publishers, *consumers)
    print(f"{supervisor.crash_count} crashes in {options.minutes:g} minutes")
    retained = probe.get_json("mqtt/retained/%2F")["items"]
    growth_failures = check_growth(before, samples, probe.take_idle_sample())
    return (
        supervisor.failures
        + growth_failures
        + check_deliveries(read_event_log(event_log), retained)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trivium", type=Path, default=ROOT / "target/release/trivium")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--rate", type=float, default=100, help="publishes per second, in total")
    parser.add_argument("--crashes", type=float, default=2, help="crashes per second, in total")
    parser.add_argument("--nodes", type=int, default=1, help="node count; 2 or more form a cluster")
    options = parser.parse_args()
    if options.minutes < 1 or options.rate <= 0 or options.crashes < 1:
        parser.error(
            "expected --minutes >= 1, --crashes >= 1 and --rate > 0; "
            f"got {options.minutes:g}, {options.crashes:g} and {options.rate:g}"
        )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))

    with tempfile.TemporaryDirectory() as work_dir:
        data_dir, event_log = Path(work_dir, "data"), Path(work_dir, "ledger")
        with (
            run_trivium_nodes(options.trivium.absolute(), data_dir, options.nodes) as nodes,
            event_log.open("ab") as log_file,
        ):
            supervisor = ClientSupervisor(nodes, len(FLOWS) / options.rate, log_file.fileno())
            failures = run_soak(supervisor, Probe(nodes, data_dir), event_log, options)
    if failures:
        sys.exit("\n".join(["", *failures]))


if __name__ == "__main__":
    main()
