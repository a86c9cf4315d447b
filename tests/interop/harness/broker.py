"""The broker under test."""

import signal
from contextlib import ExitStack, closing

from .process import Process

LISTENERS = ["amqp", "mqtt", "stomp", "web-mqtt", "web-stomp", "http"]
TLS_LISTENERS = ["amqps", "mqtts", "stomps", "web-mqtt-tls", "web-stomp-tls", "https"]
HOST = "127.0.0.1"
USER = "guest"
PASSWORD = "guest"


class Broker:
    """A running `trivium serve`. It picks free ports once, and keeps them across restarts."""

    def __init__(self, binary, data_dir, tls_flags=()):
        self.ports = dict.fromkeys(LISTENERS + (TLS_LISTENERS if tls_flags else []), 0)
        self._command = [binary, "serve", "--data-dir", data_dir, *tls_flags]
        self._start()

    @property
    def amqp_uri(self):
        return f"amqp://{USER}:{PASSWORD}@{HOST}:{self.ports['amqp']}"

    def read_banner(self, prefix):
        """Returns the rest of the start-up output line that begins with `prefix`."""
        return self._process.read(prefix)

    def send_signal(self, signal_number):
        self._process.send_signal(signal_number)

    def restart(self, signal_number):
        self._stop(signal_number)
        self._start()

    def kill(self):
        self._stop(signal.SIGKILL)

    def close(self):
        if self._is_running:
            self._stop(signal.SIGTERM)

    def _start(self):
        flags = [arg for name in self.ports for arg in (f"--{name}", f"{HOST}:{self.ports[name]}")]
        self._process = Process("the broker", self._command + flags)
        with ExitStack() as on_failure:
            on_failure.callback(self._process.close)
            self._process.read("Trivium is ready")
            for name in self.ports:
                self.ports[name] = int(self._process.read(f"{name} ").removeprefix(f"{HOST}:"))
            on_failure.pop_all()
        self._is_running = True

    def _stop(self, signal_number):
        self._is_running = False
        with closing(self._process):
            status = self._process.stop(signal_number)
        expected = -signal.SIGKILL if signal_number == signal.SIGKILL else 0
        assert status == expected, f"the broker exited with {status} after {signal_number.name}"
