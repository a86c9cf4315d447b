"""The brokers to compare: how each is started on one core, and its listener addresses."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
LISTENERS = ["amqp", "mqtt", "stomp", "web-stomp", "web-mqtt"]
BROKER_CORE = "0"
START_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class RunningBroker:
    """The address of each listener, and the process id if the broker is on this machine."""

    addresses: dict[str, str]
    pid: int | None

    @property
    def ports(self) -> dict[str, int]:
        return {name: int(address.rpartition(":")[2]) for name, address in self.addresses.items()}


@dataclass(frozen=True)
class Broker:
    name: str
    listeners: list[str]
    start: Callable[[], AbstractContextManager[RunningBroker]]
    # False for a broker that starts slowly and needs warm-up: it runs once for all scenarios.
    is_fresh_each_run: bool


def define_trivium(binary: Path) -> Broker:
    @contextmanager
    def start() -> Iterator[RunningBroker]:
        ports = find_free_ports(LISTENERS)
        with tempfile.TemporaryDirectory() as data_dir:
            flags = [f"--{name}={port}" for name, port in ports.items()]
            with run_server(
                [str(binary), "serve", "--data-dir", data_dir, "--http=0", *flags], ports
            ) as running:
                yield running

    return Broker("Trivium", LISTENERS, start, is_fresh_each_run=True)


@contextmanager
def run_trivium_nodes(binary: Path, data_dir: Path, count: int) -> Iterator[list[RunningBroker]]:
    """Runs `count` unpinned nodes, clustered if `count` > 1, with their data in `data_dir`."""
    environment = {**os.environ, "TRIVIUM_CLUSTER_SECRET": os.urandom(16).hex()}
    names, listeners = [f"node{number}" for number in range(count)], [*LISTENERS, "http"]
    # Allocate all ports in one call, or a port that is not yet bound could be returned twice.
    allocated_ports = find_free_ports(
        [*names, *(f"{name} {listener}" for name in names for listener in listeners)]
    )
    with ExitStack() as stack:
        nodes: list[RunningBroker] = []
        for name in names:
            ports = {listener: allocated_ports[f"{name} {listener}"] for listener in listeners}
            command = [str(binary), "serve", f"--data-dir={data_dir / name}", f"--node-name={name}"]
            command += [f"--{listener}={port}" for listener, port in ports.items()]
            if count > 1:
                command += [
                    f"--cluster=127.0.0.1:{allocated_ports[name]}",
                    f"--join=127.0.0.1:{allocated_ports['node0']}" if nodes else "--bootstrap",
                ]
            nodes.append(stack.enter_context(run_server(command, ports, environment, None)))
        yield nodes


def define_mosquitto() -> Broker:
    program = ensure_installed("mosquitto", "mosquitto") / "sbin/mosquitto"

    @contextmanager
    def start() -> Iterator[RunningBroker]:
        ports = find_free_ports(["mqtt"])
        with tempfile.NamedTemporaryFile("w") as config:
            # By default Mosquitto drops messages beyond 1,000 queued, which fails a run.
            config.write(
                f"listener {ports['mqtt']} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\n"
            )
            config.write("set_tcp_nodelay true\n")
            config.flush()
            with run_server([str(program), "-c", config.name], ports) as running:
                yield running

    return Broker("Mosquitto", ["mqtt"], start, is_fresh_each_run=True)


def define_rabbitmq() -> Broker:
    @contextmanager
    def start() -> Iterator[RunningBroker]:
        with (
            run_epmd() as base_environment,
            run_rabbitmq_node(base_environment, "bench@localhost") as running,
        ):
            yield running

    return Broker("RabbitMQ", LISTENERS, start, is_fresh_each_run=False)


@contextmanager
def run_epmd() -> Iterator[dict[str, str]]:
    """Runs Erlang's port mapper, and yields the environment that RabbitMQ nodes share."""
    prefix, port = ensure_installed("rabbitmq", "rabbitmq-server=4.2.5"), find_free_ports(["epmd"])
    with tempfile.TemporaryDirectory() as home_dir:
        environment = {
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            "CONDA_PREFIX": str(prefix),
            "HOME": home_dir,
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(port["epmd"]),
        }
        with run_server(["epmd"], port, environment):
            yield environment


@contextmanager
def run_rabbitmq_node(
    base_environment: dict[str, str], name: str, config: str = "", core: str | None = BROKER_CORE
) -> Iterator[RunningBroker]:
    ports, node_dir = (
        find_free_ports([*LISTENERS, "distribution"]),
        Path(base_environment["HOME"], name),
    )
    node_dir.mkdir()
    (node_dir / "rabbitmq.conf").write_text(format_rabbitmq_config(ports) + config)
    (node_dir / "plugins").write_text(
        "[rabbitmq_web_mqtt,rabbitmq_web_stomp,rabbitmq_consistent_hash_exchange]."
    )
    environment = base_environment | {
        "RABBITMQ_NODENAME": name,
        "RABBITMQ_DIST_PORT": str(ports.pop("distribution")),
        "RABBITMQ_CONFIG_FILE": f"{node_dir}/rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": f"{node_dir}/plugins",
        "RABBITMQ_MNESIA_BASE": f"{node_dir}/data",
        "RABBITMQ_LOG_BASE": f"{node_dir}/log",
        "RABBITMQ_PID_FILE": f"{node_dir}/pid",
    }
    with run_server(["rabbitmq-server"], ports, environment, core) as running:
        yield RunningBroker(running.addresses, int((node_dir / "pid").read_text()))


def format_rabbitmq_config(ports: dict[str, int]) -> str:
    lines = ["distribution.listener.interface = 127.0.0.1"]
    for name, section in [("amqp", ""), ("mqtt", "mqtt."), ("stomp", "stomp.")]:
        lines.append(f"{section}listeners.tcp.1 = 127.0.0.1:{ports[name]}")
    for name in ["stomp", "mqtt"]:
        lines += [f"web_{name}.tcp.ip = 127.0.0.1", f"web_{name}.tcp.port = {ports[f'web-{name}']}"]
    return "\n".join(lines) + "\n"


def parse_peer(description: str) -> Broker:
    """Parses a `--peer` value, `NAME,LISTENER=HOST:PORT,...[,pid=N]`, into a running broker."""
    name, *pairs = description.split(",")
    addresses = dict(pair.split("=", 1) for pair in pairs)
    pid = addresses.pop("pid", None)
    if not addresses or not set(addresses) <= set(LISTENERS):
        raise ValueError(f"--peer {description!r} needs one or more listeners of {LISTENERS}")
    running = RunningBroker(addresses, int(pid) if pid else None)
    return Broker(name, list(addresses), lambda: nullcontext(running), is_fresh_each_run=False)


def ensure_installed(name: str, package: str) -> Path:
    prefix = ROOT / "target/peers" / name
    if not prefix.exists():
        if not shutil.which("micromamba"):
            raise SystemExit(
                f"installing {name} needs micromamba; or start it, and name it with --peer"
            )
        subprocess.run(
            ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", package],
            check=True,
        )
    return prefix


def find_free_ports(names: list[str]) -> dict[str, int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in names]
    ports = {name: server.getsockname()[1] for name, server in zip(names, sockets, strict=True)}
    for server in sockets:
        server.close()
    return ports


@contextmanager
def run_server(
    command: list[str],
    ports: dict[str, int],
    environment: dict[str, str] | None = None,
    core: str | None = BROKER_CORE,
) -> Iterator[RunningBroker]:
    """Runs `command` on `core` (any core if None). Yields once it listens on all `ports`."""
    with tempfile.TemporaryFile("w+") as log:
        pinned_command = pin_to_core(core, command)
        process = subprocess.Popen(
            pinned_command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not all(map(is_listening, ports.values())):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield RunningBroker(
                {name: f"127.0.0.1:{port}" for name, port in ports.items()}, process.pid
            )
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def pin_to_core(core: str | None, command: list[str]) -> list[str]:
    return ["taskset", "-c", core, *command] if core else command


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
