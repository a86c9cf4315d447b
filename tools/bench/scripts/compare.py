#!/usr/bin/env python3
"""Measures Trivium beside RabbitMQ, Mosquitto and any other broker, and prints a table.

Each broker runs on core 0 and the load generator on core 1. Runs are interleaved, so that drift in
machine speed affects all brokers equally. RabbitMQ and Mosquitto are installed from conda-forge.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import brokers
import chart

GENERATOR_CORE = "1"
RATE_SCENARIOS = [
    *["amqp-16B", "amqp-1KB", "amqp-acked", "amqp-durable", "amqp-durable-50q"],
    *["amqp-durable-sync", "amqp-fanout-100", "amqp-topic-10k", "amqp-unbatched", "amqp-pairs-200"],
    *["mqtt-qos0", "mqtt-1KB", "mqtt-qos1", "mqtt-fanout-100", "mqtt-unbatched", "mqtt-pairs-1000"],
    *["stomp", "mqtt-to-amqp", "amqp-to-stomp"],
]
COST_SCENARIOS = [
    *["amqp-ping", "mqtt-ping", "stomp-ping", "mqtt-fanin-1000", "mqtt-idle-10k"],
    *["amqp-unbatched --rate=40000", "mqtt-unbatched --rate=40000"],
]

Row = dict[str, Any]


def main() -> None:
    args = parse_arguments()
    binary = args.binary or build_release()
    factories = {
        "trivium": lambda: brokers.define_trivium(binary),
        "rabbitmq": brokers.define_rabbitmq,
        "mosquitto": brokers.define_mosquitto,
    }
    selected_brokers = [
        factories[name]() for name in factories if name not in args.without
    ] + args.peer
    names = [broker.name for broker in selected_brokers]
    print(f"| Scenario | {' | '.join(names)} | Lead over the best other |")
    print("|---|" + "--:|" * (len(names) + 1))
    rates = {}
    with ExitStack() as stack:
        long_running = {
            broker.name: stack.enter_context(broker.start())
            for broker in selected_brokers
            if not broker.is_fresh_each_run
        }
        for scenario in args.scenarios or RATE_SCENARIOS + COST_SCENARIOS:
            runs: dict[str, list[float]] = {}
            # A second run would reuse the memory that the first has freed.
            count = 1 if "idle" in scenario else args.runs
            for broker in [
                broker for broker in selected_brokers if supports_scenario(broker, scenario)
            ] * count:
                start = (
                    broker.start()
                    if broker.is_fresh_each_run
                    else nullcontext(long_running[broker.name])
                )
                with start as running:
                    row = run_benchmark(
                        binary,
                        broker.name,
                        running,
                        [*scenario.split(), f"--duration={args.duration}"],
                    )
                if row and (value := extract_metric(scenario, row)):
                    runs.setdefault(broker.name, []).append(value)
            medians = {name: statistics.median(values) for name, values in runs.items()}
            print(format_row(scenario, names, medians), flush=True)
            if medians and not get_cost_unit(scenario):
                rates[scenario] = medians
    if args.chart:
        args.chart.write_text(chart.render_chart(names, rates))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", help="trivium bench scenarios, with flags: 'amqp-16B --batch=1'")
    peer = "NAME,LISTENER=HOST:PORT,...[,pid=N]"
    add(
        "--peer",
        action="append",
        default=[],
        type=brokers.parse_peer,
        metavar=peer,
        help="a running broker",
    )
    add("--without", action="append", default=[], choices=["rabbitmq", "mosquitto"])
    add("--runs", type=int, default=3, help="runs per result (median)")
    add("--duration", default="4s", help="duration of each run, after 1 s of warm-up")
    add("--binary", type=Path, help="a release build of trivium; built if omitted")
    add("--chart", type=Path, help="output path for an SVG chart of the rates")
    return parser.parse_args()


def build_release() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=brokers.ROOT, check=True)
    return brokers.ROOT / "target/release/trivium"


def supports_scenario(broker: brokers.Broker, scenario: str) -> bool:
    name = scenario.split()[0]
    needed = [listener for listener in brokers.LISTENERS if listener in name]
    return all(listener in broker.listeners for listener in needed)


def run_benchmark(
    binary: Path,
    name: str,
    running: brokers.RunningBroker,
    arguments: list[str],
    core: str | None = GENERATOR_CORE,
) -> Row | None:
    """Runs `trivium bench`. Returns the first result row, or None if the run fails."""
    # Set every listener flag: an omitted one defaults to a port that another broker may own.
    fallback_address = next(iter(running.addresses.values()))
    flags = [
        f"--{listener}={running.addresses.get(listener, fallback_address)}"
        for listener in brokers.LISTENERS
    ]
    flags += [f"--pid={running.pid}"] if running.pid else []
    command = brokers.pin_to_core(core, [str(binary), "bench", "--json", "--timeout=30s"])
    result = subprocess.run(
        command + flags + arguments, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(f"{name}: {result.stderr.strip()}", file=sys.stderr)
        return None
    rows: list[Row] = json.loads(result.stdout)
    return rows[0]


def get_cost_unit(scenario: str) -> str:
    """Returns the unit of a scenario that measures a cost, or "" if it measures a rate."""
    units = {"ping": " µs", "fanin": " µs CPU", "--rate": " µs CPU", "idle": " B"}
    return next((unit for word, unit in units.items() if word in scenario), "")


def extract_metric(scenario: str, row: Row) -> float | None:
    match get_cost_unit(scenario):
        case " µs":
            return float(row["latency_us"]["p50"])
        case " µs CPU":
            return float(row["broker_cpu_ns_each"] or 0) / 1000 or None
        case " B":
            return float(row["broker_memory_bytes_each"])
    return float(row["per_second"])


def format_row(scenario: str, names: list[str], medians: dict[str, float]) -> str:
    cells = [
        format_number(medians[name]) + get_cost_unit(scenario) if name in medians else ""
        for name in names
    ]
    trivium_median, other_medians = (
        medians.get(names[0]),
        [medians[name] for name in names[1:] if name in medians],
    )
    lead = ""
    if trivium_median and other_medians:
        lead = format_number(
            min(other_medians) / trivium_median
            if get_cost_unit(scenario)
            else trivium_median / max(other_medians)
        )
    return f"| `{scenario}` | {' | '.join(cells)} | {lead} |"


def format_number(value: float) -> str:
    """Rounds to three significant digits, which is finer than the variation between runs."""
    return f"{float(f'{value:.3g}'):,.10g}"


if __name__ == "__main__":
    main()
