#!/usr/bin/env python3
"""Measures three nodes of Trivium beside three of RabbitMQ with quorum queues, and prints a table.

All nodes and the load generator share this machine's cores and its disk. The clients connect to
the first node, regardless of which node leads their queues.
"""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import brokers
from brokers import RunningBroker
from compare import build_release, format_number, run_benchmark

NODE_COUNT = 3
SCENARIOS = ["amqp-durable", "amqp-durable --routes=100 --window=20", "amqp-durable-sync"]
# Long enough for leadership to be balanced and for a checkpoint to complete.
SETTLING_SECONDS = 10
# Includes the last checkpoint, which can be up to a minute late with many sessions.
IDLE_SECONDS = 80


@contextmanager
def run_trivium_cluster(binary: Path) -> Iterator[list[RunningBroker]]:
    with (
        tempfile.TemporaryDirectory() as data_dir,
        brokers.run_trivium_nodes(binary, Path(data_dir), NODE_COUNT) as nodes,
    ):
        yield nodes


@contextmanager
def run_rabbitmq_cluster() -> Iterator[list[RunningBroker]]:
    names = [f"node{number}@localhost" for number in range(NODE_COUNT)]
    config = "default_queue_type = quorum\n"
    with ExitStack() as stack:
        base_environment = stack.enter_context(brokers.run_epmd())
        nodes = [
            stack.enter_context(brokers.run_rabbitmq_node(base_environment, name, config, None))
            for name in names
        ]
        for name in names[1:]:
            join = ["rabbitmqctl", "--node", name, "join_cluster", names[0]]
            subprocess.run(join, env=base_environment, check=True, capture_output=True)
        yield nodes


def create_offline_session(node: RunningBroker, number: int) -> None:
    """Creates a persistent MQTT 3.1.1 session with one QoS 1 subscription, then disconnects."""
    name = b"\0\x08%08d" % number
    connect = b"\x10\x14\0\x04MQTT\x04\0\0\0" + name
    subscribe = b"\x82\x0d\0\x01" + name + b"\x01"
    host, port = node.addresses["mqtt"].split(":")
    with socket.create_connection((host, int(port))) as device:
        device.sendall(connect + subscribe)
        if device.recv(9, socket.MSG_WAITALL) != b"\x20\x02\0\0\x90\x03\0\x01\x01":
            raise SystemExit(f"unexpected CONNACK or SUBACK for session {number}")


def read_cpu_seconds(node: RunningBroker) -> float:
    fields = Path(f"/proc/{node.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def measure_idle_cpu(nodes: list[RunningBroker], sessions: int) -> None:
    started_at = time.monotonic()
    with ThreadPoolExecutor(200) as pool:
        list(
            pool.map(
                lambda number: create_offline_session(nodes[number % NODE_COUNT], number),
                range(sessions),
            )
        )
    print(f"{sessions} sessions were created in {time.monotonic() - started_at:.0f} s")
    before = [read_cpu_seconds(node) for node in nodes]
    time.sleep(IDLE_SECONDS)
    for node, seconds in zip(nodes, before, strict=True):
        print(
            f"an idle node uses {(read_cpu_seconds(node) - seconds) / IDLE_SECONDS:.1%} of a core"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS, help="as for compare.py")
    parser.add_argument("--runs", type=int, default=3, help="runs per result (median)")
    parser.add_argument("--binary", type=Path, help="a release build; built if omitted")
    parser.add_argument("--idle", type=int, metavar="SESSIONS", help="measure idle nodes instead")
    args = parser.parse_args()
    binary = args.binary or build_release()
    if args.idle:
        with run_trivium_cluster(binary) as nodes:
            measure_idle_cpu(nodes, args.idle)
        return
    print("| Scenario | Trivium | RabbitMQ | Lead |\n|---|--:|--:|--:|")
    with run_trivium_cluster(binary) as trivium_nodes, run_rabbitmq_cluster() as rabbitmq_nodes:
        time.sleep(SETTLING_SECONDS)
        for scenario in args.scenarios:
            rates: dict[str, list[float]] = {"Trivium": [], "RabbitMQ": []}
            for name, nodes in [
                ("Trivium", trivium_nodes),
                ("RabbitMQ", rabbitmq_nodes),
            ] * args.runs:
                row = run_benchmark(binary, name, nodes[0], scenario.split(), None)
                rates[name] += [row["per_second"]] if row else []
            trivium_rate, rabbitmq_rate = map(statistics.median, rates.values())
            cells = " | ".join(
                map(format_number, [trivium_rate, rabbitmq_rate, trivium_rate / rabbitmq_rate])
            )
            print(f"| `{scenario}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
