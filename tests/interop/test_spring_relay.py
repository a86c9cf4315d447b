"""A Spring application, `java/relay`, between browsers and the broker: `enableStompBrokerRelay`."""

import signal
import time
from contextlib import ExitStack, closing

import amqp
import pytest
import websocket
from stomp.utils import parse_frame

from harness.broker import HOST
from harness.inbox import TIMEOUT_S
from harness.java import PROGRAMS, build_java_command
from harness.process import Process

LOBBY = "/topic/rooms/lobby"


class Browser:
    """STOMP over a WebSocket to the application."""

    def __init__(self, port, user):
        self.socket = websocket.create_connection(f"ws://{HOST}:{port}/ws?{user}", TIMEOUT_S)
        self.write("CONNECT", "accept-version:1.2", "heart-beat:0,0")
        self.expect("CONNECTED")

    def write(self, *head, body=""):
        self.socket.send("\n".join(head) + f"\n\n{body}\0")

    def send(self, destination, body="?"):
        self.write("SEND", f"destination:{destination}", body=body)

    def subscribe(self, destination, *headers):
        head = [f"id:{destination}", f"destination:{destination}", "receipt:1", *headers]
        self.write("SUBSCRIBE", *head)
        self.expect("RECEIPT")

    def receive(self):
        frame = self.expect("MESSAGE")
        return frame.headers["destination"], frame.body.decode()

    def expect(self, command):
        frame = parse_frame(self.socket.recv().removesuffix("\0").encode())
        assert frame.cmd == command, frame
        return frame

    def close(self):
        """Closes the socket without a DISCONNECT frame, as a crashed browser would."""
        self.socket.shutdown()


@pytest.fixture(scope="module")
def app(broker):
    port = f"--stomp.port={broker.ports['stomp']}"
    command = build_java_command(PROGRAMS / "relay", "trivium.interop.Relay", port)
    with closing(Process("the Spring application", command)) as app:
        app.port = app.read("listening")
        app.read("relaying")
        yield app


@pytest.fixture
def browser(app):
    with ExitStack() as browsers:
        yield lambda user: browsers.enter_context(closing(Browser(app.port, user)))


def has_queue(broker, name):
    with amqp.Connection(f"{HOST}:{broker.ports['amqp']}") as connection:
        try:
            connection.channel().queue_declare(name, passive=True)
        except amqp.NotFound:
            return False
        return True


def test_a_topic_reaches_every_browser(browser):
    ann, bob = browser("ann"), browser("bob")
    ann.subscribe(LOBBY)
    bob.subscribe(LOBBY)

    ann.send("/app/say", "dobrý den")

    assert ann.receive() == bob.receive() == (LOBBY, "ann: dobrý den")


def test_a_user_destination_reaches_each_session_of_that_user_alone(browser):
    destination = "/user/exchange/amq.direct/whispers"
    phone, laptop, other = browser("cid"), browser("cid"), browser("dee")
    for session in (phone, laptop, other):
        session.subscribe(destination)

    other.send("/app/whisper/cid", "for cid")
    other.send("/app/whisper/dee", "for dee")

    assert phone.receive() == laptop.receive() == (destination, "for cid")
    assert other.receive() == (destination, "for dee")


@pytest.mark.parametrize("close_mode", ["disconnects", "drops"])
def test_temporary_queues_are_deleted(broker, browser, close_mode):
    eve = browser("eve")
    eve.subscribe(LOBBY, f"x-queue-name:lobby-{close_mode}")
    eve.subscribe("/user/queue/answers", "auto-delete:true")
    eve.send("/app/session")
    queues = [f"lobby-{close_mode}", f"answers-user{eve.receive()[1]}"]
    assert all(has_queue(broker, name) for name in queues)

    if close_mode == "disconnects":
        eve.write("DISCONNECT", "receipt:bye")
        eve.expect("RECEIPT")
    else:
        eve.close()

    deadline = time.monotonic() + TIMEOUT_S
    while remaining := [name for name in queues if has_queue(broker, name)]:
        assert time.monotonic() < deadline, f"queues {remaining} were not deleted"


def test_the_relay_reconnects_after_a_restart(app, broker, browser):
    broker.restart(signal.SIGTERM)
    app.read("relaying")

    fay = browser("fay")
    fay.subscribe(LOBBY)
    fay.send("/app/say", "back")

    assert fay.receive() == (LOBBY, "fay: back")
