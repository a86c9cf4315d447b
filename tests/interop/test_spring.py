"""A Spring Boot application, `java/spring`, given nothing but the broker's address."""

import signal
from contextlib import closing

import pytest

from harness.java import PROGRAMS, build_java_command
from harness.process import Process

# "spring.gen-" is the name prefix of an anonymous queue.
CONSUMED_QUEUES = ["manual", "uppercase", "failing", "dead", "reminders", "spring.gen-"]


@pytest.fixture(scope="module")
def app(broker):
    address = f"--spring.rabbitmq.addresses={broker.amqp_uri}"
    command = build_java_command(PROGRAMS / "spring", "trivium.interop.Application", address)
    with closing(Process("the Spring application", command)) as app:
        wait_for_listeners(app)
        yield app


def wait_for_listeners(app):
    for queue in CONSUMED_QUEUES:
        app.read(f"consuming {queue}")


def publish_message(app, key, body):
    """Publishes a persistent message, and returns the result of its correlated confirm."""
    app.send(f"send {key} {body}")
    return app.read(f"confirm {body}")


def test_listener_requeues_and_acknowledges_manually(app):
    assert publish_message(app, "manual", "first") == "ack"
    assert publish_message(app, "manual", "second") == "ack"

    # With a prefetch of one, the second can only arrive once the first is acknowledged.
    assert [app.read("manual") for _ in range(4)] == [
        "first requeued",
        "first acknowledged",
        "second requeued",
        "second acknowledged",
    ]


def test_unroutable_message_is_returned_before_its_confirm(app):
    assert publish_message(app, "nowhere", "lost") == "ack after 312 NO_ROUTE"


def test_message_rejected_by_a_full_queue_is_nacked(app):
    assert publish_message(app, "full", "surplus") == "nack"


def test_send_and_receive_gets_the_listeners_reply(app):
    app.send("call uppercase hello")

    assert app.read("reply") == "HELLO"


def test_message_that_keeps_failing_is_dead_lettered(app):
    assert publish_message(app, "failing", "poison") == "ack"

    assert app.read("dead") == "poison rejected from failing, count 1, after 3 attempts"


def test_delayed_messages_arrive_in_delay_order(app):
    app.send("delay 1500 last")
    app.send("delay 100 first")

    # The header arrives negated, and Spring reports its absolute value.
    assert [app.read("reminded") for _ in range(2)] == ["first 100", "last 1500"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_application_recovers_from_a_broker_restart(app, broker, stop):
    assert publish_message(app, "stored", "before") == "ack"

    broker.restart(stop)
    wait_for_listeners(app)

    app.send("take stored")
    assert app.read("took") == "before"
    # The anonymous queue was deleted with its connection, so Spring has declared it again.
    assert publish_message(app, "anonymous", "after") == "ack"
    assert app.read("anonymous") == "after"
