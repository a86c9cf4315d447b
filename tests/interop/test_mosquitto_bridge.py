"""A Mosquitto broker, the edge, with a bridge to the broker under test, the hub."""

import getpass
import uuid
from contextlib import ExitStack, closing

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5

from harness.broker import HOST
from harness.inbox import Inbox
from harness.process import Process


class Subscriber:
    """A client that subscribes to all topics under `prefix`, and can publish there."""

    def __init__(self, prefix, transport, *address):
        self._prefix = prefix
        self._acks, self._messages = Inbox("the connection"), Inbox("the subscription")
        self._client = client = Client(
            CallbackAPIVersion.VERSION2, protocol=MQTTv5, transport=transport
        )
        client.on_subscribe = client.on_publish = lambda *_: self._acks.put(None)
        client.on_message = lambda _client, _data, message: self._messages.put(message)
        client.connect(*address)
        client.loop_start()
        client.subscribe(f"{prefix}/#", qos=1)
        self._acks.take("SUBACK")

    def publish(self, name, payload="on", retain=False):
        self._client.publish(f"{self._prefix}/{name}", payload, qos=1, retain=retain)
        self._acks.take("PUBACK")

    def receive_until(self, last_name):
        """Returns the topics that arrive before `last_name`, without the prefix."""
        names = []
        while (topic := self._messages.take(last_name).topic) != f"{self._prefix}/{last_name}":
            names.append(topic.removeprefix(f"{self._prefix}/"))
        return names

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


@pytest.fixture(params=["", "bridge_protocol_version mqttv31"], ids=["default", "3.1"])
def subscribe(request, broker, tmp_path_factory):
    """Starts the edge, and returns a function that opens a `Subscriber` on "edge" or "hub"."""
    directory, prefix = tmp_path_factory.mktemp("edge"), uuid.uuid4().hex
    socket_path, config_file = directory / "socket", directory / "mosquitto.conf"
    config_file.write_text(f"""
user {getpass.getuser()}
log_dest stdout
listener 0 {socket_path}
allow_anonymous true

connection {prefix[:8]}
address {HOST}:{broker.ports["mqtt"]}
topic {prefix}/# both 1
{request.param}
""")
    addresses = {"edge": ("unix", str(socket_path)), "hub": ("tcp", HOST, broker.ports["mqtt"])}
    with ExitStack() as stack:

        def open_subscriber(side):
            return stack.enter_context(closing(Subscriber(prefix, *addresses[side])))

        command = ["stdbuf", "--output=L", "mosquitto", "-c", config_file]
        edge_process = stack.enter_context(closing(Process("Mosquitto", command)))
        while not edge_process.read().endswith("running"):
            pass
        # A retained message reaches the edge once the bridge has subscribed.
        hub, edge = open_subscriber("hub"), open_subscriber("edge")
        hub.publish("ready", retain=True)
        edge.receive_until("ready")
        hub.publish("ready", payload="", retain=True)
        edge.receive_until("ready")
        yield open_subscriber


def list_retained(subscribe, side):
    subscriber = subscribe(side)
    subscriber.publish("end")
    return sorted(subscriber.receive_until("end"))


def test_messages_cross_in_both_directions_without_an_echo(subscribe):
    edge, hub = subscribe("edge"), subscribe("hub")

    # An echo would cross the bridge ahead of the next message in the same direction.
    edge.publish("up")
    assert hub.receive_until("up") == []
    hub.publish("down")
    assert edge.receive_until("down") == ["up"]
    edge.publish("last")
    assert hub.receive_until("last") == ["down"]


@pytest.mark.parametrize(("source", "target"), [("edge", "hub"), ("hub", "edge")])
def test_the_retain_flag_crosses_the_bridge(subscribe, source, target):
    publisher, observer = subscribe(source), subscribe(target)

    publisher.publish("kept", retain=True)
    publisher.publish("cleared", retain=True)
    publisher.publish("cleared", payload="", retain=True)
    publisher.publish("live")

    assert observer.receive_until("live") == ["kept", "cleared", "cleared"]
    assert list_retained(subscribe, target) == ["kept"]
