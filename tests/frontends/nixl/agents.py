"""NIXL agents on the back end SENNIT. As a program, it is an agent that serves until its input ends.

usage: agents.py NAME SEED [CUDA_DOUBLE]
"""

import ctypes
import sys
import time

import nixl_cu12 as nixl
import numpy as np

PATIENCE = 60
REGIONS = 4
SIZE = 1 << 20


def pattern(seed):
    return np.random.default_rng(seed).integers(0, 256, (REGIONS, SIZE), np.uint8)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
    return result


class Host:
    kind = "DRAM"

    def __init__(self, contents):
        self.regions = [row.copy() for row in contents]
        self.addresses = [region.ctypes.data for region in self.regions]

    def contents(self):
        return np.stack(self.regions)


class Device:
    kind = "VRAM"

    def __init__(self, contents, double):
        self.cuda = ctypes.CDLL(double)
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", 0))
        self.addresses = [self.make("cuMemAlloc_v2", SIZE) for _ in contents]
        for address, row in zip(self.addresses, contents, strict=True):
            self.call("cuMemcpy", address, row.ctypes.data, SIZE)

    def call(self, name, *arguments):
        assert getattr(self.cuda, name)(*map(ctypes.c_uint64, arguments)) == 0, name

    def make(self, name, *arguments):
        made = ctypes.c_uint64()
        self.call(name, ctypes.addressof(made), *arguments)
        return made.value

    def contents(self):
        contents = np.zeros((REGIONS, SIZE), np.uint8)
        for address, row in zip(self.addresses, contents, strict=True):
            self.call("cuMemcpy", row.ctypes.data, address, SIZE)
        return contents


class Agent(nixl.nixl_agent):
    """It has registered `pattern(seed)`."""

    def __init__(self, name, seed, double=None, options=None, **config):
        self.memory = Device(pattern(seed), double) if double else Host(pattern(seed))
        super().__init__(name, nixl.nixl_agent_config(backends=[], **config))
        self.create_backend("SENNIT", options or {})
        self.addresses, self.kind = self.memory.addresses, self.memory.kind
        self.registration = self.register_memory([(at, SIZE, 0, "") for at in self.addresses], self.kind)

    def prepare(self, operation, peer, blocks, notification=b""):
        """A block is (our region, our offset, their region, their offset, size)."""
        ours = [(self.addresses[region] + at, size, 0) for region, at, _, _, size in blocks]
        theirs = [(peer.addresses[region] + at, size, 0) for _, _, region, at, size in blocks]
        lists = self.get_xfer_descs(ours, self.kind), self.get_xfer_descs(theirs, peer.kind)
        return self.initialize_xfer(operation, *lists, peer.name, notification)

    def finish(self, request):
        until(lambda: self.check_xfer_state(request) == "DONE")

    def move(self, *what):
        request = self.prepare(*what)
        self.transfer(request)
        self.finish(request)

    def notifications(self, sender, count=1):
        until(lambda: len(self.update_notifs().get(sender, [])) >= count)
        return self.notifs.pop(sender)


if __name__ == "__main__":
    agent = Agent(sys.argv[1], int(sys.argv[2]), *sys.argv[3:], enable_prog_thread=False)
    print(agent.get_agent_metadata().hex(), agent.kind, *agent.addresses, flush=True)
    for line in sys.stdin:
        print(*(text.decode() for text in agent.notifications(line.strip())), flush=True)
