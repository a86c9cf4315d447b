from dataclasses import dataclass


@dataclass
class Delivery:
    """A received message, with its address and properties in its protocol's syntax."""

    address: str
    body: bytes
    properties: dict
