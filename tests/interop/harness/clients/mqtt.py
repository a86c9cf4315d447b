import uuid

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv311

from ..broker import HOST, PASSWORD, USER
from ..inbox import Inbox
from .delivery import Delivery

RELIABLE_PROPERTIES = {"qos": 1}


def to_mqtt_topic(key):
    return key.replace(".", "/").replace("*", "+")


class MqttClient:
    """MQTT 3.1.1 through paho."""

    def __init__(self, broker):
        self._reason_codes = Inbox("the MQTT connection")
        self._deliveries = Inbox("the MQTT subscription")
        self._client = client = Client(
            CallbackAPIVersion.VERSION2,
            client_id=f"device-{uuid.uuid4().hex[:8]}",
            protocol=MQTTv311,
            reconnect_on_failure=False,
        )
        client.on_connect = lambda _client, _data, _flags, code, _: self._reason_codes.put(code)
        client.on_subscribe = lambda _client, _data, _id, codes, _: self._reason_codes.put(codes[0])
        client.on_publish = lambda _client, _data, _id, code, _: self._reason_codes.put(code)
        client.on_message = self._on_message
        client.on_disconnect = self._on_disconnect
        client.username_pw_set(USER, PASSWORD)
        client.connect(HOST, broker.ports["mqtt"])
        client.loop_start()
        self._expect("CONNACK", "Success")

    def format_address(self, key):
        return to_mqtt_topic(key)

    def subscribe(self, pattern):
        self._client.subscribe(self.format_address(pattern), qos=1)
        self._expect("SUBACK", "Granted QoS 1")

    def publish(self, key, body, properties=RELIABLE_PROPERTIES):
        """QoS 0 has no PUBACK, so there this returns once the packet is written."""
        self._client.publish(self.format_address(key), body, **properties)
        self._expect("PUBACK", "Success")

    def receive(self):
        return self._deliveries.take("a PUBLISH")

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()

    def _expect(self, packet, expected):
        code = self._reason_codes.take(packet)
        assert code == expected, f"{packet} has reason code '{code}', expected '{expected}'"

    def _on_message(self, _client, _data, message):
        self._deliveries.put(Delivery(message.topic, message.payload, {"qos": message.qos}))

    def _on_disconnect(self, _client, _data, _flags, code, _properties):
        for inbox in (self._reason_codes, self._deliveries):
            inbox.close(f"the connection closed ({code})")
