import os
import uuid
from contextlib import ExitStack, closing

import pytest

from harness.broker import Broker
from harness.certificates import create_certificate
from harness.clients import CLIENTS


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """A broker with an empty data directory, shared by the tests of one file."""
    with closing(Broker(os.environ["TRIVIUM_BIN"], tmp_path_factory.mktemp("data"))) as broker:
        yield broker


@pytest.fixture(scope="session")
def ca_file(tmp_path_factory):
    return create_certificate(tmp_path_factory.mktemp("ca"), "ca")


@pytest.fixture(scope="module")
def tls_broker(tmp_path_factory, ca_file):
    """Like `broker`, with the TLS listeners too and a certificate that `ca_file` has signed."""
    directory = tmp_path_factory.mktemp("tls")
    server_file = create_certificate(directory, "server", issuer=ca_file)
    flags = ["--tls-cert", server_file, "--tls-key", server_file]
    with closing(Broker(os.environ["TRIVIUM_BIN"], directory / "data", flags)) as broker:
        yield broker


@pytest.fixture
def connect(broker):
    """Opens a client of the named protocol, and closes it after the test."""
    with ExitStack() as clients:
        yield lambda protocol: clients.enter_context(closing(CLIENTS[protocol](broker)))


@pytest.fixture
def key():
    """A routing key that no other test uses."""
    return f"plant.{uuid.uuid4().hex}.temperature"
