"""The exceptions. Each also derives from the built-in one that a caller would expect."""


class Error(Exception):
    """Any failure of Sennit's. `code` is the name of the C++ API's Errc, such as "peer_lost"."""

    code: str = "system"


class PeerLostError(Error, ConnectionError):
    """The peer died, closed its endpoint or was cut off."""

    code = "peer_lost"


class UnreachableError(Error, ConnectionError):
    """No connection to the peer could be made."""

    code = "unreachable"


class TimedOutError(Error, TimeoutError):
    """The time given to a wait ran out. A request stays open."""

    code = "timed_out"


class CancelledError(Error):
    """The request was cancelled, or its endpoint was closed."""

    code = "canceled"


class TruncatedError(Error):
    """The message was longer than the buffer, which holds its start."""

    code = "truncated"


class RegionError(Error):
    """The remote region is closed, belongs to another endpoint, or is read-only."""

    code = "bad_key"


class ArgumentError(Error, ValueError):
    """A buffer, address or setting cannot be used. Nothing has moved."""

    code = "invalid_argument"


class OutOfRangeError(ArgumentError, IndexError):
    """A block is not inside its buffer or region. Nothing has moved."""

    code = "out_of_range"


# In the order of Errc's values, which never change.
_KINDS: list[tuple[str, type[Error]]] = [
    ("ok", Error),
    ("again", Error),
    ("invalid_argument", ArgumentError),
    ("truncated", TruncatedError),
    ("canceled", CancelledError),
    ("no_message", Error),
    ("unreachable", UnreachableError),
    ("peer_lost", PeerLostError),
    ("protocol", PeerLostError),
    ("version", Error),
    ("bad_key", RegionError),
    ("out_of_range", OutOfRangeError),
    ("denied", RegionError),
    ("key_in_use", Error),
    ("too_large", Error),
    ("exhausted", Error),
    ("device", Error),
    ("unsupported", Error),
    ("timed_out", TimedOutError),
    ("system", Error),
    ("address_in_use", Error),
]


def _kind_of(number: int) -> tuple[str, type[Error]]:
    return _KINDS[number] if number < len(_KINDS) else (Error.code, Error)


def code_of(number: int) -> str:
    return _kind_of(number)[0]


def make(number: int, text: str) -> Error:
    code, kind = _kind_of(number)
    error = kind(text)
    error.code = code
    return error
