"""What it takes to keep a PyTorch tensor's memory in place. src/storage_hold.cpp counts the holds."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ._errors import ArgumentError


class Storage(NamedTuple):
    storage: Any
    resizable: int  # The address of the flag without which PyTorch's own code refuses to resize it.
    overrides: dict[str, Callable[..., NoReturn]]  # For its methods that would move it all the same.


def _refuse(*_arguments: object, **_options: object) -> NoReturn:
    raise BufferError(
        "Sennit is using this tensor's memory, so it cannot be freed, resized or moved to shared memory. "
        "Wait for its requests, close its regions and drop its prepared transfers first, or call "
        "share_memory_() before giving it to Sennit."
    )


_RESIZES = dict.fromkeys(("resize_", "_resize_with_addr_", "_swap_data_ptr_"), _refuse)
_SHARED_BY_DESCRIPTOR = {**_RESIZES, "_share_filename_cpu_": _refuse}
_SHARED_BY_NAME = {**_RESIZES, "_share_fd_cpu_": _refuse}
_PRIVATE = _SHARED_BY_DESCRIPTOR | _SHARED_BY_NAME


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _overrides(storage: Any) -> dict[str, Callable[..., NoReturn]]:
    """Sharing a storage again in the way that it is shared already moves nothing, and stays allowed."""
    if not storage.is_shared():
        return _PRIVATE
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return _SHARED_BY_NAME
    return _SHARED_BY_DESCRIPTOR


@functools.cache
def _flag_offset() -> int:
    """PyTorch clears the flag for Tensor.numpy(), but only for good, and only in host memory.

    So the flag is looked for in a storage of our own, where it follows the size, and is tried out there.
    """
    torch = sys.modules["torch"]
    size = 12345
    trial = torch.UntypedStorage(size, device="cpu")
    words = range(trial._cdata, trial._cdata + 80, 8)
    size_at = next((word for word in words if ctypes.c_int64.from_address(word).value == size), None)
    for address in range(size_at + 8, size_at + 12) if size_at else ():
        flag = ctypes.c_uint8.from_address(address)
        if flag.value != 1:
            continue
        flag.value = 0
        try:
            trial.resize_(size)
        except RuntimeError:
            return int(address - trial._cdata)
        finally:
            flag.value = 1
    raise ArgumentError(
        f"Sennit cannot stop PyTorch {torch.__version__} from freeing a tensor that is in use. Upgrade "
        "Sennit, or pass tensor.numpy()."
    )


def _end_of(tensor: Any) -> int:
    """How many bytes of its storage a tensor needs."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((tensor.storage_offset() + span) * tensor.element_size())


def storage_of(array: Any) -> Storage | None:
    """None if there is nothing to hold."""
    if not is_tensor(array) or array.numel() == 0:
        return None
    try:
        storage = array.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:
        address = 0
    if address == 0 or storage.nbytes() < _end_of(array):
        raise ArgumentError(
            f"this {type(array).__name__} has no memory of its own, or its storage has been freed or shrunk. "
            "Pass a dense tensor that holds its data, such as to_local() of a DTensor."
        )
    overrides = _overrides(storage) if array.is_cpu else _RESIZES
    return Storage(storage, storage._cdata + _flag_offset(), overrides)
