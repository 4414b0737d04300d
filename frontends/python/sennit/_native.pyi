from asyncio import AbstractEventLoop
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextvars import Context
from typing import Any, Generic, Protocol, SupportsIndex, TypeAlias

from typing_extensions import Buffer, Self, TypeVar

from ._errors import Error
from ._records import Layout, Path, Pending, Statistics, Totals, Unreceived

class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

_Memory: TypeAlias = Buffer | _DLPack | _CudaArray
_Tensors: TypeAlias = _Memory | Mapping[Any, _Tensors] | Sequence[_Tensors]
_Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
_Result = TypeVar("_Result", covariant=True, default=Status)
_AnyRequest = TypeVar("_AnyRequest", bound=Request[Any])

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
    @property
    def duration(self) -> float:
        """Seconds from the post to the end, however late the program looked."""

class Request(Generic[_Result]):
    """An operation in flight, which keeps its buffer alive. A send or transfer goes on if it is dropped."""

    def wait(self, timeout: float | None = None) -> _Result:
        """Sleeps until it ends, and raises if it failed. After TimedOutError it is still open."""
    def done(self) -> bool:
        """Whether it has ended, in success or failure."""
    def cancel(self, msg: object = ...) -> bool:
        """Ends a read or write now, and anything else if no message is lost. wait() tells the outcome.

        Once asyncio has taken the request as a future, this is the cancel of its await.
        """
    def __await__(self) -> Generator[Any, None, _Result]: ...
    def result(self) -> _Result:
        """With the next five, as in asyncio.Future."""
    def exception(self) -> BaseException | None: ...
    def cancelled(self) -> bool: ...
    def add_done_callback(
        self, function: Callable[[Self], object], /, *, context: Context | None = None
    ) -> None: ...
    def remove_done_callback(self, function: Callable[[Self], object], /) -> int: ...
    def get_loop(self) -> AbstractEventLoop: ...
    def _make_cancelled_error(self) -> BaseException: ...
    def _test(self) -> int: ...
    def _abandon(self) -> None: ...
    def _enqueue(self) -> None: ...
    def _dequeue(self) -> None: ...
    _asyncio_future_blocking: bool | None
    _announced: bool
    _cancel_message: object
    _cancelled_as: type[BaseException] | None
    _endpoint: Endpoint
    _is_future: bool
    _key: int

def wait_all(requests: Iterable[Request[_Result]], timeout: float | None = None) -> list[_Result]:
    """Waits until all have ended, and gives their results or raises the error of the first that failed."""

def wait_any(requests: Iterable[_AnyRequest], timeout: float | None = None) -> _AnyRequest:
    """Gives one of an endpoint's requests that has ended, in success or failure. Its wait() tells which."""

class _Views:
    def add(
        self, array: object
    ) -> tuple[int, int, bool, tuple[int, ...] | None, tuple[int, ...] | None, int, str | int | None]: ...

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

    def post(self, *, notify: Buffer | None = None, notify_tag: SupportsIndex = 0) -> Request: ...
    @property
    def size(self) -> int:
        """The bytes that each post moves."""
    @property
    def blocks(self) -> int:
        """How many blocks of the remote region are left after neighbours were merged."""

class Remote:
    """A peer's region. Offsets and sizes count bytes; `sizes` is one for each block, or one for all.

    A dict or list moves by name, whole or as the same pages of every tensor. With `partial` it may leave out
    tensors that the peer has.
    """

    def read(
        self,
        local: _Tensors,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
        local_pages: _Integers | None = None,
        remote_pages: _Integers | None = None,
        page_size: SupportsIndex | None = None,
        partial: bool = False,
        notify: Buffer | None = None,
        notify_tag: SupportsIndex = 0,
    ) -> Request:
        """Copies blocks into `local`. The peer gets `notify` once all have been read."""
    def write(
        self,
        local: _Tensors,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
        local_pages: _Integers | None = None,
        remote_pages: _Integers | None = None,
        page_size: SupportsIndex | None = None,
        partial: bool = False,
        notify: Buffer | None = None,
        notify_tag: SupportsIndex = 0,
    ) -> Request:
        """Copies blocks from `local`. The peer gets `notify` once all are visible to it."""
    def prepare_read(
        self,
        local: _Tensors,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
        local_pages: _Integers | None = None,
        remote_pages: _Integers | None = None,
        page_size: SupportsIndex | None = None,
        partial: bool = False,
    ) -> Transfer: ...
    def prepare_write(
        self,
        local: _Tensors,
        *,
        local_offsets: _Integers = 0,
        remote_offsets: _Integers = 0,
        sizes: _Integers | None = None,
        local_pages: _Integers | None = None,
        remote_pages: _Integers | None = None,
        page_size: SupportsIndex | None = None,
        partial: bool = False,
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
    @property
    def layout(self) -> dict[str, Layout]:
        """The tensors by name. Empty if the peer registered one buffer."""

class Peer:
    """One life of another endpoint. Once it is lost it stays lost; connect again to reach its successor."""

    def send(self, buffer: _Memory, tag: SupportsIndex = 0) -> Request:
        """Done when the buffer may be used again, and the message will arrive however this process ends."""
    def recv(
        self, buffer: _Memory | None = None, tag: SupportsIndex | None = None, *, ignore: SupportsIndex = 0
    ) -> Request:
        """Like Endpoint.recv, from this peer only. It fails if the peer is lost."""
    def notify(self, data: Buffer, tag: SupportsIndex = 0) -> Request:
        """Sends a notification that follows no transfer."""
    def notification(self, tag: SupportsIndex | None = None, *, ignore: SupportsIndex = 0) -> Request:
        """Like Endpoint.notification, from this peer only. It fails if the peer is lost."""
    def attach(self, handle: Buffer, timeout: float | None = None) -> Remote:
        """Takes the handle of one of the peer's regions, and maps the region if it can."""
    def close(self) -> None:
        """Ends the connection, cancels the requests that name the peer, and drops its messages."""
    def lost(self) -> Request[Error]:
        """Ends when the peer does. Its result is the error that says why."""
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
    def name(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    @property
    def peers(self) -> list[Peer]:
        """Those that are connected now, whichever end asked."""
    def connect(self, address: str, timeout: float | None = None) -> Peer:
        """Takes an endpoint's address or "HOST:PORT", and waits until the peer has been reached."""
    def connect_async(self, address: str, timeout: float | None = None) -> Request[Peer]:
        """The same as a request."""
    def accept(self) -> Request[Peer]:
        """The next peer that has connected to this endpoint, before or after the call."""
    def recv(
        self, buffer: _Memory | None = None, tag: SupportsIndex | None = None, *, ignore: SupportsIndex = 0
    ) -> Request:
        """Receives from any peer. With no buffer it takes any size into Status.data; with no tag, any tag."""
    def notification(self, tag: SupportsIndex | None = None, *, ignore: SupportsIndex = 0) -> Request:
        """Receives the next notification into Status.data; with no tag, one of any tag."""
    def register(self, buffer: _Tensors, *, read_only: bool = False) -> Region:
        """Takes one buffer, or a dict or list of them."""
    def allocate(self, nbytes: SupportsIndex, *, device: object = "cpu", read_only: bool = False) -> Region:
        """Host memory starts as zeros, and peers on this host map it. A device is "cuda:N" or "rocm:N"."""
    def pending(self) -> list[Pending]:
        """The requests that are open, oldest first."""
    def unreceived(self) -> list[Unreceived]:
        """The messages and notifications that wait for a receive, oldest first."""
    @property
    def statistics(self) -> Totals: ...
    def close(self) -> None:
        """Cancels open requests, closes the regions, and lets sends whose requests were dropped leave."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def _descriptor(self) -> int: ...
    def _poll(self) -> list[int]: ...
    def _arm(self) -> bool: ...
