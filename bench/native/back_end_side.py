"""One NIXL agent in the comparison of its back ends. It reads as vLLM does, by the numbers of blocks.

usage: back_end_side.py STACK target|reader
"""

import select
import statistics
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from processes import serve, take_output

REGIONS = 80
REGION = 4 << 20
TURN_S = 0.15
# The size of a block, the regions that a read touches, and its blocks in each.
SHAPES = {"1 x 4 KiB": (4096, 1, 1), "60 x 192 KiB": (192 << 10, 60, 1), "20,480 x 8 KiB": (8192, 80, 256)}


class Agent:
    def __init__(self, stack: str, role: str) -> None:
        import nixl_cu12 as nixl

        back_end, *modes = stack.split("-")
        self.polls = "polls" in modes
        # An agent that polls is quicker without a progress thread beside it.
        config = nixl.nixl_agent_config(enable_prog_thread=role == "target" and not self.polls, backends=[])
        self.agent = nixl.nixl_agent(role, config)
        options = {"ucx_error_handling_mode": "none"} if "unchecked" in modes else {}
        self.agent.create_backend(
            back_end, {"num_threads": "2"} if "threads" in modes and role == "reader" else options
        )
        self.regions = [self.contents(region, 0, REGION) * (role == "target") for region in range(REGIONS)]
        self.addresses = [region.ctypes.data for region in self.regions]
        self.agent.register_memory([(address, REGION, 0, "") for address in self.addresses], "DRAM")
        self.random = np.random.default_rng(0)
        self.heard = 0

    @staticmethod
    def contents(region: int, offset: int, size: int) -> NDArray[np.int64]:
        return np.arange(region * REGION + offset, region * REGION + offset + size, 8)

    def connect(self, card: Any) -> None:
        def describe(agent: str, addresses: list[int], size: int) -> Any:
            blocks = [
                (address + number * size, size, 0)
                for address in addresses
                for number in range(REGION // size)
            ]
            return self.agent.prep_xfer_dlist(agent, np.array(blocks, np.uint64), "DRAM")

        self.agent.add_remote_agent(bytes.fromhex(card[0]))
        self.lists = {
            size: (describe("", self.addresses, size), describe("target", card[1], size))
            for size, _, _ in SHAPES.values()
        }

    def pick(self, size: int, regions: int, each: int) -> NDArray[np.int32]:
        """The same blocks of every region, as of every layer."""
        slots = REGION // size
        return (
            (np.arange(regions)[:, None] * slots + self.random.permutation(slots)[:each])
            .astype(np.int32)
            .ravel()
        )

    def read(self, shape: str) -> tuple[float, int]:
        """The median time of a turn's reads, and their number. The first is checked, and not timed."""
        size = SHAPES[shape][0]
        local, remote = self.lists[size]
        picks = [(self.pick(*SHAPES[shape]), self.pick(*SHAPES[shape])) for _ in range(32)]
        agent, times = self.agent, list[float]()
        deadline = 0.0
        while len(times) < 3 or time.perf_counter() < deadline:
            ours, theirs = picks[len(times) % len(picks)]
            start = time.perf_counter()
            request = agent.make_prepped_xfer("READ", local, ours, remote, theirs, b"read")
            state = agent.transfer(request)
            while state != "DONE":
                state = agent.check_xfer_state(request)
            request.release()
            times.append(time.perf_counter() - start)
            if len(times) == 1:
                self.check(size, ours, theirs)
                deadline = time.perf_counter() + TURN_S
        return statistics.median(times[1:]), len(times)

    def check(self, size: int, ours: NDArray[np.int32], theirs: NDArray[np.int32]) -> None:
        slots = REGION // size
        for to, of in zip(ours.tolist(), theirs.tolist(), strict=True):
            block = self.regions[to // slots][to % slots * size // 8 :][: size // 8]
            if (block != self.contents(of // slots, of % slots * size, size)).any():
                raise RuntimeError("wrong bytes arrived")

    def listen(self) -> None:
        self.heard += len(self.agent.get_new_notifs().get("reader", ()))

    def serve(self, _: object) -> None:
        """Lasts until the next command."""
        while self.polls and not select.select([sys.stdin], [], [], 0)[0]:
            for _poll in range(200):
                self.listen()

    def count(self, reads: int) -> int:
        deadline = time.perf_counter() + 10
        while self.heard < reads and time.perf_counter() < deadline:
            self.listen()
        heard, self.heard = self.heard, 0
        return heard


def main(stack: str, role: str) -> None:
    answers = take_output()
    agent = Agent(stack, role)

    def card(_: object) -> object:
        return agent.agent.get_agent_metadata().hex(), agent.addresses

    serve(
        {
            "card": card,
            "connect": agent.connect,
            "read": agent.read,
            "serve": agent.serve,
            "count": agent.count,
        },
        answers,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
