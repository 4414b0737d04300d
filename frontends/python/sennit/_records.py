"""The plain values that go in and out of an endpoint."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ._native import Peer


@dataclass(frozen=True)
class Path:
    """How a peer is reached."""

    link: str
    """One of "self", "shm", "ofi" and "tcp"."""
    reason: str
    """Why that link."""
    staging: str
    """Why device memory last went through host memory; empty if it never has."""
    encrypted: bool
    """Whether all that passes between the two is encrypted."""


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


@dataclass(frozen=True)
class Totals(Statistics):
    """The same over every peer that an endpoint has had."""

    peers_met: int
    peers_lost: int
    """Those that died or were cut off, and not those that either end closed."""
    errors: dict[str, int]
    """The requests that have failed, by Error.code. Cancelled ones do not count."""


@dataclass(frozen=True)
class Pending:
    """A request that is still open."""

    kind: str
    """Such as "send", "receive" or "read"."""
    peer: "Peer | None"
    tag: int | None
    """None for a receive that takes any."""
    size: int
    moved: int
    waits_for: str
    age: float
    """Seconds since its post."""


@dataclass(frozen=True)
class Unreceived:
    """A message or notification that has come, and that no receive has asked for."""

    kind: str
    """One of "message" and "notification"."""
    source: "Peer"
    tag: int
    size: int


class Layout(NamedTuple):
    """One tensor of a peer's dict or list."""

    dtype: str
    """As NumPy and PyTorch name it, such as "bfloat16"."""
    shape: tuple[int, ...]


def setting_text(value: object) -> str:
    """A setting as its FI_SENNIT_* variable would hold it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)
