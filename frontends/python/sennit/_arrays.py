"""Arrays that are not plain buffers: finding their memory, naming their streams, and making views.

It imports NumPy and PyTorch only for a caller who asks for their types.
"""

import contextlib
import math
import re
import sys
from typing import Any, NamedTuple

from ._errors import ArgumentError
from ._tensors import is_tensor

# DLPack's device types: the CPU and pinned host memory, then CUDA, ROCm and CUDA's managed memory.
_HOST = (1, 3, 11)
_CUDA, _ROCM, _MANAGED = 2, 10, 13
_NO_STREAM = -1
_EVERY_STREAM = -1
_ROCM_DEFAULT_STREAM = 0
_CUDA_LEGACY_STREAM = 1


class Device(NamedTuple):
    kind: int  # The C++ API's MemoryKind.
    ordinal: int


def parse_device(device: object) -> Device:
    found = re.fullmatch(r"(cpu|cuda|rocm)(?::(\d{1,4}))?", str(device))
    if not found:
        raise ArgumentError(f"there is no device {str(device)!r}. Give 'cpu', 'cuda:N' or 'rocm:N'.")
    return Device(("cpu", "cuda", "rocm").index(found[1]), int(found[2] or 0))


def describe(array: Any) -> object:
    """A DLPack capsule, or the address, size, whether it is read-only and whether it is contiguous."""
    if is_tensor(array):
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
        if hasattr(array, "state_dict"):
            remedy = " Register its state_dict(), or read into that."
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


def is_pinned(array: Any) -> bool:
    """Whether it is a host tensor that a GPU may still be copying to or from, as with non_blocking=True."""
    return is_tensor(array) and sys.modules["torch"].cuda.is_initialized() and bool(array.is_pinned())


def wait_for_pinned() -> None:
    sys.modules["torch"].cuda.current_stream().synchronize()


def _streams_of_views(device: Device) -> set[int]:
    """Memory from allocate() is used through the arrays that other libraries have made of it."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    streams = set()
    if torch is not None and torch.cuda.is_initialized():
        streams.add(torch.cuda.current_stream(device.ordinal).cuda_stream)
    if cupy is not None:
        with cupy.cuda.Device(device.ordinal):
            streams.add(cupy.cuda.get_current_stream().ptr)
    return streams


def streams_of(array: Any) -> set[int]:
    """Those that may have work queued on a device array, as sennit_follow_stream() takes them."""
    if isinstance(array, Device):
        return _streams_of_views(array)
    if is_tensor(array):
        return {sys.modules["torch"].cuda.current_stream(array.device).cuda_stream}
    if hasattr(array, "__cuda_array_interface__"):
        interface = array.__cuda_array_interface__
        # Before version 3 the interface had no way to name a stream. It forbids 0 as ambiguous.
        stream = interface.get("stream", None if interface.get("version", 0) >= 3 else 0)
        return set() if stream is None else {stream or _EVERY_STREAM}
    stream = _ROCM_DEFAULT_STREAM if array.__dlpack_device__()[0] == _ROCM else _CUDA_LEGACY_STREAM
    array.__dlpack__(stream=stream)  # The producer makes that stream wait for its own.
    return {stream}


def as_numpy(region: Any, dtype: Any, shape: Any) -> object:
    import numpy

    return numpy.frombuffer(memoryview(region), dtype).reshape(shape)


def as_tensor(region: Any, dtype: Any, shape: Any) -> object:
    import torch

    return torch.from_dlpack(region).view(dtype or torch.uint8).reshape(shape)
