"""What counts as a buffer, who keeps it alive, and what is refused."""

import array
import ctypes
import gc
import multiprocessing.reduction
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import sennit
import torch
import torch.multiprocessing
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
        (torch.nn.Identity(), TypeError, "state_dict"),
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
    values = np.arange(1 << 24)
    sent = peer.send(values, tag=1)
    peer.send(b"", tag=2).wait(PATIENCE)
    far.recv(tag=2).wait(PATIENCE)
    room = np.zeros_like(values)
    alive = weakref.ref(room)
    far.recv(room, tag=1)
    del room
    assert alive() is None
    assert far.recv(tag=1).wait(PATIENCE).data == values.tobytes()
    sent.wait(PATIENCE)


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


MOVES = {
    "free": lambda tensor: tensor.untyped_storage().resize_(0),
    "grow": lambda tensor: tensor.view(-1).resize_(2 * tensor.numel()),
    "out": lambda tensor: torch.ones(2 * tensor.numel(), out=tensor[:0]),
    "share": lambda tensor: tensor.share_memory_(),
    "pickle": multiprocessing.reduction.ForkingPickler.dumps,
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_pytorch_cannot_move_a_registered_tensor_until_its_last_region_closes(peer, far, move):
    tensor, got = torch.ones(1 << 20), torch.zeros(1 << 20)
    address = tensor.data_ptr()
    part, whole = far.register(tensor[5:]), far.register(tensor)
    part.close()
    with pytest.raises((BufferError, RuntimeError), match=r"Sennit is using|not resizable"):
        move(tensor)
    assert tensor.data_ptr() == address
    tensor.fill_(2)
    peer.attach(whole.handle).read(got).wait(PATIENCE)
    assert (got == 2).all()
    whole.close()
    move(tensor)
    assert tensor.data_ptr() != address


def test_pytorch_cannot_free_a_tensor_in_flight_or_in_a_prepared_transfer(link, peer, far):
    sent, got = torch.ones(1 << 20), torch.zeros(1 << 20)
    region = far.allocate(4 << 20)
    prepared = peer.attach(region.handle).prepare_read(got)
    sending = peer.send(sent)
    for tensor in (sent, got):
        with pytest.raises(BufferError, match="Sennit is using"):
            MOVES["free"](tensor)
    far.recv(got).wait(PATIENCE)
    sending.wait(PATIENCE)
    assert (got == 1).all()
    del prepared
    for tensor in (sent, got):
        MOVES["free"](tensor)


def test_a_tensor_keeps_what_pytorch_allowed_and_forbade_before(far):
    shared, fixed = torch.ones(8).share_memory_(), torch.from_numpy(np.ones(8))
    address = shared.data_ptr()
    with far.register(shared), far.register(fixed):
        MOVES["share"](shared)
        multiprocessing.reduction.ForkingPickler.loads(MOVES["pickle"](shared))[0] = 2
    assert (shared.data_ptr(), shared[0]) == (address, 2)
    with pytest.raises(RuntimeError, match="not resizable"):
        MOVES["free"](fixed)


class Wrapper(torch.Tensor):
    """Like a DTensor, it has a shape but no memory."""

    @classmethod
    def __torch_dispatch__(cls, *_arguments):
        raise NotImplementedError


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: shrunk(torch.ones(8, dtype=torch.int64), 0),
        lambda: shrunk(torch.ones(8, dtype=torch.int64)[4:], 0),
        lambda: shrunk(torch.ones(8, dtype=torch.int64)[4:], 56),
        lambda: torch.ones(8, dtype=torch.int64, device="meta"),
        lambda: torch.ones(8, dtype=torch.int64).to_sparse(),
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (8,), dtype=torch.int64),
        lambda: (ctypes.c_int64 * 8).from_address(0),
        lambda: OnlyDLPack(shrunk(torch.ones(8, dtype=torch.int64), 0)),
    ],
)
def test_a_buffer_with_no_memory_behind_it_is_refused(peer, far, make):
    region = far.allocate(64)
    remote = peer.attach(region.handle)

    def as_offsets(buffer):
        remote.write(b"x", remote_offsets=buffer)

    for call in (peer.send, far.recv, far.register, remote.read, as_offsets):
        with pytest.raises((sennit.ArgumentError, TypeError), match=r"no memory|null pointer|in host memory"):
            call(make())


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
        lambda x: (ctypes.c_int32 * 2)(*x),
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


class Claimed:
    """Says that an address is on a GPU, by __cuda_array_interface__."""

    def __init__(self, address):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (64,),
            "typestr": "|u1",
            "data": (address, False),
        }


def test_a_post_waits_for_the_copies_into_a_pinned_tensor(peer, far, monkeypatch):
    tensor = torch.zeros(4, dtype=torch.uint8)

    class Stream:
        def synchronize(self):
            tensor.fill_(7)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    for pinned in (False, True):
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _tensor, pinned=pinned: pinned)
        peer.send(tensor).wait(PATIENCE)
        assert far.recv().wait(PATIENCE).data == bytes([7 if pinned else 0] * 4)


def test_device_memory_that_no_back_end_knows_is_refused(peer, far):
    for call in (peer.send, far.recv, far.register):
        with pytest.raises(sennit.Error, match=r"says that it is on a GPU.*CUDA: .*ROCm: "):
            call(Claimed(4096))
        with pytest.raises(sennit.ArgumentError, match="null pointer"):
            call(Claimed(0))


CUDA = """
    import ctypes
    cuda = ctypes.CDLL(sys.argv[1])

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

    data = bytes(range(256)) * 256
"""

DEVICE_PROGRAM = """
    stream = make("cuStreamCreate", 1)
    first, second = Array(stream=stream), Array()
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


@pytest.fixture
def on_double(start):
    """Runs a program that finds a driver's double in sys.argv[1], and returns the lines that it prints."""
    if "SENNIT_CUDA_DOUBLE" not in os.environ:
        pytest.skip("SENNIT_CUDA_DOUBLE does not name BUILD/gpu-doubles/libcuda.so.1")

    def run(code, library="libcuda.so.1"):
        program = start(Path(os.environ["SENNIT_CUDA_DOUBLE"]).with_name(library), code=code)
        lines = program.process.communicate(timeout=PATIENCE)[0].splitlines()
        assert program.process.returncode == 0
        return lines

    return run


def test_device_arrays_on_the_cuda_double(on_double):
    outcomes, refusal = on_double(CUDA + DEVICE_PROGRAM)
    assert outcomes == f"True False False (2, 1) {4 << 16}"
    assert "contiguous" in refusal


OTHER_GPU_PROGRAM = """
    import threading
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 1))
    stream = make("cuStreamCreate", 1)
    source = Array()
    call("cuMemcpy", source.address, ctypes.c_char_p(data), SIZE)
    make("cuCtxPopCurrent_v2")
    here = make("cuStreamCreate", 1)

    def busy(**interface):
        call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 1))
        array = Array(**interface)
        call("cuMemcpyAsync", array.address, source.address, SIZE, stream)
        make("cuCtxPopCurrent_v2")
        return array

    def check(array):
        sending = peer.send(array)
        print(far.recv().wait(60).data == data)
        sending.wait(60)

    with sennit.Endpoint() as near, sennit.Endpoint() as far:
        peer = near.connect(far.address)
        for interface in ({"stream": 1}, {"stream": 2}, {"stream": here}, {"stream": stream}, {"version": 2}):
            check(busy(**interface))
        with_no_context = threading.Thread(target=check, args=[busy(stream=1)])
        with_no_context.start()
        with_no_context.join()
        cuda.gpu_double_set(b"fail_cuEventRecord", ctypes.c_long(1))
        try:
            check(busy(stream=stream))
        except sennit.Error as error:
            print(error)
"""


def test_an_array_on_another_gpu_than_the_current_one_is_waited_for(on_double):
    *arrived, refusal = on_double(CUDA + OTHER_GPU_PROGRAM)
    assert arrived == ["True"] * 6
    assert "cannot wait for the array's stream" in refusal


HELD_STREAM_PROGRAM = """
    stream, flag = make("cuStreamCreate", 1), ctypes.c_uint32()
    call("cuMemHostRegister_v2", ctypes.addressof(flag), 4, 1)
    source, busy = Array(), Array(stream=stream)
    call("cuMemcpy", source.address, ctypes.c_char_p(data), SIZE)
    # The double ends the process if the host waits for this stream before the flag is set.
    call("cuStreamWaitValue32_v2", stream, ctypes.addressof(flag), 1, 0)
    call("cuMemcpyAsync", busy.address, source.address, SIZE, stream)
    with sennit.Endpoint() as near, sennit.Endpoint() as far:
        sending, receiving = near.connect(far.address).send(busy), far.recv()
        print(any(sending.done() or receiving.done() for _ in range(1000)))
        flag.value = 1
        print(receiving.wait(60).data == data)
"""


def test_a_post_does_not_wait_for_its_stream_but_its_request_does(on_double):
    assert on_double(CUDA + HELD_STREAM_PROGRAM) == ["False", "True"]


LATE_DRIVER_PROGRAM = """
    for endpoint in (early, sennit.Endpoint()):
        try:
            endpoint.register(Array())
            print("registered")
        except sennit.Error as error:
            print(error)
"""


def test_an_endpoint_that_is_older_than_the_driver_refuses_device_memory(on_double):
    early, late = on_double("    early = sennit.Endpoint()" + CUDA + LATE_DRIVER_PROGRAM)
    assert "opened before a GPU's driver" in early
    assert late == "registered"


ROCM_PROGRAM = """
    import ctypes
    ctypes.CDLL(sys.argv[1])

    class Array:
        def __init__(self, inner):
            self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__

    for synchronize in (True, False):
        with sennit.Endpoint(synchronize=synchronize) as endpoint:
            try:
                array = Array(endpoint.allocate(64, device="rocm:0"))
                endpoint.connect(endpoint.address).send(array).wait(60)
                print("sent")
            except sennit.Error as error:
                print(error)
"""


def test_a_rocm_array_whose_stream_is_out_of_reach_is_refused(on_double):
    waiting, not_waiting = on_double(ROCM_PROGRAM, "libhsa-runtime64.so.1")
    assert "cannot wait for the stream of a ROCm array" in waiting
    assert not_waiting == "sent"
