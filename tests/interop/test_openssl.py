"""OpenSSL's client and certificates, for what rustls and rcgen cannot produce."""

import os
import re
import subprocess
from contextlib import closing

import pytest

from harness.broker import HOST, Broker
from harness.certificates import create_certificate
from harness.inbox import TIMEOUT_S

RECORD_HEADER_BYTES = 5
# Each gets a response of several KiB, and then the broker closes the connection.
REQUESTS = {
    "stomps": f"CONNECT\n\n\0DISCONNECT\nreceipt:{'r' * 5000}\n\n\0",
    "https": f"GET /app.js HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n",
}


def send_request(broker, listener, *flags):
    """Returns the response to the listener's request, which is empty if the handshake fails."""
    command = ["openssl", "s_client", "-quiet", "-connect", f"{HOST}:{broker.ports[listener]}"]
    request = REQUESTS[listener].encode()
    return subprocess.run(
        [*command, *flags], input=request, stdout=subprocess.PIPE, timeout=TIMEOUT_S, check=False
    ).stdout


@pytest.mark.parametrize("listener", REQUESTS)
@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
@pytest.mark.parametrize("limit", [512, 1024, None])
def test_records_fit_the_requested_length(tls_broker, tmp_path, listener, version, limit):
    trace_file = tmp_path / "trace"
    flags = [version, "-msg", "-msgfile", trace_file]
    if limit:
        flags += ["-maxfraglen", str(limit)]

    assert len(send_request(tls_broker, listener, *flags)) > 4096

    headers = re.findall(r"<<< .*RecordHeader.*\n(.*)", trace_file.read_text())
    sizes = [RECORD_HEADER_BYTES + int.from_bytes(bytes.fromhex(line)[3:]) for line in headers]
    assert max(sizes) <= limit if limit else max(sizes) > 4096


def test_a_p521_ca_is_reported_by_name(tmp_path, ca_file, capfd):
    p521_file = create_certificate(tmp_path, "big-curve", curve="P-521")
    server_file = create_certificate(tmp_path, "server", issuer=ca_file)
    bundle_file = tmp_path / "bundle.pem"
    bundle_file.write_text(p521_file.read_text() + ca_file.read_text())
    flags = ["--tls-cert", server_file, "--tls-key", server_file, "--tls-ca"]
    expected = "cannot verify certificates signed by CN=big-curve, whose key is not RSA"

    with closing(
        Broker(os.environ["TRIVIUM_BIN"], tmp_path / "data", [*flags, bundle_file])
    ) as broker:
        for issuer, is_accepted in [(ca_file, True), (p521_file, False)]:
            client_file = create_certificate(tmp_path, "client", issuer=issuer)
            assert bool(send_request(broker, "stomps", "-cert", client_file)) == is_accepted
    log = capfd.readouterr().err
    assert expected in log
    assert "P-521 and Ed448 keys" in log

    with pytest.raises(AssertionError, match="it has exited"):
        Broker(os.environ["TRIVIUM_BIN"], tmp_path / "data", [*flags, p521_file]).close()
    assert f"error: tls-ca {p521_file}: {expected}" in capfd.readouterr().err
