"""VRAM, on the double of CUDA's driver."""

import multiprocessing
import os
from types import SimpleNamespace

import pytest
from agents import PATIENCE, Agent, pattern
from test_agents import WHOLE, expected, scattered


def exchange(far, double):
    near = Agent("near", 1, double)
    near.add_remote_agent(far.metadata)
    near.move("READ", far, scattered(300))
    ours, theirs = expected("READ", scattered(300), pattern(1), pattern(2))
    assert (near.memory.contents() == ours).all()
    near.move("WRITE", far, scattered(200), b"written")
    near.move("READ", far, WHOLE)
    assert (near.memory.contents() == expected("WRITE", scattered(200), ours, theirs)[1]).all()


@pytest.mark.parametrize("kinds", ["VRAM VRAM", "VRAM DRAM", "DRAM VRAM"])
def test_device_memory(link, serve, kinds):
    ours, theirs = ([os.environ["SENNIT_CUDA_DOUBLE"]] if kind == "VRAM" else [] for kind in kinds.split())
    far = serve("far", 2, *theirs)
    card = SimpleNamespace(name="far", metadata=far.metadata, kind=far.kind, addresses=far.addresses)
    # A driver stays loaded, so it gets a process of its own.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply_async(exchange, (card, *(ours or [None]))).get(PATIENCE)
    assert far.notifications("near") == ["written"]
