"""The Java client of 2014, amqp-client 3.4.1, with its `QueueingConsumer`."""

from harness.java import PROGRAMS, build_java_command, run_command


def test_queueing_consumer_receives_deliveries_redeliveries_and_cancellation(broker):
    command = build_java_command(PROGRAMS / "legacy", "trivium.interop.Legacy", broker.amqp_uri)

    assert run_command(command) == [
        "client 3.4.1",
        "first redelivered=false",
        "first redelivered=true",
        "second redelivered=false",
        "cancelled",
    ]
