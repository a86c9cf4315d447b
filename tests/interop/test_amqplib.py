"""amqplib for Node.js, which runs in `js/amqplib.js`."""

from pathlib import Path

from harness.java import run_command

PROGRAM = Path(__file__).parent / "js" / "amqplib.js"


def test_delete_queue_resolves_before_its_consumer_is_cancelled(broker):
    assert run_command(["node", PROGRAM, "delete", broker.amqp_uri]) == ["deleted with 0"] * 50


def test_confirms_returns_and_acknowledgements(broker):
    assert run_command(["node", PROGRAM, "traffic", broker.amqp_uri]) == [
        "returned unbound",
        "tasks.first žluť 1",
        "tasks.last žluť 1",
        "remaining 0",
    ]
