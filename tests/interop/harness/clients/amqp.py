import json

from ..java import PROGRAMS, build_java_command
from ..process import Process
from .delivery import Delivery

RELIABLE_PROPERTIES = {"delivery_mode": 2}


class JavaClient:
    """AMQP 0-9-1 through the current Java client, which runs in `java/peer`."""

    def __init__(self, broker):
        command = build_java_command(PROGRAMS / "peer", "trivium.interop.Peer", broker.amqp_uri)
        self._peer = Process("the Java client", command)

    def format_address(self, key):
        return key

    def subscribe(self, pattern):
        self._peer.send(f"subscribe {pattern}")
        self._peer.read("subscribed")

    def publish(self, key, body, properties=RELIABLE_PROPERTIES):
        message = {"key": key, "body": body.hex(), "properties": properties}
        self._peer.send(f"publish {json.dumps(message)}")
        self._peer.read("confirmed")

    def receive(self):
        message = json.loads(self._peer.read("delivered"))
        return Delivery(message["key"], bytes.fromhex(message["body"]), message["properties"])

    def close(self):
        self._peer.close()
