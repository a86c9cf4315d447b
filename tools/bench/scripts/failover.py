#!/usr/bin/env python3
"""Kills, pauses and partitions cluster nodes under load. Fails on message loss or a stall.

Each node has a network namespace of its own, with one interface for its peers and one for its
clients. Needs Linux with user namespaces, iproute2, and the packages of
tests/interop/requirements.txt. With --upgrade-to, each killed node restarts with that binary, so
the faults also hit a cluster of two builds.
"""

import argparse
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from brokers import ROOT
from failover_clients import PASSWORD, USER, DeliveryHistory, NodeObserver, start_clients

NODE_COUNT = 3
STALL_SECONDS_MAX = 3
# The range of fault durations. It spans the time after which a node is marked down.
FAULT_SECONDS = (3.5, 9)
# Clients may still receive confirms for messages committed just before a fault.
IN_FLIGHT_SECONDS = 0.5
TIMEOUT_SECONDS = 60
ISOLATED_VARIABLE = "FAILOVER_IS_ISOLATED"

# The binary that a node first starts with, and the one that it restarts with.
Binaries = tuple[Path, Path]


def run_ip(command: str, namespace_pid: int | None = None) -> None:
    nsenter = ["nsenter", f"--net=/proc/{namespace_pid}/ns/net"] if namespace_pid else []
    subprocess.run([*nsenter, "ip", *command.split()], check=True)


def wait_until(description: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(0.05)


class Node:
    def __init__(self, number: int, binaries: Binaries, data_dir: Path, stack: ExitStack) -> None:
        self.number = number
        self.observer = NodeObserver(f"10.0.2.{number}")
        netns_owner = stack.enter_context(
            subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        )
        stack.callback(netns_owner.kill)
        namespace, own_namespace = (
            Path(f"/proc/{netns_owner.pid}/ns/net"),
            Path("/proc/self/ns/net"),
        )
        wait_until("a namespace", lambda: namespace.readlink() != own_namespace.readlink())
        run_ip("link set lo up", netns_owner.pid)
        for network, bridge in enumerate(["peers", "clients"], 1):
            run_ip(
                f"link add {bridge}{number} type veth peer name {bridge} netns {netns_owner.pid}"
            )
            run_ip(f"link set {bridge}{number} master {bridge} up")
            run_ip(f"address add 10.0.{network}.{number}/24 dev {bridge}", netns_owner.pid)
            run_ip(f"link set {bridge} up", netns_owner.pid)
        self.log = data_dir / f"node{number}.log"
        self.nsenter = ["nsenter", f"--net={namespace}"]
        self.binary, self.next_binary = binaries
        self.arguments = [
            *["serve", f"--node-name=node{number}"],
            *[f"--cluster=10.0.1.{number}:25672", "--join=10.0.1.1:25672"],
            *[f"--data-dir={data_dir}/node{number}", f"--bind={self.observer.host}"],
            *[f"--admin-user={USER}", f"--admin-password={PASSWORD}"],
        ]
        self.start()
        stack.callback(self.kill)

    def start(self) -> None:
        with self.log.open("a") as log:
            command = [*self.nsenter, str(self.binary), *self.arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextmanager
    def inject_kill(self) -> Iterator[None]:
        self.kill()
        yield
        self.binary = self.next_binary
        self.start()

    @contextmanager
    def inject_pause(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def inject_partition(self) -> Iterator[None]:
        """Detaches the node from the peer bridge, so that its packets are silently dropped."""
        run_ip(f"link set peers{self.number} nomaster")
        yield
        run_ip(f"link set peers{self.number} master peers")


def inject_fault(
    nodes: list[Node], history: DeliveryHistory, fault: str, rng: random.Random
) -> float:
    """Injects `fault` into a random node. Returns the longest confirm wait on the other nodes."""
    target = rng.choice(nodes)
    others = [node.observer for node in nodes if node is not target]
    started_at = time.monotonic()
    with getattr(target, f"inject_{fault}")():
        time.sleep(rng.uniform(*FAULT_SECONDS))
        if target.observer.has_confirm_after(started_at + IN_FLIGHT_SECONDS):
            raise SystemExit(f"node{target.number} confirmed a message during a {fault}")
    wait_for_recovery(nodes, history)
    if disconnects := [
        description
        for observer in others
        for timestamp, description in observer.disconnects
        if timestamp > started_at
    ]:
        raise SystemExit(f"{fault} of node{target.number} closed other clients: {disconnects}")
    return max(observer.get_longest_wait_since(started_at) for observer in others)


def wait_for_recovery(nodes: list[Node], history: DeliveryHistory) -> None:
    wait_until(
        "leadership to converge", lambda: all(node.observer.is_converged() for node in nodes)
    )
    now = time.monotonic()
    wait_until(
        "all publishers", lambda: all(node.observer.have_all_confirmed_after(now) for node in nodes)
    )
    # Wait for subscribers to catch up, or an earlier disconnect is attributed to the next fault.
    previously_confirmed, sessions = (
        history.confirmed.copy(),
        [history.received[node.observer.host] for node in nodes],
    )
    wait_until(
        "all subscribers",
        lambda: all(bodies[-1] in history.confirmed - previously_confirmed for bodies in sessions),
    )


def run_rounds(
    binaries: Binaries, rounds: int, seed: int, data_dir: Path, stack: ExitStack
) -> bool:
    run_ip("link set lo up")
    for bridge in ["peers", "clients"]:
        run_ip(f"link add {bridge} up type bridge")
    run_ip("address add 10.0.2.100/24 dev clients")
    os.environ["TRIVIUM_CLUSTER_SECRET"] = secrets.token_urlsafe()
    nodes = [Node(number, binaries, data_dir, stack) for number in range(1, NODE_COUNT + 1)]
    wait_until("the cluster", lambda: all(node.observer.is_converged(NODE_COUNT) for node in nodes))
    history, rng = DeliveryHistory(), random.Random(seed)
    start_clients([node.observer for node in nodes], history)
    wait_for_recovery(nodes, history)
    stalls: dict[str, list[float]] = {"kill": [], "pause": [], "partition": []}
    for fault in [*stalls] * rounds:
        stalls[fault].append(inject_fault(nodes, history, fault, rng))
        print(f"{fault}: confirms waited {stalls[fault][-1]:.2f} s", file=sys.stderr)
    history.is_draining = True
    wait_until("every confirmed message", lambda: history.count_missing() == 0)
    print(f"{len(history.confirmed)} messages confirmed, none lost")
    for fault, seconds in stalls.items():
        print(f"{fault}: median {sorted(seconds)[rounds // 2]:.2f} s, worst {max(seconds):.2f} s")
    violations = history.find_violations()
    print(*violations, sep="\n")
    return not violations and max(map(max, stalls.values())) <= STALL_SECONDS_MAX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/trivium")
    parser.add_argument("--upgrade-to", type=Path, help="the binary that killed nodes restart with")
    parser.add_argument("--rounds", type=int, default=10, help="rounds of each fault type")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if ISOLATED_VARIABLE not in os.environ:
        isolated = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(isolated[0], isolated, {**os.environ, ISOLATED_VARIABLE: "1"})
    with ExitStack() as stack:
        data_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            binaries = (args.binary.resolve(), (args.upgrade_to or args.binary).resolve())
            has_passed = run_rounds(binaries, args.rounds, args.seed, data_dir, stack)
        except SystemExit:
            print(*(log.read_text() for log in sorted(data_dir.glob("*.log"))), file=sys.stderr)
            raise
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
