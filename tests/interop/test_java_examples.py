"""The programs in `examples/java` print the expected output."""

import pytest

from harness.java import EXAMPLES, build_java_command, run_command, run_maven

OUTPUTS = {
    "PublishSubscribe": [
        "shop: tea costs 4, coffee costs 5",
        "till: tea costs 4, coffee costs 5",
    ],
    "Routing": [
        "bicycle: letter",
        "van: box, piano",
        "insurer: piano",
    ],
    "Topics": [
        "thermostat: cellar 12 C, attic 27 C",
        "cellar panel: cellar 12 C, cellar 80 %, cellar pump off",
    ],
    "Headers": [
        "plotter: poster",
        "print shop: poster, floor plan, flyer",
    ],
    "Rpc": [
        "tea: 12 in stock",
        "coffee: 3 in stock",
        "cocoa: 0 in stock",
    ],
    "DeadLetterRetry": [
        "slow card: attempt 1 failed",
        "slow card: attempt 2 succeeded",
        "expired card: attempt 1 failed",
        "expired card: attempt 2 failed",
        "expired card: attempt 3 failed",
        "parked: expired card",
    ],
}


def run_example(example, broker):
    return run_command(build_java_command(EXAMPLES, f"trivium.examples.{example}", broker.amqp_uri))


@pytest.mark.parametrize("example", OUTPUTS)
def test_example_prints_expected_output(broker, example):
    assert run_example(example, broker) == OUTPUTS[example]


def test_work_queue_gives_each_job_to_one_of_two_workers(broker):
    workers, jobs = zip(
        *(line.split(" resized ") for line in run_example("WorkQueue", broker)), strict=True
    )

    assert set(workers) == {"worker 1", "worker 2"}
    assert sorted(jobs) == [f"photo-{number}.jpg" for number in range(1, 7)]


def test_command_in_the_readme_runs_an_example(broker, monkeypatch):
    monkeypatch.setenv("AMQP_URI", broker.amqp_uri)

    printed = run_maven(EXAMPLES, "compile", "exec:java", "-Dexample=Routing")

    # Some builds of Maven wrap the output in colour codes, even in batch mode.
    assert "\n".join(OUTPUTS["Routing"]) in "\n".join(printed)
