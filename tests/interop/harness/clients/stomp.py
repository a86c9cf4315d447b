import uuid

from stomp import Connection12, ConnectionListener

from ..broker import HOST, PASSWORD, USER
from ..inbox import Inbox
from .delivery import Delivery

RELIABLE_PROPERTIES = {"persistent": "true"}


class StompClient(ConnectionListener):
    """STOMP 1.2 through stomp.py."""

    def __init__(self, broker):
        self._frames = Inbox("the STOMP connection")
        self._connection = Connection12(
            [(HOST, broker.ports["stomp"])],
            try_loopback_connect=False,
            vhost="/",
            auto_decode=False,
        )
        self._connection.set_listener("inbox", self)
        self._connection.connect(USER, PASSWORD)
        self._expect("CONNECTED")

    def format_address(self, key):
        return f"/topic/{key}"

    def subscribe(self, pattern):
        self._connection.subscribe(
            self.format_address(pattern),
            id=uuid.uuid4().hex,
            ack="client-individual",
            receipt="subscribe",
        )
        self._expect("RECEIPT")

    def publish(self, key, body, properties=RELIABLE_PROPERTIES):
        self._connection.send(self.format_address(key), body, headers=properties, receipt="send")
        self._expect("RECEIPT")

    def receive(self):
        frame = self._expect("MESSAGE")
        self._connection.ack(frame.headers["ack"])
        return Delivery(frame.headers["destination"], frame.body, frame.headers)

    def close(self):
        if self._connection.is_connected():
            self._connection.disconnect()

    def on_message(self, frame):
        self._frames.put(frame)

    on_connected = on_receipt = on_message

    def on_error(self, frame):
        self._frames.close(f"the broker sent ERROR {frame.headers} {frame.body}")

    def on_disconnected(self):
        self._frames.close("the connection closed")

    def _expect(self, command):
        return self._frames.take(f"a {command} frame", lambda frame: frame.cmd == command)
