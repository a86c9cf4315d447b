"""Mosquitto's command-line clients, in every version of MQTT."""

import shlex
import signal
import subprocess

import pytest

from harness.broker import HOST
from harness.inbox import TIMEOUT_S

every_version = pytest.mark.parametrize("version", ["31", "311", "5"])


@pytest.fixture
def mosquitto(broker):
    """Returns a function that runs a Mosquitto client command and returns its output lines."""

    def run_client(line):
        program, *arguments = shlex.split(line)
        address = ["-h", HOST, "-p", str(broker.ports["mqtt"])]
        command = [f"mosquitto_{program}", *address, *arguments]
        return subprocess.check_output(command, text=True, timeout=TIMEOUT_S).splitlines()

    return run_client


@every_version
def test_a_session_keeps_its_messages_through_a_crash(broker, mosquitto, version):
    subscriber = f"sub -V {version} -c -i meter-{version} -q 2 -t tariff/{version}/#"
    mosquitto(f"{subscriber} -E")
    for qos in (1, 2):
        mosquitto(f"pub -V {version} -q {qos} -t tariff/{version}/v1.{qos} -m 'température {qos}'")

    broker.restart(signal.SIGKILL)

    assert mosquitto(f"{subscriber} -C 2 -F '%t %q %p'") == [
        f"tariff/{version}/v1.1 1 température 1",
        f"tariff/{version}/v1.2 2 température 2",
    ]


@every_version
def test_a_wildcard_finds_retained_messages(mosquitto, version):
    for name in ("back", "front"):
        mosquitto(f"pub -V {version} -q 1 -r -t doors/{version}/{name} -m shut")

    assert mosquitto(f"sub -V {version} -t doors/{version}/+ -C 2 -F '%t %r'") == [
        f"doors/{version}/back 1",
        f"doors/{version}/front 1",
    ]


def test_properties_arrive_intact(mosquitto):
    properties = [
        "content-type text/plain",
        "response-topic answers/7",
        "user-property unit kWh",
        "user-property unit Wh",
    ]
    flags = " ".join(f"-D publish {property}" for property in properties)
    mosquitto(f"pub -V 5 -q 1 -r -t meter -m 42 {flags}")

    identifier = "-D subscribe subscription-identifier 9"
    assert mosquitto(f"sub -V 5 -t meter -C 1 {identifier} -F '%C|%R|%P|%S'") == [
        "text/plain|answers/7|unit:kWh unit:Wh|9"
    ]


def test_a_shared_subscription_waits_for_its_member(mosquitto):
    member = "sub -V 5 -c -i worker -q 1 -t $share/workers/jobs/#"
    mosquitto(f"{member} -E")
    mosquitto("pub -q 1 -t jobs/resize -m photo.jpg")

    assert mosquitto(f"{member} -C 1 -v") == ["jobs/resize photo.jpg"]
