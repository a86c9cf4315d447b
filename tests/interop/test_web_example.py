"""`examples/web` in headless Chromium, with its simulated MQTT devices."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.broker import HOST
from harness.browser import OTHER_SITE, launch_chromium
from harness.process import Process

ROOT = Path(__file__).parents[2]
SCREENSHOT = ROOT / "target" / "interop" / "web.png"


@pytest.fixture(scope="module")
def demo(broker):
    command = ["node", "demo.js", f"--mqtt=mqtt://{HOST}:{broker.ports['mqtt']}", "--port=0"]
    with closing(Process("the demo", command, cwd=ROOT / "examples" / "web")) as demo:
        demo.url = demo.read("Open") + f"/?broker=ws://{HOST}:{broker.ports['web-stomp']}/ws"
        yield demo


@pytest.fixture
def page():
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1040, "height": 660})
        yield page
        assert page.page_errors() == []


def test_readings_are_shown_and_a_command_reaches_its_device(demo, page):
    page.goto(demo.url)
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.locator("article h2")).to_have_text(["herbs", "seedlings", "tomatoes"])
    tomatoes = page.get_by_role("article", name="tomatoes")

    tomatoes.get_by_role("switch").click()

    assert demo.read("tomatoes:") == "fan on"
    expect(tomatoes.get_by_role("switch")).to_be_checked()
    expect(tomatoes.locator(".temperature span")).to_have_text(re.compile(r"^2[0-4]\.\d$"))
    expect(page.get_by_role("switch", checked=False)).to_have_count(2)
    page.screenshot(path=SCREENSHOT)


def test_a_page_of_another_site_cannot_log_in_as_guest(demo, page):
    page.goto(demo.url.replace("localhost", OTHER_SITE))

    expect(page.get_by_role("status")).to_have_text("Access refused for user 'guest'")
