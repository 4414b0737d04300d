"""Dicts and lists of tensors: one handle, one request, and checks that name the tensor."""

import array
import ctypes
import json
import re
import types
import weakref
import zlib

import numpy as np
import pytest
import sennit
import torch
from conftest import PATIENCE
from test_buffers import CUDA, OnlyDLPack, frozen, on_double  # noqa: F401
from test_endpoints import EXAMPLES


def model(seed):
    torch.manual_seed(seed)
    embedding, fused = torch.randn(50, 8), torch.randn(12, 8)
    return {
        "embed": embedding,
        "head": embedding,
        "head.T": embedding.T,
        "empty": torch.randn(0, 3),
        "scalar": torch.randint(1 << 40, ()),
        "transposed": torch.randn(7, 5).T,
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "q": fused[:8],
        "k": fused[4:],
        "parameter": torch.nn.Parameter(torch.randn(3).bfloat16()),
        "mask": torch.rand(40) > 0.5,
        "large": torch.randn(1 << 19),
    }


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.fixture
def share(peer, far):
    regions = []

    def register(tensors, **options):
        regions.append(far.register(tensors, **options))
        return peer.attach(regions[-1].handle)

    return register


@pytest.mark.parametrize("direction", ["read", "write"])
@pytest.mark.parametrize("form", ["dict", "region", "prepared"])
def test_a_model_moves_in_one_request(link, near, far, share, direction, form):
    ours, theirs = model(1), model(2)
    remote = share(theirs)
    local = dict(reversed(ours.items()))
    notice = {"notify": b"step 7", "notify_tag": 7}
    if form == "prepared":
        request = getattr(remote, f"prepare_{direction}")(local).post(**notice)
    else:
        request = getattr(remote, direction)(near.register(local) if form == "region" else local, **notice)
    assert far.notification(tag=7).wait(PATIENCE).data == b"step 7"
    shared_twice = 2 * ours["embed"].nbytes + ours["q"][4:].nbytes
    assert request.wait(PATIENCE).size == remote.size == sum(t.nbytes for t in ours.values()) - shared_twice
    assert same(ours, theirs) and same(ours, model(2 if direction == "read" else 1))


def test_a_worker_can_build_its_tensors_from_the_layout(share):
    theirs = {"layers": [(torch.randn(2, 3), torch.ones(4).half())], 7: torch.tensor(True)}
    remote = share(types.MappingProxyType(theirs), read_only=True)
    assert remote.layout == {
        "layers.0.0": ("float32", (2, 3)),
        "layers.0.1": ("float16", (4,)),
        "7": ("bool", ()),
    }
    ours = {name: np.zeros(shape, dtype) for name, (dtype, shape) in remote.layout.items()}
    remote.read(ours).wait(PATIENCE)
    assert (ours["layers.0.0"] == theirs["layers"][0][0].numpy()).all() and ours["7"]
    with pytest.raises(sennit.RegionError, match="read-only"):
        remote.write(ours)


def test_types_have_one_name_in_every_library(near, share):
    theirs = [torch.arange(4.0), torch.arange(4), torch.arange(6.0).reshape(3, 2).T, *torch.ones(2, 4).byte()]
    fortran, allocated = np.zeros((2, 3), np.float32, order="F"), near.allocate(4)
    ours = [array.array("f", bytes(16)), (ctypes.c_int64 * 4)(), OnlyDLPack(fortran), bytearray(4), allocated]
    share(theirs).read(ours).wait(PATIENCE)
    assert list(ours[0]) == list(ours[1]) == [0, 1, 2, 3] and fortran.tolist() == theirs[2].tolist()
    assert ours[3] == bytes(allocated) == b"\1" * 4


@pytest.mark.parametrize("tensors", [{}, [torch.ones(0)]])
def test_nothing_to_move_still_notifies(link, far, share, tensors):
    assert share(tensors).read(tensors, notify=b"none").wait(PATIENCE).size == 0
    assert far.notification().wait(PATIENCE).data == b"none"


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"mask": None}, sennit.ArgumentError, "no tensor 'mask'.*partial=True"),
        ({"mask": None, "masks": torch.ones(40)}, sennit.ArgumentError, "no tensor 'masks'. It has 'mask'"),
        ({"mask": torch.ones(40).byte()}, sennit.ArgumentError, "'mask' is uint8 here and bool at the peer"),
        (
            {"transposed": torch.ones(7, 5)},
            sennit.ArgumentError,
            r"'transposed' .* \(7, 5\) here and \(5, 7\)",
        ),
        ({"transposed": torch.ones(5, 7)}, sennit.ArgumentError, "'transposed' is transposed in memory"),
        ({"scalar": torch.tensor([1])}, sennit.ArgumentError, r"'scalar' has the shape \(1,\)"),
        ({"q": torch.ones(8, 16)[:, :8]}, sennit.ArgumentError, "'q': its elements have gaps"),
        ({"q": torch.ones(8).expand(8, 8)}, sennit.ArgumentError, "'q': its elements have gaps"),
        ({"q": np.ones((8, 8), "f")[::-1]}, sennit.ArgumentError, "'q': its elements have gaps"),
        ({"q": torch.ones(8, 8, device="meta")}, sennit.ArgumentError, "'q': .* no memory"),
        ({"q": frozen(np.ones((8, 8), "f"))}, sennit.ArgumentError, "'q' is read-only"),
        ({"q": 1.5}, TypeError, "'q': float is not a buffer"),
        ({"head": {"T": torch.ones(1)}}, sennit.ArgumentError, "two tensors have the name 'head.T'"),
    ],
)
def test_a_misfit_is_named_before_anything_moves(peer, share, change, kind, words):
    remote, ours = share(model(2)), model(1)
    with pytest.raises(kind, match=words):
        remote.read({name: tensor for name, tensor in (ours | change).items() if tensor is not None})
    assert same(ours, model(1)) and peer.statistics.messages_sent == 0


def test_ties_at_one_end_only(share):
    one = torch.randn(5)
    tied, apart = {"a": one, "b": one}, {"a": torch.zeros(5), "b": torch.zeros(5)}
    share(tied).read(apart).wait(PATIENCE)
    assert same(tied, apart)
    with pytest.raises(sennit.ArgumentError, match="'a' and 'b' share memory here but not at the peer"):
        share(apart).read(tied)
    with pytest.raises(sennit.ArgumentError, match="'a' and 'b' share memory at the peer but not here"):
        share(tied).write(apart)
    # As in a safetensors file, which keeps one name of a tied tensor.
    share({"a": torch.ones(5)}).read(tied).wait(PATIENCE)
    assert share(tied).read({"b": apart["b"]}).wait(PATIENCE).size == 20 and (apart["b"] == 1).all()


def test_a_part_of_a_model(share):
    ours, theirs = model(1), model(2)
    share(theirs).read({"mask": ours["mask"]}, partial=True).wait(PATIENCE)
    assert same(ours, model(1) | {"mask": theirs["mask"]})


@pytest.mark.parametrize("convert", [list, torch.tensor])
def test_the_same_pages_of_every_tensor(link, near, share, convert):
    theirs = [(torch.randn(30, 16, 4), torch.randn(30, 16, 4)) for _ in range(3)]
    ours = [(torch.zeros(9, 16, 4), torch.zeros(9, 16, 4)) for _ in range(3)]
    remote, cache = share(theirs), near.register(ours)
    pages = {"local_pages": convert([8, 0, 1]), "remote_pages": convert([2, 29, 3]), "page_size": 256}
    assert remote.read(cache, **pages).wait(PATIENCE).size == 6 * 3 * 256
    remote.write(ours, local_pages=8, remote_pages=0, page_size=256).wait(PATIENCE)
    for local, source in zip(sum(ours, ()), sum(theirs, ()), strict=True):
        assert torch.equal(local[[8, 0, 1, 8]], source[[2, 29, 3, 0]]) and not local[2:8].any()
    assert remote.read(cache, local_pages=[], remote_pages=[], page_size=256).wait(PATIENCE).size == 0


def test_pages_of_one_buffer(share):
    got = bytearray(b"......")
    share(bytearray(b"aabbccdd")).read(got, local_pages=[2, 0], remote_pages=[1, 3], page_size=2).wait(
        PATIENCE
    )
    assert got == b"dd..bb"


@pytest.mark.parametrize(
    ("shape", "arguments", "words"),
    [
        ((4, 8, 2), {"local_pages": [4]}, "page 4 is not inside the local tensor 'v', which has 4 pages"),
        ((4, 8, 2), {"remote_pages": [-1]}, "page -1 is not inside the remote tensor"),
        ((4, 8, 2), {"remote_pages": [6]}, "page 6 is not inside the remote tensor"),
        ((4, 8, 2), {"local_pages": [1, 1], "remote_pages": [0, 1]}, "overlap"),
        ((4, 8, 2), {"local_pages": [0, 1]}, "2 local pages and 1 remote"),
        ((4, 8, 2), {"page_size": None}, "pages need all of"),
        ((4, 8, 2), {"page_size": 0}, "cannot be 0"),
        ((4, 8, 2), {"sizes": 4}, "either pages, or offsets"),
        ((4, 8, 2), {"notify_tag": 4}, "needs a notification"),
        ((6, 8, 4), {}, "'v' has the shape .* Only the number of pages"),
        ((3, 16, 2), {}, "'v' has the shape"),
    ],
)
def test_bad_pages(share, shape, arguments, words):
    remote = share({"k": torch.ones(6, 8, 2), "v": torch.ones(6, 8, 2)})
    ours = {"k": torch.zeros(6, 8, 2), "v": torch.zeros(shape)}
    with pytest.raises(sennit.ArgumentError, match=words):
        remote.read(ours, **{"local_pages": [0], "remote_pages": [0], "page_size": 64} | arguments)
    assert not ours["k"].any()


def test_one_buffer_and_several_do_not_mix(peer, near, share):
    one, several = torch.ones(2), [torch.ones(2)]
    for call, words in [
        (lambda: share(one).read(several), "registered one buffer"),
        (lambda: share(several).read(one), "registered a dict or list"),
        (lambda: share(several).read(several, sizes=4), "for one buffer"),
        (lambda: share(several).fetch_add(0, 1), "of one buffer"),
        (lambda: peer.send(near.register(several)), "one buffer is needed"),
    ]:
        with pytest.raises(sennit.ArgumentError, match=words):
            call()


def test_a_damaged_handle_is_refused(peer, near, far):
    region = far.register([torch.ones(2)])
    handle = region.handle
    table = json.loads(zlib.decompress(handle[8:]))
    tables = [[], {**table, "regions": []}, {**table, "tensors": {"0": [0, -1, 8, "float32", [2], [0]]}}]
    forged = [handle[:8] + zlib.compress(json.dumps(wrong).encode()) for wrong in tables]
    for damaged in (*(handle[:end] for end in range(len(handle))), handle + b"\0", *forged):
        with pytest.raises(sennit.ArgumentError, match="handle"):
            peer.attach(damaged)
    with pytest.raises(sennit.Error, match="format version 9") as caught:
        peer.attach(handle[:7] + b"\x09" + handle[8:])
    assert caught.value.code == "version"
    with pytest.raises(sennit.RegionError, match="another endpoint"):
        near.connect(near.address).attach(handle)


def test_regions_and_requests_hold_every_tensor_and_let_go(link, peer, far):
    theirs, ours = [np.ones(1 << 20), np.ones(3)], [torch.zeros(1 << 20).double(), np.zeros(3)]
    alive = [weakref.ref(theirs[1]), weakref.ref(ours[1])]
    region = far.register(theirs)
    remote = peer.attach(region.handle)
    request = remote.read(ours)
    del theirs, ours[1]
    with pytest.raises(BufferError, match="Sennit is using"):
        ours[0].share_memory_()
    assert all(reference() is not None for reference in alive)
    request.wait(PATIENCE)
    region.close()
    assert all(reference() is None for reference in alive) and ours[0].share_memory_().all()
    with pytest.raises(sennit.RegionError):
        remote.read({"1": np.zeros(3)}, partial=True).wait(PATIENCE)
    with pytest.raises(sennit.ArgumentError, match="closed"):
        remote.read(region)


def test_an_allocation_can_be_read_only(link, peer, far):
    region, got = far.allocate(8, read_only=True), bytearray(8)
    region.numpy()[:] = 5
    remote = peer.attach(region.handle)
    for call in (lambda: remote.write(got), lambda: remote.fetch_add(0, 1)):
        with pytest.raises(sennit.RegionError, match="read-only"):
            call()
    remote.read(got).wait(PATIENCE)
    assert got == b"\5" * 8 and remote.mapped == (link == "shm")


DEVICE_PROGRAM = """
    stream = make("cuStreamCreate", 1)
    first, busy, target = Array(), Array(stream=stream), Array()
    call("cuMemcpy", first.address, ctypes.c_char_p(data), SIZE)
    with sennit.Endpoint() as near, sennit.Endpoint() as far:
        theirs = {"a": target, "b": Array(), "host": bytearray(4)}
        region = far.register(theirs)
        remote = near.connect(far.address).attach(region.handle)
        call("cuMemcpyAsync", busy.address, first.address, SIZE, stream)
        remote.write({"b": first, "a": busy, "host": b"host"}).wait(60)
        got = ctypes.create_string_buffer(SIZE)
        call("cuMemcpy", got, target.address, SIZE)
        print(got.raw == data, theirs["host"].decode(), *remote.layout["a"])
"""


def test_host_and_device_tensors_in_one_request(on_double):  # noqa: F811
    assert on_double(CUDA + DEVICE_PROGRAM) == ["True host float16 (2, 16384)"]


def test_the_weights_example_survives_either_restart(start, tmp_path):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "is": 1, "a": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=3, hidden_size=64, intermediate_size=32, num_hidden_layers=2, tie_word_embeddings=True
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def run(script, where):
        return start(EXAMPLES / "weights" / script, where, tmp_path)

    def step_of(program, least=0):
        for line in program.process.stdout:
            found = re.match(r"step (\d+):.* weights (\w+)", line)
            if found and int(found[1]) >= least:
                return int(found[1]), found[2]
        pytest.fail("the program ended")

    trainer, worker = run("trainer.py", 7006), run("worker.py", "127.0.0.1:7006")
    first = step_of(worker)
    assert first == step_of(trainer)
    worker.kill()
    worker = run("worker.py", "127.0.0.1:7006")
    later = step_of(worker)
    assert later == step_of(trainer, later[0]) and later[1] != first[1]
    trainer.kill()
    trainer = run("trainer.py", 7006)
    assert any(line.startswith("trying again") for line in worker.process.stdout)
    assert step_of(worker) == step_of(trainer) == first
