"""Conversion of message properties between protocols. `None` means the property is absent."""

import pytest

# AMQP's name, STOMP's name, and a value as AMQP types it.
STANDARD_PROPERTIES = [
    ("app_id", "app-id", "thermostat"),
    ("content_encoding", "content-encoding", "identity"),
    ("content_type", "content-type", "application/json"),
    ("correlation_id", "correlation-id", "request-7"),
    ("expiration", "expiration", "60000"),
    ("message_id", "amqp-message-id", "reading-42"),
    ("priority", "priority", 3),
    ("timestamp", "timestamp", 1_700_000_000),
    ("type", "type", "reading"),
    ("user_id", "user-id", "guest"),
]
AMQP_PROPERTIES = {name: value for name, _, value in STANDARD_PROPERTIES}
STOMP_HEADERS = {name: str(value) for _, name, value in STANDARD_PROPERTIES}


@pytest.fixture
def transfer_message(connect, key):
    """Sends one message between two protocols, and returns the properties it arrived with."""

    def transfer_message(sender, properties, receiver):
        publisher, subscriber = connect(sender), connect(receiver)
        subscriber.subscribe(key)
        publisher.publish(key, b"{}", properties)
        return subscriber.receive().properties

    return transfer_message


def select_keys(properties, names):
    return {name: properties.get(name) for name in names}


@pytest.mark.parametrize(
    ("sender", "sent", "receiver", "expected"),
    [
        ("amqp", {"delivery_mode": 2}, "mqtt", {"qos": 1}),
        ("amqp", {"delivery_mode": 1}, "mqtt", {"qos": 0}),
        ("amqp", {}, "mqtt", {"qos": 0}),
        ("amqp", {"delivery_mode": 2}, "stomp", {"persistent": "true"}),
        ("amqp", {}, "stomp", {"persistent": None}),
        ("mqtt", {"qos": 1}, "amqp", {"delivery_mode": 2}),
        ("mqtt", {"qos": 0}, "amqp", {"delivery_mode": 1}),
        ("mqtt", {"qos": 1}, "stomp", {"persistent": "true"}),
        ("stomp", {"persistent": "true"}, "amqp", {"delivery_mode": 2}),
        ("stomp", {}, "amqp", {"delivery_mode": None}),
        ("stomp", {"persistent": "true"}, "mqtt", {"qos": 1}),
        ("stomp", {}, "mqtt", {"qos": 0}),
    ],
    ids=str,
)
def test_persistence_and_qos_map_to_each_other(transfer_message, sender, sent, receiver, expected):
    assert select_keys(transfer_message(sender, sent, receiver), expected) == expected


def test_amqp_properties_become_stomp_headers(transfer_message):
    assert (
        select_keys(transfer_message("amqp", AMQP_PROPERTIES, "stomp"), STOMP_HEADERS)
        == STOMP_HEADERS
    )


def test_stomp_headers_become_amqp_properties(transfer_message):
    assert (
        select_keys(transfer_message("stomp", STOMP_HEADERS, "amqp"), AMQP_PROPERTIES)
        == AMQP_PROPERTIES
    )


def test_amqp_reply_to_becomes_a_stomp_destination(transfer_message):
    assert (
        transfer_message("amqp", {"reply_to": "answers"}, "stomp")["reply-to"]
        == "/reply-queue/answers"
    )


def test_stomp_reply_to_reaches_amqp_unchanged(transfer_message):
    assert (
        transfer_message("stomp", {"reply-to": "/queue/answers"}, "amqp")["reply_to"]
        == "/queue/answers"
    )


def test_only_string_and_integer_headers_reach_stomp(transfer_message):
    headers = {"text": "a:b\nc", "integer": -7, "flag": True, "table": {"a": 1}, "array": [1]}
    expected = {"text": "a:b\nc", "integer": "-7", "flag": None, "table": None, "array": None}
    assert select_keys(transfer_message("amqp", {"headers": headers}, "stomp"), headers) == expected


def test_other_stomp_headers_reach_amqp_as_strings(transfer_message):
    headers = {"text": "a:b\nc", "integer": "-7"}
    assert select_keys(transfer_message("stomp", headers, "amqp")["headers"], headers) == headers


def test_amqp_headers_cannot_replace_those_of_stomp(transfer_message, key):
    received = transfer_message("amqp", {"headers": {"destination": "/queue/forged"}}, "stomp")
    assert received["destination"] == f"/topic/{key}"
