"""The tensors of a dict or list: their names, and how each lies in memory."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ._errors import ArgumentError, Error
from ._native import _Views

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
# The formats of the struct module, and the type strings of the array interfaces, in this host's byte order.
_FORMAT_KINDS = {
    r"[bhilqn]|i\d+": "int",
    r"[BHILQNc]|u\d+": "uint",
    r"[efd]|f\d+": "float",
    r"Z[fd]|c\d+": "complex",
    r"\?|b1": "bool",
}


class Entry(NamedTuple):
    """One tensor, which is one run of bytes."""

    region: int  # Its place in a handle; 0 for a tensor of this process.
    start: int  # Its offset there, or its address.
    size: int
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...]  # The axes that are longer than 1, outermost first.


def flatten(tensors: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Names are keys and positions, joined by dots where containers nest."""
    for key, value in tensors.items() if hasattr(tensors, "items") else enumerate(tensors):
        if isinstance(value, dict | list | tuple | Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _dtype_of(array: Any, code: str | int | None, item_size: int) -> str:
    """The same name whichever library the array is from."""
    if hasattr(array, "dtype"):
        return str(array.dtype).removeprefix("torch.")
    if isinstance(code, int):
        kind = _DLPACK_KINDS.get(code, f"dlpack{code}_")
    else:
        plain = str(code).lstrip("@=<|")
        kind = next((kind for formats, kind in _FORMAT_KINDS.items() if re.fullmatch(formats, plain)), "")
    return "bool" if kind == "bool" else f"{kind}{8 * item_size}" if kind else str(code)


def _order_of(shape: tuple[int, ...], strides: tuple[int, ...] | None, item_size: int) -> tuple[int, ...]:
    order = [axis for axis, length in enumerate(shape) if length > 1]
    if strides is None or math.prod(shape) == 0:
        return tuple(order)
    order.sort(key=strides.__getitem__, reverse=True)
    for axis in reversed(order):
        if strides[axis] != item_size:
            raise ArgumentError(
                "its elements have gaps or repeat, as in a slice or an expanded view. Pass a contiguous "
                "copy, or the tensor that it is a view of."
            )
        item_size *= shape[axis]
    return tuple(order)


def hold(views: _Views, name: str, array: Any) -> tuple[Entry, bool]:
    """Adds an array to those that `views` keeps in place. Also says whether it is read-only."""
    try:
        address, size, read_only, shape, strides, item_size, code = views.add(array)
        if shape is None:
            interface = array.__cuda_array_interface__
            shape, strides, code = tuple(interface["shape"]), interface.get("strides"), interface["typestr"]
            item_size = size // (math.prod(shape) or 1) or int(re.sub(r"\D", "", str(code)))
        order = _order_of(shape, strides, item_size)
    except (Error, TypeError) as error:
        error.args = (f"tensor {name!r}: {error}",)
        raise
    except (BufferError, RuntimeError) as error:  # Its library would not export it.
        raise ArgumentError(f"tensor {name!r}: {error}") from error
    return Entry(0, address, size, _dtype_of(array, code, item_size), shape, order), read_only
