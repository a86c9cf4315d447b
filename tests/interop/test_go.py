"""amqp091-go, which runs in `go/main.go`."""

import subprocess
from pathlib import Path

import pytest

from harness.broker import HOST, PASSWORD, USER
from harness.java import run_command

# The first build on a machine compiles Go's standard library, and a debug broker's TLS is slow.
GO_TIMEOUT_S = 300


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("go") / "interop"
    source_directory = Path(__file__).parent / "go"
    command = ["go", "build", "-buildvcs=false", "-o", path]
    subprocess.run(command, cwd=source_directory, timeout=GO_TIMEOUT_S, check=True)
    return path


@pytest.fixture(params=["amqp", "amqps"])
def uri(request, tls_broker, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    return f"{request.param}://{USER}:{PASSWORD}@{HOST}:{tls_broker.ports[request.param]}"


def test_every_close_is_clean(program, uri):
    assert run_command([program, "close", uri], GO_TIMEOUT_S) == ["clean closes: 1000"]


def test_confirms_returns_acknowledgements_and_cancellation(program, uri):
    assert run_command([program, "traffic", uri]) == [
        "confirmed: 100",
        "returned: NO_ROUTE",
        "received in order: 100",
        "requeued: 99 redelivered=true",
        "deleted with: 0",
        "cancelled: worker",
    ]
