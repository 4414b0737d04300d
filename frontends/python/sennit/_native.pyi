from collections.abc import Generator, Iterable
from typing import Any, Protocol, SupportsIndex, TypeAlias

from typing_extensions import Buffer, Self

from ._records import Path, Statistics

class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

_Memory: TypeAlias = Buffer | _DLPack | _CudaArray
_Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

version: str

class Status:
    """What a request did."""

    @property
    def size(self) -> int:
        """The bytes that moved."""
    @property
    def tag(self) -> int: ...
    @property
    def source(self) -> Peer | Any:
        """The sender of a message or notification; None for any other request."""
    @property
    def data(self) -> bytes:
        """A notification, or a message that was received without a buffer."""
    @property
    def value(self) -> int:
        """What an atomic found, as an unsigned 64-bit number."""

class Request:
    """An operation in flight, which keeps its buffer alive. Dropping it ends only a receive."""

    def wait(self, timeout: float | None = None) -> Status:
        """Sleeps until it ends, and raises if it failed. After TimedOutError it is still open."""
    def done(self) -> bool:
        """Whether it has ended, in success or failure."""
    def cancel(self) -> None:
        """Ends a read or write now, and anything else if no message is lost. wait() tells the outcome."""
    def __await__(self) -> Generator[Any, None, Status]: ...
    def send(self, value: None) -> Any:
        """With throw and close, lets asyncio run a request as a task."""
    def throw(self, error: Any, /) -> Any: ...
    def close(self) -> None: ...
    def _abandon(self) -> None: ...
    def _enqueue(self) -> int: ...

class Region:
    """Memory that peers can read and write, until it is closed or dropped."""

    @property
    def handle(self) -> bytes:
        """What a peer passes to attach()."""
    @property
    def size(self) -> int: ...
    def numpy(self, dtype: Any = "uint8", shape: int | tuple[int, ...] = -1) -> Any:
        """Views memory from allocate() as a NumPy array, which keeps the region alive."""
    def tensor(self, dtype: Any = None, shape: int | tuple[int, ...] = -1) -> Any:
        """Views memory from allocate() as a PyTorch tensor, which keeps the region alive."""
    def close(self) -> None:
        """Peers' transfers fail from here on. Views stay valid."""
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class Transfer:
    """A read or write whose blocks have been checked and merged once."""

    def post(self, *, notify: Buffer | None = None) -> Request: ...
    @property
    def size(self) -> int:
        """The bytes that each post moves."""
    @property
    def blocks(self) -> int:
        """How many blocks of the remote region are left after neighbours were merged."""

class Remote:
    """A peer's region. Offsets and sizes count bytes; `sizes` is one for each block, or one for all."""

    def read(
        self,
        local: _Memory,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
        notify: Buffer | None = None,
    ) -> Request:
        """Copies blocks into `local`. The peer gets `notify` once all have been read."""
    def write(
        self,
        local: _Memory,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
        notify: Buffer | None = None,
    ) -> Request:
        """Copies blocks from `local`. The peer gets `notify` once all are visible to it."""
    def prepare_read(
        self,
        local: _Memory,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
    ) -> Transfer: ...
    def prepare_write(
        self,
        local: _Memory,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
    ) -> Transfer: ...
    def fetch_add(self, offset: SupportsIndex, amount: SupportsIndex) -> Request:
        """Atomically adds to the 64-bit word at a multiple of 8. Status.value is its old value."""
    def exchange(self, offset: SupportsIndex, value: SupportsIndex) -> Request: ...
    def compare_exchange(
        self, offset: SupportsIndex, expected: SupportsIndex, value: SupportsIndex
    ) -> Request: ...
    @property
    def size(self) -> int: ...
    @property
    def mapped(self) -> bool:
        """Whether a transfer of host memory is one plain copy, with no help from the peer."""

class Peer:
    """One life of another endpoint. Once it is lost it stays lost; connect again to reach its successor."""

    def send(self, buffer: _Memory, tag: SupportsIndex = 0) -> Request:
        """Done when the buffer may be used again, and the message will arrive however this process ends."""
    def recv(
        self, buffer: _Memory | None = None, tag: SupportsIndex | None = None, *, ignore: SupportsIndex = 0
    ) -> Request:
        """Like Endpoint.recv, from this peer only. It fails if the peer is lost."""
    def notify(self, data: Buffer) -> Request:
        """Sends a notification that follows no transfer."""
    def notification(self) -> Request:
        """Like Endpoint.notification, from this peer only. It fails if the peer is lost."""
    def attach(self, handle: Buffer, timeout: float | None = None) -> Remote:
        """Takes the handle of one of the peer's regions, and maps the region if it can."""
    def close(self) -> None:
        """Ends the connection, cancels the requests that name the peer, and drops its messages."""
    @property
    def name(self) -> str:
        """The name that its endpoint was opened with."""
    @property
    def alive(self) -> bool: ...
    @property
    def path(self) -> Path: ...
    @property
    def statistics(self) -> Statistics: ...

class Endpoint:
    """A process's door to its peers. Any thread may use it, and it serves peers while none does."""

    def __init__(
        self, *, listen: int | str | None = None, name: str = "", synchronize: bool = True, **settings: object
    ) -> None:
        """`listen` is a port or "HOST:PORT". The settings are those of `sennit info`, such as links="tcp"."""
    @property
    def address(self) -> str:
        """A short text that lets its holder connect, so keep it as private as the data."""
    @property
    def port(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def peers(self) -> list[Peer]:
        """Those that are connected now, whichever end asked."""
    def connect(self, address: str, timeout: float | None = None) -> Peer:
        """Takes an endpoint's address or "HOST:PORT", and waits until the peer has been reached."""
    def recv(
        self, buffer: _Memory | None = None, tag: SupportsIndex | None = None, *, ignore: SupportsIndex = 0
    ) -> Request:
        """Receives from any peer. With no buffer it takes any size into Status.data; with no tag, any tag."""
    def notification(self) -> Request:
        """Receives the next notification into Status.data."""
    def register(self, buffer: _Memory, *, read_only: bool = False) -> Region: ...
    def allocate(self, nbytes: SupportsIndex, *, device: object = "cpu") -> Region:
        """Host memory starts as zeros, and peers on this host map it. A device is "cuda:N" or "rocm:N"."""
    def close(self) -> None:
        """Cancels open requests, closes the regions, and lets sends whose requests were dropped leave."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def _descriptor(self) -> int: ...
    def _poll(self) -> list[int]: ...
    def _arm(self) -> bool: ...
