"""Arrays that are not plain buffers: finding their memory, waiting for their stream, and making views.

It imports NumPy and PyTorch only for a caller who asks for their types.
"""

import contextlib
import ctypes
import functools
import math
import re
import sys
from typing import Any, NamedTuple

from ._errors import ArgumentError, Error

# DLPack's device types: the CPU and pinned host memory, then CUDA, ROCm and CUDA's managed memory.
_HOST = (1, 3, 11)
_CUDA, _ROCM, _MANAGED = 2, 10, 13
_NO_STREAM = -1
_CUDA_LEGACY_STREAM = 1


class Device(NamedTuple):
    kind: int  # The C++ API's MemoryKind.
    ordinal: int


def parse_device(device: object) -> Device:
    found = re.fullmatch(r"(cpu|cuda|rocm)(?::(\d{1,4}))?", str(device))
    if not found:
        raise ArgumentError(f"there is no device {str(device)!r}. Give 'cpu', 'cuda:N' or 'rocm:N'.")
    return Device(("cpu", "cuda", "rocm").index(found[1]), int(found[2] or 0))


def _is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def describe(array: Any) -> object:
    """A DLPack capsule, or the address, size, whether it is read-only and whether it is contiguous."""
    if _is_tensor(array):
        if array.is_neg() or array.is_conj():
            raise ArgumentError("this tensor is a lazy view. Call resolve_conj() and resolve_neg() first.")
        # PyTorch exports only tensors of the current device.
        with sys.modules["torch"].cuda.device(array.device) if array.is_cuda else contextlib.nullcontext():
            return _export(array.detach())
    if hasattr(array, "__cuda_array_interface__"):
        return _describe_interface(array.__cuda_array_interface__)
    return _export(array)


def _export(array: Any) -> object:
    if not hasattr(array, "__dlpack__"):
        remedy = " Encode it first." if isinstance(array, str) else ""
        raise TypeError(
            f"{type(array).__name__} is not a buffer: it has none of the buffer protocol, DLPack and "
            f"__cuda_array_interface__.{remedy}"
        )
    kind = array.__dlpack_device__()[0]
    if kind not in (*_HOST, _CUDA, _ROCM, _MANAGED):
        raise ArgumentError(
            f"this array is on DLPack device type {kind}. Sennit moves host, CUDA and ROCm memory."
        )
    stream = {} if kind in _HOST else {"stream": _NO_STREAM}
    try:
        return array.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # Its library is older than DLPack 1.0.
        return array.__dlpack__(**stream)


def _describe_interface(interface: dict[str, Any]) -> tuple[int, int, bool, bool]:
    if interface.get("mask") is not None:
        raise ArgumentError("a masked array cannot be moved. Pass its data and its mask separately.")
    shape, item_size = interface["shape"], int(interface["typestr"][2:].partition("[")[0])
    size = math.prod(shape) * item_size
    contiguous = size == 0 or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * item_size
        for axis, stride in enumerate(interface.get("strides") or ())
    )
    address, read_only = interface["data"]
    return address or 0, size, bool(read_only), contiguous


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _wait_for_cuda_stream(stream: int) -> None:
    if status := _cuda().cuStreamSynchronize(ctypes.c_void_p(stream)):
        error = Error(
            f"cannot wait for the array's stream: cuStreamSynchronize gave {status}. Post from the thread "
            "that uses the array, or wait yourself and pass synchronize=False to Endpoint."
        )
        error.code = "device"
        raise error


def synchronize(array: Any) -> None:
    """Waits for the work that is queued on a device array, or on the views of an allocation on a Device."""
    torch = sys.modules.get("torch")
    if isinstance(array, Device):
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.current_stream(array.ordinal).synchronize()
    elif torch is not None and _is_tensor(array):
        if array.is_cuda:
            torch.cuda.current_stream(array.device).synchronize()
    elif hasattr(array, "__cuda_array_interface__"):
        if (stream := array.__cuda_array_interface__.get("stream")) is not None:
            _wait_for_cuda_stream(stream)
    elif array.__dlpack_device__()[0] in (_CUDA, _MANAGED):
        # The producer makes the stream that we name wait for its own.
        array.__dlpack__(stream=_CUDA_LEGACY_STREAM)
        _wait_for_cuda_stream(_CUDA_LEGACY_STREAM)


def as_numpy(region: Any, dtype: Any, shape: Any) -> object:
    import numpy

    return numpy.frombuffer(memoryview(region), dtype).reshape(shape)


def as_tensor(region: Any, dtype: Any, shape: Any) -> object:
    import torch

    return torch.from_dlpack(region).view(dtype or torch.uint8).reshape(shape)
