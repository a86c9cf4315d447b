"""A child process with line-based stdin and stdout."""

import os
import signal
import subprocess
import threading
from contextlib import suppress

from .inbox import TIMEOUT_S, Inbox


class Process:
    """The child inherits the test's stderr, so pytest shows its log with a failure."""

    def __init__(self, name, command, cwd=None):
        self._lines = Inbox(name)
        self._child = subprocess.Popen(
            command,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            process_group=0,
        )
        threading.Thread(target=self._collect_lines, daemon=True).start()

    def send(self, line):
        print(line, file=self._child.stdin, flush=True)

    def read(self, prefix=""):
        """Takes the oldest unread line that starts with `prefix`, and returns the rest of it."""
        line = self._lines.take(f"a line '{prefix}...'", lambda line: line.startswith(prefix))
        return line.removeprefix(prefix).strip()

    def send_signal(self, signal_number):
        self._child.send_signal(signal_number)

    def stop(self, signal_number):
        """Sends the signal and returns the exit status."""
        self.send_signal(signal_number)
        return self._child.wait(TIMEOUT_S)

    def close(self):
        """Kills the process, if it still runs, together with its children."""
        if self._child.poll() is None:
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait(TIMEOUT_S)
        with suppress(BrokenPipeError):
            self._child.stdin.close()

    def _collect_lines(self):
        with self._child.stdout as lines:
            for line in lines:
                self._lines.put(line.rstrip("\n"))
        self._lines.close("it has exited")
