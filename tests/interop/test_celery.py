"""A Celery worker, with results over `rpc://`."""

import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from celery import Celery

from harness.inbox import TIMEOUT_S
from harness.process import Process

WORKER = "worker@interop"


@pytest.fixture(scope="module")
def celery(broker):
    """A Celery client whose broker has one worker."""
    command = [
        *(sys.executable, "-m", "celery", "--quiet", "--app=celery_worker"),
        *(f"--broker={broker.amqp_uri}", "worker", "--concurrency=2", f"--hostname={WORKER}"),
    ]
    with closing(Process("the Celery worker", command, cwd=Path(__file__).parent)) as worker:
        worker.read("ready")
        with Celery(broker=broker.amqp_uri, backend="rpc://") as client:
            yield client


def test_each_task_gets_its_own_result(celery):
    numbers = range(50)  # several times the worker's prefetch
    results = [celery.send_task("divide", (number, 2)) for number in numbers]

    assert [result.get(TIMEOUT_S) for result in results] == [number / 2 for number in numbers]


def test_failure_of_a_task_reaches_its_caller(celery):
    with pytest.raises(ZeroDivisionError):
        celery.send_task("divide", (1, 0)).get(TIMEOUT_S)


def test_countdown_delays_a_task(celery):
    sent_at = time.time()

    assert celery.send_task("clock", countdown=1).get(TIMEOUT_S) >= sent_at + 1


def test_worker_replies_to_a_remote_control_ping(celery):
    assert celery.control.ping(timeout=TIMEOUT_S, limit=1) == [{WORKER: {"ok": "pong"}}]
