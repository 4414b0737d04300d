"""Moves tensors and KV caches between processes: any memory, any peer, one endpoint.

with sennit.Endpoint() as endpoint:
    peer = endpoint.connect(address)  # The other process's endpoint.address.
    peer.send(array, tag=7).wait()
    region = endpoint.register(tensor)  # Keep it: peers can use region.handle until it goes.
    peer.attach(handle).read(array).wait()  # The handle of the other process's region.
"""

from ._errors import (
    ArgumentError,
    CancelledError,
    Error,
    OutOfRangeError,
    PeerLostError,
    RegionError,
    TimedOutError,
    TruncatedError,
    UnreachableError,
)
from ._native import Endpoint, Peer, Region, Remote, Request, Status, Transfer, wait_all, wait_any
from ._native import version as __version__
from ._records import Layout, Path, Pending, Statistics, Totals, Unreceived

__all__ = [
    "ArgumentError",
    "CancelledError",
    "Endpoint",
    "Error",
    "Layout",
    "OutOfRangeError",
    "Path",
    "Peer",
    "PeerLostError",
    "Pending",
    "Region",
    "RegionError",
    "Remote",
    "Request",
    "Statistics",
    "Status",
    "TimedOutError",
    "Totals",
    "Transfer",
    "TruncatedError",
    "UnreachableError",
    "Unreceived",
    "__version__",
    "wait_all",
    "wait_any",
]

# Tracebacks and help() then show the names that programs use.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
