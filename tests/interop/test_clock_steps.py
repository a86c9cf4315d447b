"""Wall-clock steps, which libfaketime applies to the broker processes only."""

import base64
import json
import os
import shlex
import signal
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import amqp
import pytest

from harness.broker import HOST, PASSWORD, USER, Broker
from harness.inbox import TIMEOUT_S

HOUR_S = 3600
POLL_INTERVAL_S = 0.02


class FakeClockHost:
    """Starts brokers that share one settable wall clock."""

    def __init__(self, directory, exit_stack):
        self._directory = directory
        self._exit_stack = exit_stack
        self._offset_file = directory / "offset"
        self.set_clock(0)

    def set_clock(self, offset_s):
        staged_file = self._directory / "staged"
        staged_file.write_text(f"{offset_s:+}\n")
        staged_file.replace(self._offset_file)

    def start_broker(self, name, **variables):
        libraries = list(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        assert libraries, "these tests need libfaketime"
        variables |= {
            "LD_PRELOAD": libraries[0],
            "FAKETIME_TIMESTAMP_FILE": self._offset_file,
            "FAKETIME_NO_CACHE": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
        }
        assignments = [f"{key}={value}" for key, value in variables.items()]
        command = shlex.join(["env", *assignments, os.environ["TRIVIUM_BIN"]])
        script = self._directory / f"{name}.sh"
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o700)
        return self._exit_stack.enter_context(closing(Broker(script, self._directory / name)))


@pytest.fixture
def clock_host(tmp_path):
    with ExitStack() as exit_stack:
        yield FakeClockHost(tmp_path, exit_stack)


def open_channel(broker, password=PASSWORD):
    address = f"{HOST}:{broker.ports['amqp']}"
    connection = amqp.Connection(address, USER, password, confirm_publish=True)
    connection.connect()
    return connection.channel()


def get_json(broker, path):
    credentials = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    url = f"http://{HOST}:{broker.ports['http']}/api/{path}"
    request = urllib.request.Request(url, headers={"Authorization": f"Basic {credentials}"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=TIMEOUT_S) as response:
        return json.load(response)


def wait_until(description, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(POLL_INTERVAL_S)


def declare_queue(channel, name, **arguments):
    arguments = {f"x-{key}".replace("_", "-"): value for key, value in arguments.items()}
    channel.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)


def publish_message(channel, queue, exchange=""):
    channel.basic_publish(amqp.Message("body", delivery_mode=2), exchange, queue)


def get_message_count(broker, queue):
    return get_json(broker, f"queues/%2F/{queue}")["messages"]


def test_a_backward_step_delays_neither_login_nor_expiry(clock_host):
    broker = clock_host.start_broker("data")
    with pytest.raises(amqp.AccessRefused):
        open_channel(broker, "wrong")
    channel = open_channel(broker)
    declare_queue(channel, "short", message_ttl=500)
    publish_message(channel, "short")
    clock_host.set_clock(-120)
    open_channel(broker)
    wait_until("the expiry", lambda: get_message_count(broker, "short") == 0)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_a_step_forward_expires_nothing_even_after_a_restart(clock_host, stop_signal):
    broker = clock_host.start_broker("data")
    channel = open_channel(broker)
    declare_queue(channel, "kept", expires=HOUR_S * 500, message_ttl=HOUR_S * 500)
    publish_message(channel, "kept")

    def get_seconds_until_expiry():
        (message,) = get_json(broker, "queues/%2F/kept/messages")["items"]
        return message["expires"] / 1000 - time.time()

    clock_host.set_clock(HOUR_S)
    wait_until("the new time of day", lambda: get_seconds_until_expiry() > HOUR_S)
    # This confirm follows a sync, which covers the clock's offset too.
    declare_queue(channel, "synced")
    publish_message(channel, "synced")
    broker.restart(stop_signal)
    assert HOUR_S * 1.4 < get_seconds_until_expiry() <= HOUR_S * 1.5 + 1


def test_correcting_a_clock_that_was_behind_at_a_start_expires_nothing(clock_host):
    broker = clock_host.start_broker("data")
    channel = open_channel(broker)
    declare_queue(channel, "kept", message_ttl=HOUR_S * 500)
    publish_message(channel, "kept")
    for offset_s in [-HOUR_S, 0]:
        broker.close()
        clock_host.set_clock(offset_s)
        broker = clock_host.start_broker("data")
    assert open_channel(broker).basic_get("kept") is not None


def start_node(clock_host, index, address=f"{HOST}:0", **variables):
    node = clock_host.start_broker(
        f"n{index}",
        TRIVIUM_NODE_NAME=f"n{index}",
        TRIVIUM_CLUSTER=address,
        TRIVIUM_CLUSTER_SECRET="a secret of the tests' own",
        **variables,
    )
    node.cluster_address = node.read_banner("cluster ")
    return node


def start_cluster(clock_host, clock_offsets_s=(None, None, None)):
    """Starts one node per entry of `clock_offsets_s`. None selects the shared wall clock."""
    nodes = []
    for index, offset_s in enumerate(clock_offsets_s):
        variables = {"TRIVIUM_JOIN": nodes[0].cluster_address} if nodes else {}
        variables = variables or {"TRIVIUM_BOOTSTRAP": "true"}
        if offset_s is not None:
            variables["FAKETIME"] = f"{offset_s:+}"
        nodes.append(start_node(clock_host, index, **variables))

    def is_converged():
        groups = get_json(nodes[0], "cluster")["groups"]
        return all(len(group["replicas"]) == 3 and not group["moving"] for group in groups)

    wait_until("three replicas of each shard", is_converged)
    return nodes


def test_a_step_back_extends_no_routing_lease(clock_host):
    first, _, paused = start_cluster(clock_host)
    channel, publisher = open_channel(first), open_channel(paused)
    publish_message(publisher, "", "amq.fanout")
    clock_host.set_clock(-30)

    paused.send_signal(signal.SIGSTOP)
    try:
        declare_queue(channel, "new")
        channel.queue_bind("new", "amq.fanout")
        publisher._basic_publish(amqp.Message("body", delivery_mode=2), "amq.fanout", "")
    finally:
        paused.send_signal(signal.SIGCONT)
    try:
        publisher.wait(amqp.spec.Basic.Ack, timeout=TIMEOUT_S)
    except amqp.exceptions.ConnectionForced:
        pytest.skip("the pause was so long that the cluster closed the node's connections")
    assert channel.basic_get("new") is not None


def fill_expiring_queues(node):
    """Returns the names of enough queues for each node to lead some."""
    channel, names = open_channel(node), [f"q{index}" for index in range(12)]
    for name in names:
        declare_queue(channel, name, message_ttl=HOUR_S * 500)
        publish_message(channel, name)
    return names


def test_a_node_that_starts_with_a_wrong_clock_expires_nothing_early(clock_host):
    nodes = start_cluster(clock_host, [0, HOUR_S, 2 * HOUR_S])
    queues = fill_expiring_queues(nodes[0])
    nodes[0].close()
    surviving_channel = open_channel(nodes[2])
    assert all(surviving_channel.basic_get(queue) is not None for queue in queues)


@pytest.mark.parametrize(
    ("offsets_before_s", "offsets_after_s"),
    [([0, 0, 0], [0, 0, HOUR_S]), ([0, HOUR_S, HOUR_S], [0, HOUR_S, HOUR_S])],
)
def test_wrong_clocks_expire_nothing_when_all_nodes_restart(
    clock_host, offsets_before_s, offsets_after_s
):
    nodes = start_cluster(clock_host, offsets_before_s)
    queues = fill_expiring_queues(nodes[0])
    for node in nodes:
        node.kill()
    for index in [2, 1, 0]:
        address, offset = nodes[index].cluster_address, f"{offsets_after_s[index]:+}"
        nodes[index] = start_node(clock_host, index, address, FAKETIME=offset)

    def is_in_service():
        with suppress(urllib.error.HTTPError):
            return get_json(nodes[0], "health/checks/is-in-service")
        return False

    wait_until("the majority", is_in_service)
    channel = open_channel(nodes[0])
    assert all(channel.basic_get(queue) is not None for queue in queues)
