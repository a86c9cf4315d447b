"""Messages are delivered between every pair of protocols, and within each protocol."""

import pytest

from harness.clients import CLIENTS

BODIES = [
    "21.5 °C".encode(),
    b"",
    bytes(range(256)),  # includes NUL, which also ends a STOMP frame
    b"0123456789" * 30_000,  # spans three AMQP frames
]


@pytest.mark.parametrize("receiver", CLIENTS)
@pytest.mark.parametrize("sender", CLIENTS)
def test_matching_messages_arrive_intact_and_in_order(connect, key, sender, receiver):
    publisher, subscriber = connect(sender), connect(receiver)
    subscriber.subscribe(key.replace("plant", "*"))

    publisher.publish(key.replace("temperature", "humidity"), b"matches no subscription")
    for body in BODIES:
        publisher.publish(key, body)

    for body in BODIES:
        delivery = subscriber.receive()
        assert delivery.address == subscriber.format_address(key)
        assert delivery.body == body
