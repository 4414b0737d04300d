"""Moves one library's GPU arrays between two processes. The exit status is 77 if the library is not here.

usage: cases.py [--doubles] driver|torch|cupy|jax
"""

import gc
import multiprocessing
import random
import sys
import time
import traceback

from libraries import LIBRARIES, Torch

PATIENCE = 20
SKIPPED = 77
MIB = 1 << 20


def pattern(seed, size):
    """Its period is a prime, so no two pages are the same."""
    return (random.Random(seed).randbytes(65521) * (size // 65521 + 1))[:size]


class Side:
    """One of the two processes, with endpoints that are new for each case."""

    def __init__(self, library, pipe, first, rehearsal):
        import sennit

        self.library, self.pipe, self.first, self.rehearsal = library, pipe, first, rehearsal
        self.endpoint = sennit.Endpoint(links="shm", strict=True)
        self.peer = self.endpoint.connect(self.swap(self.endpoint.address), PATIENCE)

    def swap(self, value=None):
        self.pipe.send(("value", value))
        if not self.pipe.poll(PATIENCE):
            raise TimeoutError("the other process does not answer")
        kind, value = self.pipe.recv()
        if kind != "value":
            raise PartnerFailedError
        return value

    def sink(self, size):
        """A buffer to receive into, and a function that gives its bytes."""
        if self.library.immutable:
            region = self.endpoint.allocate(size, device=self.library.device)
            return region, lambda: self.library.download(self.library.view(region))
        array = self.library.upload(bytes(size))
        return array, lambda: self.library.download(array)

    def receive(self, data):
        buffer, contents = self.sink(len(data))
        self.peer.recv(buffer).wait(PATIENCE)
        assert contents() == data, f"{len(data)} bytes arrived wrong"


class PartnerFailedError(Exception):
    pass


def messages(side):
    for size in (64, MIB, 48 * MIB):
        data = pattern(size, size)
        side.peer.send(side.library.upload(data)).wait(PATIENCE) if side.first else side.receive(data)
    assert side.library.device == "cpu" or side.peer.statistics.device_direct_bytes == 49 * MIB


def pages_of_a_cache(side):
    """Each tensor spans two of the handles of PyTorch's expandable segments."""
    library, page = side.library, 32 * 1024
    count, size = (3, 2 * MIB) if side.rehearsal else (16, 24 * MIB)
    order = random.Random(1).sample(range(size // page), size // page)
    pages = {"local_pages": range(len(order)), "remote_pages": order, "page_size": page}
    if side.first:
        tensors = [library.upload(pattern(layer, size)) for layer in range(count)]
        with side.endpoint.register(tensors, read_only=True) as region:
            side.swap(region.handle)
            side.swap()
        return
    remote = side.peer.attach(side.swap(), PATIENCE)
    sinks = [side.sink(size) for _ in range(count)]
    for name in ("first", "second"):
        began = time.perf_counter()
        remote.read([buffer for buffer, _ in sinks], **pages).wait(PATIENCE)
        milliseconds = (time.perf_counter() - began) * 1e3
        print(f"  the {name} read of {count * len(order)} pages took {milliseconds:.1f} ms")
    side.swap()
    for layer, (_, contents) in enumerate(sinks):
        data = pattern(layer, size)
        assert contents() == b"".join(data[i * page : (i + 1) * page] for i in order), (
            f"tensor {layer} is wrong"
        )


def a_post_does_not_block(side):
    data = pattern(5, MIB)
    if not side.first:
        return side.receive(data)
    request, early = side.library.fill_late(data, side.peer.send)
    request.wait(PATIENCE)
    assert early is not False, "the post waited for the stream"


def a_write_shows_in_a_view(side):
    data = pattern(6, 4 * MIB)
    if side.first:
        side.peer.attach(side.swap(), PATIENCE).write(side.library.upload(data), notify=b"").wait(PATIENCE)
        return
    with side.endpoint.allocate(len(data), device=side.library.device) as region:
        side.swap(region.handle)
        side.endpoint.notification().wait(PATIENCE)
        assert side.library.view is None or side.library.download(side.library.view(region)) == data


def freed_memory_returns(side):
    size = (8 if side.rehearsal else 400) * MIB
    if not side.first:
        buffer, _ = side.sink(MIB)
        side.peer.attach(side.swap(), PATIENCE).read(buffer).wait(PATIENCE)
        side.swap()
        side.swap()
        return
    tensor = side.library.upload(bytes(size))
    with side.endpoint.register(tensor, read_only=True) as region:
        side.swap(region.handle)
        side.swap()
        before = side.library.free_bytes()
    del tensor, region
    gc.collect()
    deadline = time.monotonic() + 5
    while before is not None and side.library.free_bytes() < before + 0.8 * size:
        assert time.monotonic() < deadline, "the peer still holds the memory"
        time.sleep(0.05)
    side.swap()


def narrow_types_to_pinned_memory(side):
    torch, data = side.library.torch, pattern(7, MIB)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        if side.first:
            side.peer.send(side.library.upload(data).view(dtype)).wait(PATIENCE)
            continue
        host = torch.zeros(len(data), dtype=torch.uint8, pin_memory=not side.rehearsal).view(dtype)
        side.peer.recv(host).wait(PATIENCE)
        assert side.library.download(host) == data, f"{dtype} arrived wrong"


def play(case, library, pipe, first, rehearsal):
    """Whether this process's part passed. Afterwards both are at the start of the next case."""
    side, passed, partner_ended = None, False, False
    try:
        side = Side(library, pipe, first, rehearsal)
        case(side)
        side.swap()
        passed = True
    except PartnerFailedError:
        partner_ended = True
    except Exception:
        traceback.print_exc()
    if side is not None:
        side.endpoint.close()
    pipe.send(("end", None))
    while not partner_ended:
        partner_ended = pipe.recv()[0] == "end"
    return passed


def play_all(name, pipe, first, rehearsal):
    try:
        library = LIBRARIES[name](rehearsal)
        import sennit
    except ImportError as error:
        if first:
            print(f"skipped: {error}")
        absent = isinstance(error, ModuleNotFoundError) and error.name == "sennit"
        sys.exit(SKIPPED if absent or "library" not in locals() else 1)
    if first:
        print(
            f"{name} {library.version} on {library.device}, Python {sys.version.split()[0]}", sennit.__file__
        )
    cases = [messages, pages_of_a_cache, a_post_does_not_block, a_write_shows_in_a_view, freed_memory_returns]
    failures = 0
    for case in cases + ([narrow_types_to_pinned_memory] if isinstance(library, Torch) else []):
        passed = play(case, library, pipe, first, rehearsal)
        failures += not passed
        if first:
            print(f"{case.__name__}: {'passed' if passed else 'FAILED'}")
    sys.exit(1 if failures else 0)


def main():
    rehearsal, context = "--doubles" in sys.argv, multiprocessing.get_context("spawn")
    pipes = context.Pipe()
    sides = [
        context.Process(target=play_all, args=(sys.argv[-1], pipe, pipe is pipes[0], rehearsal))
        for pipe in pipes
    ]
    for side, pipe in zip(sides, pipes, strict=True):
        side.start()
        pipe.close()
    for side in sides:
        side.join()
    codes = {side.exitcode for side in sides}
    print("exit statuses:", *codes)
    sys.exit(codes.pop() if codes in ({0}, {SKIPPED}) else 1)


if __name__ == "__main__":
    main()
