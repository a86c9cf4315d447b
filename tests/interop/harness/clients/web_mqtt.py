import json
from pathlib import Path

from ..broker import HOST
from ..process import Process
from .delivery import Delivery
from .mqtt import to_mqtt_topic

PEER = Path(__file__).parents[2] / "js" / "peer.js"
RELIABLE_PROPERTIES = {"qos": 2}


class WebMqttClient:
    """MQTT 5 over WebSocket through MQTT.js, which runs in `js/peer.js`."""

    def __init__(self, broker):
        url = f"ws://{HOST}:{broker.ports['web-mqtt']}/mqtt"
        self._peer = Process("MQTT.js", ["node", PEER, url])

    def format_address(self, key):
        return to_mqtt_topic(key)

    def subscribe(self, pattern):
        self._call(filter=to_mqtt_topic(pattern), **RELIABLE_PROPERTIES)

    def publish(self, key, body, properties=RELIABLE_PROPERTIES):
        self._call(topic=to_mqtt_topic(key), body=body.hex(), **properties)

    def receive(self):
        message = json.loads(self._peer.read("delivered"))
        return Delivery(message["topic"], bytes.fromhex(message["body"]), {"qos": message["qos"]})

    def close(self):
        self._peer.close()

    def _call(self, **command):
        self._peer.send(json.dumps(command))
        self._peer.read("done")
