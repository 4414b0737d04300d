"""What counts as a buffer, who keeps it alive, and what is refused."""

import array
import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import sennit
import torch
from conftest import PATIENCE


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def frozen(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(os.urandom(64)),
        lambda: array.array("I", os.urandom(64)),
        lambda: np.random.rand(4, 2),
        lambda: np.random.randint(0, 9999, 8).astype("datetime64[D]"),
        lambda: np.frombuffer(os.urandom(64), [("Odd", "u4"), ("b", "u4")]).copy(),
    ],
)
def test_the_buffer_protocol(peer, far, make):
    sent, got = make(), make()
    peer.send(sent, tag=7).wait(PATIENCE)
    status = far.recv(got, tag=7).wait(PATIENCE)
    assert (status.size, status.tag) == (64, 7)
    assert np.asarray(got).tobytes() == np.asarray(sent).tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool, torch.float8_e4m3fn])
def test_tensors_move_in_place(peer, far, dtype):
    sent = torch.randn(5, 300).to(dtype)
    whole = torch.zeros(9, 300).to(dtype)
    peer.send(sent[1:]).wait(PATIENCE)
    far.recv(whole[3:7]).wait(PATIENCE)
    assert torch.equal(whole[3:7].float(), sent[1:].float())
    assert not whole[:3].float().any()


def test_parameters_and_plain_dlpack(peer, far):
    weights = torch.nn.Parameter(torch.randn(10))
    got = np.zeros(10, np.float32)
    peer.send(weights).wait(PATIENCE)
    far.recv(OnlyDLPack(got)).wait(PATIENCE)
    assert got.tolist() == weights.tolist()


@pytest.mark.parametrize("buffer", [b"12345678", frozen(np.zeros(1)), OnlyDLPack(frozen(np.zeros(1)))])
def test_a_read_only_buffer_is_only_read(peer, far, buffer):
    with pytest.raises(ValueError, match="read_only=True"):
        far.register(buffer)
    region = far.register(buffer, read_only=True)
    remote = peer.attach(region.handle)
    for call in (far.recv, remote.read, remote.prepare_read):
        with pytest.raises(sennit.ArgumentError, match="read-only"):
            call(buffer)
    with pytest.raises(sennit.RegionError, match="read-only"):
        remote.write(buffer)
    assert remote.read(bytearray(8)).wait(PATIENCE).size == peer.send(buffer).wait(PATIENCE).size == 8


@pytest.mark.parametrize(
    ("buffer", "kind", "words"),
    [
        (np.zeros(8)[::2], ValueError, "contiguous"),
        (np.zeros((2, 3), order="F"), ValueError, "contiguous"),
        (torch.zeros(2, 3).T, ValueError, "contiguous"),
        (torch.zeros(1).expand(5), ValueError, "contiguous"),
        (np.array([None]), ValueError, "Python objects"),
        (np.zeros(1, [("when", "datetime64[s]"), ("what", object)]), ValueError, "Python objects"),
        ("text", TypeError, "Encode"),
        ([1, 2], TypeError, "not a buffer"),
    ],
)
def test_unusable_buffers(peer, far, buffer, kind, words):
    for call in (peer.send, far.recv, far.register):
        with pytest.raises(kind, match=words):
            call(buffer)
    assert peer.statistics.messages_sent == 0


def test_a_dropped_send_keeps_its_buffer_until_it_ends(link, peer, far):
    sent = np.arange(1 << 20)
    alive = weakref.ref(sent)
    peer.send(sent)
    del sent
    assert alive() is not None
    assert far.recv().wait(PATIENCE).data == np.arange(1 << 20).tobytes()
    far.peers[0].send(b"").wait(PATIENCE)
    peer.recv().wait(PATIENCE)
    assert alive() is None


def test_a_dropped_receive_lets_go_of_its_buffer_in_mid_transfer(link, peer, far):
    def drop():
        sent = peer.send(np.ones(1 << 25), tag=1)
        peer.send(b"", tag=2).wait(PATIENCE)
        far.recv(tag=2).wait(PATIENCE)
        room = np.zeros(1 << 25)
        alive = weakref.ref(room)
        far.recv(room, tag=1)
        del room
        assert alive() is None
        sent.wait(PATIENCE)

    # If this thread is held up, the transfer can end before the receive is dropped.
    with pytest.raises(sennit.CancelledError):
        for _ in range(5):
            drop()


def test_a_region_keeps_its_buffer_until_it_is_closed(peer, far):
    values = np.arange(100)
    alive = weakref.ref(values)
    region = far.register(values)
    del values
    got = np.zeros(100, int)
    remote = peer.attach(region.handle)
    remote.read(got).wait(PATIENCE)
    assert got.tolist() == list(range(100))
    region.close()
    assert alive() is None
    with pytest.raises(sennit.RegionError):
        remote.read(got).wait(PATIENCE)


def test_views_share_an_allocation_and_outlive_it():
    with sennit.Endpoint() as endpoint:
        region = endpoint.allocate(4096)
        tensor, matrix = region.tensor(torch.bfloat16, (2, -1)), region.numpy(np.uint16, (2, 1024))
        assert tensor.data_ptr() == matrix.ctypes.data == np.from_dlpack(region).ctypes.data
        assert memoryview(region).nbytes == region.size == 4096
        with pytest.raises(BufferError):
            endpoint.register(matrix).numpy()
    del region, endpoint
    gc.collect()
    tensor[1, 5] = 1.0
    assert matrix[1, 5] == 0x3F80


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        torch.tensor,
        iter,
        lambda x: np.array(x, np.int16),
        lambda x: np.repeat(x, 2)[::2],
    ],
)
def test_offsets_of_any_integer_type(peer, far, convert):
    region = far.register(bytearray(b"abcdefgh"))
    got = bytearray(b"......")
    blocks = {"local_offsets": convert([4, 0]), "remote_offsets": convert([0, 5]), "sizes": convert([2, 3])}
    assert peer.attach(region.handle).read(got, **blocks).wait(PATIENCE).size == 5
    assert got == b"fgh.ab"


@pytest.mark.parametrize(
    ("blocks", "kind", "words"),
    [
        ({"remote_offsets": [0, 7], "local_offsets": [0, 0], "sizes": 2}, IndexError, "block 1 .* remote"),
        (
            {"remote_offsets": np.array([-1], np.int32), "sizes": np.int64(1)},
            sennit.OutOfRangeError,
            "offset -1",
        ),
        ({"local_offsets": 1 << 70}, sennit.OutOfRangeError, "64 bits"),
        ({"sizes": -4}, sennit.OutOfRangeError, "-4 bytes"),
        ({"remote_offsets": [0, 1], "sizes": 1}, ValueError, "1 local offsets and 2 remote"),
        ({"remote_offsets": np.zeros(1)}, TypeError, "integers"),
        ({"sizes": 1.0}, TypeError, "integers"),
        ({"notify": "text"}, TypeError, "bytes"),
    ],
)
def test_bad_blocks_raise_at_the_post(peer, far, blocks, kind, words):
    region = far.allocate(8)
    with pytest.raises(kind, match=words):
        peer.attach(region.handle).write(b"12345678", **blocks)
    assert bytes(region) == bytes(8)


DEVICE_PROGRAM = """
    import ctypes
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        status = getattr(cuda, name)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))
        assert status == 0, (name, status)

    def make(name, *arguments):
        made = ctypes.c_uint64()
        call(name, ctypes.byref(made), *arguments)
        return made.value

    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0))
    SIZE = 1 << 16

    class Array:
        def __init__(self, **more):
            self.address = make("cuMemAlloc_v2", SIZE)
            self.__cuda_array_interface__ = {
                "version": 3, "shape": (2, SIZE // 4), "typestr": "<f2", "data": (self.address, False), **more
            }

    stream = make("cuStreamCreate", 1)
    first, second = Array(stream=stream), Array()
    data = bytes(range(256)) * 256
    call("cuMemcpy", first.address, ctypes.c_char_p(data), SIZE)
    with sennit.Endpoint() as near, sennit.Endpoint() as far:
        peer = near.connect(far.address)
        # The double holds this copy back until its stream is waited for.
        busy = Array(stream=stream)
        call("cuMemcpyAsync", busy.address, first.address, SIZE, stream)
        sending = peer.send(busy)
        far.recv(second).wait(60)
        sending.wait(60)
        for region in (far.register(second), far.allocate(SIZE), far.allocate(SIZE, device="cuda:1")):
            remote, got = peer.attach(region.handle), bytearray(SIZE)
            remote.read(got).wait(60)
            print(got == data, end=" ")
            remote.write(first).wait(60)
            remote.read(got).wait(60)
            assert got == data
        counts = peer.statistics
        print(region.__dlpack_device__(), counts.device_direct_bytes + counts.device_staged_bytes)
        try:
            peer.send(Array(strides=(2, 4)))
        except ValueError as error:
            print(error)
"""


def test_device_arrays_on_the_cuda_double(start):
    if "SENNIT_CUDA_DOUBLE" not in os.environ:
        pytest.skip("SENNIT_CUDA_DOUBLE does not name BUILD/gpu-doubles/libcuda.so.1")
    double = Path(os.environ["SENNIT_CUDA_DOUBLE"])
    program = start(code=DEVICE_PROGRAM, env={**os.environ, "LD_PRELOAD": str(double)})
    assert program.line() == f"True False False (2, 1) {4 << 16}"
    assert "contiguous" in program.line()
    assert program.process.wait(PATIENCE) == 0
