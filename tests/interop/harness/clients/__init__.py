"""One client per protocol, all on `amq.topic` and all with the same methods.

- `format_address(key)`: converts a dotted routing key or pattern to the protocol's syntax.
- `subscribe(pattern)`: returns once the broker has the subscription.
- `publish(key, body, properties)`: returns once the broker has the message. Properties
  use the protocol's own names; the defaults request at-least-once delivery.
- `receive()`: the next `Delivery`.
- `close()`.
"""

from .amqp import JavaClient
from .mqtt import MqttClient
from .stomp import StompClient
from .web_mqtt import WebMqttClient

CLIENTS = {"amqp": JavaClient, "mqtt": MqttClient, "stomp": StompClient, "web-mqtt": WebMqttClient}
