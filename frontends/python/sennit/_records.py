"""The plain values that go in and out of an endpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Path:
    """How a peer is reached."""

    link: str
    """One of "self", "shm", "ofi" and "tcp"."""
    reason: str
    """Why that link."""
    staging: str
    """Why device memory last went through host memory; empty if it never has."""


@dataclass(frozen=True)
class Statistics:
    """What has passed between an endpoint and one peer. Reads, writes and atomics count as messages."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    direct_bytes: int
    """Those of both directions that took a single copy, or a NIC's DMA."""
    device_direct_bytes: int
    """Those that left or reached device memory at this end with no stop in host memory."""
    device_staged_bytes: int


def setting_text(value: object) -> str:
    """A setting as its FI_SENNIT_* variable would hold it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)
