"""One end of one stack in the scatter comparison.

usage: side.py STACK target|initiator read|write BLOCKS
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from processes import serve, take_output

BLOCK = 8192
WORDS = BLOCK // 8

Numbers = NDArray[np.int64]
Wait = Callable[[], object]


class Stack(Protocol):
    memory: Numbers

    def card(self) -> Any:
        """What the initiator needs to know of the target."""

    def connect(self, card: Any) -> None: ...

    def prepare(self, writes: bool, ours: Numbers, theirs: Numbers, size: int) -> Callable[[], Wait]:
        """Takes the numbers of blocks. What it returns is timed: the post, and the wait that this gives."""


class Sennit:
    def __init__(self, blocks: int, allocates: bool) -> None:
        import sennit

        self.endpoint = sennit.Endpoint()
        if allocates:
            self.region = self.endpoint.allocate(blocks * BLOCK)
            self.memory = self.region.numpy(np.int64)
        else:
            self.memory = np.zeros(blocks * WORDS, np.int64)
            self.region = self.endpoint.register(self.memory)

    def card(self) -> Any:
        return self.endpoint.address, self.region.handle.hex()

    def connect(self, card: Any) -> None:
        self.remote = self.endpoint.connect(card[0]).attach(bytes.fromhex(card[1]))

    def prepare(self, writes: bool, ours: Numbers, theirs: Numbers, size: int) -> Callable[[], Wait]:
        move = self.remote.write if writes else self.remote.read
        return lambda: (
            move(self.region, local_offsets=ours * size, remote_offsets=theirs * size, sizes=size).wait
        )


class Nixl:
    """As vLLM uses it: every block is described beforehand, and a transfer picks blocks by number."""

    def __init__(self, blocks: int, role: str, threads: int) -> None:
        import nixl_cu12 as nixl

        # An initiator that polls is quicker without a progress thread beside it.
        config = nixl.nixl_agent_config(enable_prog_thread=role == "target", num_threads=threads)
        self.agent = nixl.nixl_agent(role, config)
        self.memory = np.zeros(blocks * WORDS, np.int64)
        self.agent.register_memory([(self.memory.ctypes.data, self.memory.nbytes, 0, "")], "DRAM")
        self.lists: dict[int, tuple[Any, Any]] = {}

    def card(self) -> Any:
        return self.agent.get_agent_metadata().hex(), self.memory.ctypes.data

    def connect(self, card: Any) -> None:
        self.agent.add_remote_agent(bytes.fromhex(card[0]))
        self.base = card[1]

    def describe(self, agent: str, base: int, size: int) -> Any:
        rows = np.zeros((self.memory.nbytes // size, 3), np.uint64)
        rows[:, 0], rows[:, 1] = base + np.arange(len(rows)) * size, size
        return self.agent.prep_xfer_dlist(agent, rows, "DRAM")

    def prepare(self, writes: bool, ours: Numbers, theirs: Numbers, size: int) -> Callable[[], Wait]:
        if size not in self.lists:
            self.lists[size] = (
                self.describe("", self.memory.ctypes.data, size),
                self.describe("target", self.base, size),
            )
        local, remote = self.lists[size]
        picks = local, ours.astype(np.int32), remote, theirs.astype(np.int32)

        def post() -> Wait:
            handle = self.agent.make_prepped_xfer("WRITE" if writes else "READ", *picks)
            self.agent.transfer(handle)
            return lambda: self.wait(handle)

        return post

    def wait(self, handle: Any) -> Any:
        while (state := self.agent.check_xfer_state(handle)) != "DONE":
            if state == "ERR":
                raise RuntimeError("the transfer failed")
        return handle  # It is released after the clock has stopped.


class Mooncake:
    """It has no link for shared memory, so it uses TCP on one host too. Its call posts and waits."""

    def __init__(self, blocks: int, batch: int) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self.batch = batch
        self.memory = np.zeros(blocks * WORDS, np.int64)
        self.expect(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.expect(self.engine.register_memory(self.memory.ctypes.data, self.memory.nbytes))

    @staticmethod
    def expect(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"Mooncake gave {status}")

    def card(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.ctypes.data

    def connect(self, card: Any) -> None:
        self.target, self.base = card

    def prepare(self, writes: bool, ours: Numbers, theirs: Numbers, size: int) -> Callable[[], Wait]:
        move = self.engine.batch_transfer_sync_write if writes else self.engine.batch_transfer_sync_read
        lists = (
            (self.memory.ctypes.data + ours * size).tolist(),
            (self.base + theirs * size).tolist(),
            [size] * len(ours),
        )
        batches = [[each[at : at + self.batch] for each in lists] for at in range(0, len(ours), self.batch)]

        def post() -> Wait:
            for batch in batches:
                self.expect(move(self.target, *batch))
            return lambda: None

        return post


def open_stack(name: str, role: str, blocks: int) -> Stack:
    if name.startswith("sennit"):
        return Sennit(blocks, allocates=name == "sennit-allocate" and role == "target")
    if name.startswith("nixl"):
        return Nixl(blocks, role, threads=2 if name == "nixl-threads" and role == "initiator" else 0)
    return Mooncake(blocks, int(os.getenv("BATCH", "1024")))


def main(name: str, role: str, direction: str, blocks: int) -> None:
    answers = take_output()
    stack = open_stack(name, role, blocks)
    writes = direction == "write"
    rows = stack.memory.reshape(blocks, WORDS)
    words = np.arange(1, WORDS + 1)
    if writes == (role == "initiator"):
        np.add(np.arange(blocks)[:, None] * WORDS, words, out=rows)

    def order(seed: int) -> tuple[Numbers, Numbers]:
        """Block numbers at the initiator and at the target. Seed 0 is one block of the same total."""
        random = np.random.default_rng(seed)
        return (random.permutation(blocks), random.permutation(blocks)) if seed else (np.arange(blocks),) * 2

    def move(seed: int) -> tuple[float, float]:
        ours, theirs = (numbers if seed else numbers[:1] for numbers in order(seed))
        post = stack.prepare(writes, ours, theirs, BLOCK if seed else rows.nbytes)
        start = time.perf_counter()
        wait = post()
        posted = time.perf_counter()
        _kept = wait()
        return posted - start, time.perf_counter() - start

    def check(seed: int) -> bool:
        """Compares every byte, and clears it for the next transfer."""
        sources, sinks = order(seed) if writes else reversed(order(seed))
        origins = sources[np.argsort(sinks)] * WORDS
        intact = True
        for at in range(0, blocks, 32):
            rows[at : at + 32] -= origins[at : at + 32, None]
            rows[at : at + 32] -= words
            intact &= not rows[at : at + 32].any()
        return intact

    serve({"card": lambda _: stack.card(), "connect": stack.connect, "move": move, "check": check}, answers)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
