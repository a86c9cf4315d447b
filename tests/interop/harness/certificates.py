"""Certificates made by the `openssl` command."""

import subprocess

from .broker import HOST
from .inbox import TIMEOUT_S


def create_certificate(directory, name, curve="P-256", issuer=None):
    """Writes a key and its certificate for `HOST` to `name`.pem, and returns that file's path.

    `issuer` is the path of a CA's file. Without it, the certificate is a self-signed CA's.
    """
    path = directory / f"{name}.pem"
    command = ["openssl", "req", "-x509", "-noenc", "-subj", f"/CN={name}", "-keyout", "-"]
    command += ["-newkey", "ec", "-pkeyopt", f"ec_paramgen_curve:{curve}"]
    if issuer:
        command += ["-CA", issuer, "-addext", "basicConstraints=CA:false"]
        command += ["-addext", f"subjectAltName=IP:{HOST}"]
    result = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=True)
    path.write_bytes(result.stdout)
    return path
