"""Many tensors behind one handle: what the handle holds, and which bytes move for a dict or list.

docs/wire.md has the handle's format.
"""

import array
import bisect
import difflib
import json
import math
import weakref
import zlib
from typing import Any, NamedTuple

from ._errors import ArgumentError, OutOfRangeError, make
from ._layouts import Entry, flatten, hold
from ._native import _Views
from ._records import Layout

_MAGIC, _VERSION = b"SennitT", 1
_WRONG_VERSION = 9  # Of sennit_status.
_LONGEST_TABLE = 1 << 28
_MOST_KEPT_MATCHES = 16


class LocalTensors:
    """A dict or list of this process, whose memory stays in place for as long as this lives."""

    def __init__(self, tensors: Any) -> None:
        self.views = _Views()
        self.entries: dict[str, Entry] = {}
        self.read_only: str | None = None  # The first such tensor.
        for name, tensor in flatten(tensors):
            if name in self.entries:
                raise ArgumentError(f"two tensors have the name {name!r}. Rename one.")
            self.entries[name], read_only = hold(self.views, name, tensor)
            if read_only and self.read_only is None:
                self.read_only = name

    def __len__(self) -> int:
        return len(self.entries)

    def require_writable(self, remedy: str) -> None:
        if self.read_only is not None:
            raise ArgumentError(f"tensor {self.read_only!r} is read-only. {remedy}")

    def spans(self, read_only: bool) -> list[tuple[int, int]]:
        """The address and size of each region, at least one. Tensors that share bytes share a region."""
        if not read_only:
            self.require_writable("Pass read_only=True to let peers only read it.")
        spans: list[tuple[int, int]] = []
        for start, size in sorted((entry.start, entry.size) for entry in self.entries.values() if entry.size):
            if spans and start < sum(spans[-1]):
                first, length = spans[-1]
                spans[-1] = first, max(length, start + size - first)
            else:
                spans.append((start, size))
        return spans or [(0, 0)]

    def handle(self, spans: list[tuple[int, int]], handles: list[bytes]) -> bytes:
        starts = [start for start, _ in spans]
        tensors = {}
        for name, entry in self.entries.items():
            region = bisect.bisect_right(starts, entry.start) - 1 if entry.size else 0
            tensors[name] = region, entry.start - starts[region] if entry.size else 0, *entry[2:]
        table = {"regions": [handle.hex() for handle in handles], "tensors": tensors}
        return _MAGIC + bytes([_VERSION]) + zlib.compress(json.dumps(table, separators=(",", ":")).encode())


class _Pair(NamedTuple):
    name: str
    local: Entry
    remote: Entry


class _Match(NamedTuple):
    rows: bytes  # For each run of bytes: its local address and size, and its remote region and offset.
    least_local: tuple[int, str]  # The size and name of the smallest tensor at each end.
    least_remote: tuple[int, str]


class RemoteTensors:
    """A peer's dict or list, as its handle describes it."""

    def __init__(self, table: Any) -> None:
        self.handles = [bytes.fromhex(handle) for handle in table["regions"]]
        self.entries: dict[str, Entry] = {}
        for name, (region, start, size, dtype, shape, order) in table["tensors"].items():
            numbers = region, start, size, *shape, *order
            if not all(isinstance(number, int) and 0 <= number < 1 << 62 for number in numbers):
                raise ValueError(name)
            if region >= len(self.handles) or any(axis >= len(shape) for axis in order):
                raise ValueError(name)
            self.entries[name] = Entry(region, start, size, str(dtype), tuple(shape), tuple(order))
        if not self.handles:
            raise ValueError("no region")
        # So that a registered dict or list is checked once, and not at every transfer.
        self.matches = weakref.WeakKeyDictionary[LocalTensors, dict[tuple[bool, bool, int], _Match]]()

    def __len__(self) -> int:
        return len(self.entries)

    def layout(self) -> dict[str, Layout]:
        return {name: Layout(entry.dtype, entry.shape) for name, entry in self.entries.items()}

    def rows(
        self,
        local: LocalTensors,
        writes: bool,
        partial: bool,
        page_size: int,
        last_local_page: int | None,
        last_remote_page: int | None,
    ) -> bytes:
        """Raises unless the two ends fit. With a page size of 0, whole tensors move."""
        known = self.matches.setdefault(local, {})
        match = known.get((writes, partial, page_size))
        if match is None:
            if len(known) >= _MOST_KEPT_MATCHES:
                known.clear()
            match = known[writes, partial, page_size] = self._match(local, writes, partial, page_size)
        if match.rows:
            _check_page(last_local_page, page_size, "local", *match.least_local)
            _check_page(last_remote_page, page_size, "remote", *match.least_remote)
        return match.rows

    def _match(self, local: LocalTensors, writes: bool, partial: bool, page_size: int) -> _Match:
        if not writes:
            local.require_writable("Pass a writable array.")
        pairs = _pair_up(local.entries, self.entries, partial)
        for pair in pairs:
            _check_fit(pair, page_size)
        return _Match(
            _rows_of(pairs, writes, page_size),
            min(((pair.local.size, pair.name) for pair in pairs), default=(0, "")),
            min(((pair.remote.size, pair.name) for pair in pairs), default=(0, "")),
        )


def read_handle(handle: bytes) -> RemoteTensors | None:
    """None if it is not that of a dict or list."""
    if not handle.startswith(_MAGIC) or len(handle) == len(_MAGIC):
        return None
    if (version := handle[len(_MAGIC)]) != _VERSION:
        raise make(
            _WRONG_VERSION,
            f"this handle has format version {version}, and this Sennit reads version {_VERSION}. Run the "
            "same release at both ends.",
        )
    try:
        stream = zlib.decompressobj()
        text = stream.decompress(handle[len(_MAGIC) + 1 :], _LONGEST_TABLE)
        if not stream.eof or stream.unused_data:
            raise ValueError("wrong length")
        return RemoteTensors(json.loads(text))
    except (zlib.error, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ArgumentError(
            f"these {len(handle)} bytes are not a whole handle. Pass all of its bytes, unchanged."
        ) from None


def _unpaired(entries: dict[str, Entry], others: dict[str, Entry]) -> list[str]:
    """The names that the other end lacks, except for second names of tensors that it has."""
    lone = [name for name in entries if name not in others]
    paired = {entry[:3] for name, entry in entries.items() if name in others and entry.size} if lone else ()
    return [name for name in lone if entries[name][:3] not in paired]


def _naming(names: list[str]) -> str:
    return repr(names[0]) + (f" (nor {len(names) - 1} more)" if len(names) > 1 else "")


def _pair_up(local: dict[str, Entry], remote: dict[str, Entry], partial: bool) -> list[_Pair]:
    if extra := _unpaired(local, remote):
        nearest = difflib.get_close_matches(extra[0], [name for name in remote if name not in local], 1)
        hint = f" It has {nearest[0]!r}." if nearest else ""
        raise ArgumentError(f"the peer has no tensor {_naming(extra)}.{hint} Use the names of remote.layout.")
    if not partial and (missing := _unpaired(remote, local)):
        raise ArgumentError(
            f"this end has no tensor {_naming(missing)}, which the peer has. Add it, or pass partial=True."
        )
    return [_Pair(name, entry, remote[name]) for name, entry in local.items() if name in remote]


def _differ_in_page_count(local: Entry, remote: Entry, page_size: int) -> bool:
    """Whether one axis alone differs, and spans whole pages at both ends."""
    if len(local.shape) != len(remote.shape) or not local.size or not remote.size:
        return False
    axes = [axis for axis in range(len(local.shape)) if local.shape[axis] != remote.shape[axis]]
    longer = local if local.shape[axes[0]] > remote.shape[axes[0]] else remote
    if len(axes) > 1 or axes[0] not in longer.order:
        return False
    runs = math.prod(longer.shape[axis] for axis in longer.order[: longer.order.index(axes[0])])
    return all(entry.size % (runs * page_size) == 0 for entry in (local, remote))


def _check_fit(pair: _Pair, page_size: int) -> None:
    name, local, remote = pair
    if local.dtype != remote.dtype:
        raise ArgumentError(
            f"tensor {name!r} is {local.dtype} here and {remote.dtype} at the peer. Convert one of them."
        )
    if local.shape != remote.shape and not (page_size and _differ_in_page_count(local, remote, page_size)):
        raise ArgumentError(
            f"tensor {name!r} has the shape {local.shape} here and {remote.shape} at the peer."
            + (" Only the number of pages may differ." if page_size else "")
        )
    if local.order == remote.order or not local.size:
        return
    common = set(local.order) & set(remote.order)
    if [axis for axis in local.order if axis in common] != [axis for axis in remote.order if axis in common]:
        raise ArgumentError(
            f"tensor {name!r} is transposed in memory: its axes lie in the order {local.order} here and "
            f"{remote.order} at the peer. Make it contiguous at both ends."
        )


def _check_page(page: int | None, page_size: int, end: str, size: int, name: str) -> None:
    if page is not None and page >= size // page_size:
        raise OutOfRangeError(
            f"page {page - (page >> 63 << 64)} is not inside the {end} tensor {name!r}, which has "
            f"{size // page_size} pages of {page_size} bytes"
        )


def _rows_of(pairs: list[_Pair], writes: bool, page_size: int) -> bytes:
    """Bytes that several names share move once."""

    def sink_of(pair: _Pair) -> Entry:
        return pair.remote if writes else pair.local

    def shift_of(pair: _Pair) -> tuple[int, int]:
        return pair.remote.region, pair.remote.start - pair.local.start

    rows = array.array("Q")
    last, end = None, 0  # The pair that reaches furthest in this region of the sink, and how far.
    for pair in sorted(pairs, key=lambda pair: sink_of(pair)[:2]):
        sink = sink_of(pair)
        # Tensors that share only some of their pages are left to the library's check.
        reach = 1 if page_size else pair.local.size
        shared = end - sink.start if last is not None and sink_of(last).region == sink.region else 0
        if last is not None and shared > 0 and reach > 0 and shift_of(last) != shift_of(pair):
            raise ArgumentError(
                f"tensors {last.name!r} and {pair.name!r} share memory {'at the peer' if writes else 'here'} "
                f"but not {'here' if writes else 'at the peer'}, so it would get two values. Tie them at "
                "both ends, or leave one out."
            )
        skip = max(shared, 0)
        if skip < reach:
            local, remote = pair.local, pair.remote
            rows.extend((local.start + skip, local.size - skip, remote.region, remote.start + skip))
            last, end = pair, sink.start + reach
    return rows.tobytes()
