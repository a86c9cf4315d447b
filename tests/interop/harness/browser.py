"""Headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from .broker import HOST
from .inbox import TIMEOUT_S

# The only non-local host name that the browser resolves. It maps to `HOST`.
OTHER_SITE = "other.test"
RESOLVER = f"MAP {OTHER_SITE} {HOST}, MAP * ~NOTFOUND, EXCLUDE {HOST}, EXCLUDE localhost"

expect.set_options(timeout=TIMEOUT_S * 1000)


@contextmanager
def launch_chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install Chromium, or set the environment variable CHROMIUM to its path"
    with sync_playwright() as playwright:
        flags = [f"--host-resolver-rules={RESOLVER}"]
        with playwright.chromium.launch(executable_path=program, args=flags) as browser:
            yield browser
