"""NIXL's contract, through its Python agent."""

import os
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import nixl_cu12 as nixl
import numpy as np
import pytest
from agents import REGIONS, SIZE, Agent, pattern, until
from nixl_cu12 import _bindings as errors

WHOLE = [(region, 0, region, 0, SIZE) for region in range(REGIONS)]


@pytest.fixture
def far(link):
    return Agent("far", 2)


@pytest.fixture
def near(far):
    near = Agent("near", 1)
    near.add_remote_agent(far.get_agent_metadata())
    return near


def scattered(count, size=4096):
    pages = [(region, at) for region in range(REGIONS) for at in range(0, SIZE, size)]
    pick = random.Random(count)
    pairs = zip(pick.sample(pages, count), pick.sample(pages, count), strict=True)
    return [(*ours, *theirs, pick.choice([size, size, 1, 777])) for ours, theirs in pairs]


def expected(operation, blocks, ours, theirs):
    for region, at, other, there, size in blocks:
        here, over = ours[region, at : at + size], theirs[other, there : there + size]
        np.copyto(*((here, over) if operation == "READ" else (over, here)))
    return ours, theirs


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("count", [1, 700])
def test_blocks_of_many_regions_with_one_notification(near, far, operation, count):
    near.move(operation, far, scattered(count), b"\0moved\xff")
    assert far.notifications("near") == [b"\0moved\xff"]
    ours, theirs = expected(operation, scattered(count), pattern(1), pattern(2))
    assert (near.memory.contents() == ours).all() and (far.memory.contents() == theirs).all()


def test_blocks_picked_from_prepared_lists(near, far):
    def pages(agent):
        return [(address + at, 8192, 0) for address in agent.addresses for at in range(0, SIZE, 8192)]

    ours, theirs = (
        near.prep_xfer_dlist("", pages(near), "DRAM"),
        near.prep_xfer_dlist("far", pages(far), "DRAM"),
    )
    to, of = [0, 1, 2, 127, 128, 500], [7, 8, 9, 255, 256, 3]
    request = near.make_prepped_xfer("READ", ours, to, theirs, of)
    near.transfer(request)
    near.finish(request)
    wanted = pattern(1).reshape(-1, 8192)
    wanted[to] = pattern(2).reshape(-1, 8192)[of]
    assert (near.memory.contents().reshape(-1, 8192) == wanted).all()


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_blocks_may_overlap_at_their_destination(near, far, operation):
    blocks = [
        (0, 100, 1, 300, 900),
        (0, 0, 1, 200, 500),
        (0, 0, 1, 200, 500),
        (0, 50, 1, 250, 9),
        (1, 0, 2, 0, 8),
    ]
    near.move(operation, far, blocks)
    ours, theirs = expected(operation, blocks, pattern(1), pattern(2))
    assert (near.memory.contents() == ours).all() and (far.memory.contents() == theirs).all()


def test_a_request_is_posted_many_times(near, far):
    request = near.prepare("WRITE", far, WHOLE)
    for turn in range(5):
        near.memory.regions[3][:] = turn
        near.transfer(request, b"turn %d" % turn)
        assert far.notifications("near") == [b"turn %d" % turn]
        assert (far.memory.regions[3] == turn).all()
        near.finish(request)


def test_notifications_keep_their_order_and_name_their_sender(link):
    name = "a long name, ü\n" * 20
    far, near = Agent("far", 2), Agent(name, 1)
    near.add_remote_agent(far.get_agent_metadata())
    sent = [b"", os.urandom(3 << 20), *(b"%d" % number for number in range(3000))]
    for text in sent:
        near.send_notif("far", text)
    assert far.notifications(name, len(sent)) == sent


@pytest.mark.parametrize("connects", [True, False])
def test_a_notification_outlives_its_sender(far, connects):
    near = Agent("near", 1)
    near.add_remote_agent(far.get_agent_metadata())
    if connects:
        near.make_connection("far")
    near.send_notif("far", b"last")
    del near
    assert far.notifications("near") == [b"last"]


def test_an_agent_reaches_itself():
    agent = Agent("alone", 1)
    agent.send_notif("alone", b"first")
    assert agent.get_new_notifs() == {"alone": [b"first"]}
    agent.move("WRITE", agent, [(0, 0, 1, 0, SIZE)], b"second")
    assert agent.notifications("alone") == [b"second"]
    assert (agent.memory.regions[1] == pattern(1)[0]).all()


def test_regions_come_and_go(near, far, capfd):
    near.move("READ", far, WHOLE)
    late = np.full(SIZE, 7, np.uint8)
    registration = far.register_memory([(late.ctypes.data, SIZE, 0, "")], "DRAM")
    far.addresses.append(late.ctypes.data)
    near.add_remote_agent(far.get_partial_agent_metadata(registration))
    near.move("READ", far, [(0, 0, REGIONS, 0, SIZE)])
    assert (near.memory.regions[0] == 7).all()
    far.deregister_memory(registration)
    with pytest.raises(errors.nixlNotFoundError):
        near.move("WRITE", far, [(1, 0, REGIONS, 0, SIZE)])
    assert (late == 7).all() and "sennit: " in capfd.readouterr().err
    near.move("READ", far, WHOLE)


def test_forgetting_a_peer_leaves_it_its_own_transfers(near, far):
    far.add_remote_agent(near.get_agent_metadata())
    near.move("READ", far, scattered(3))
    near.remove_remote_agent("far")
    far.move("READ", near, WHOLE, b"still")
    assert near.notifications("far") == [b"still"]
    near.add_remote_agent(far.get_agent_metadata())
    near.move("READ", far, WHOLE)


@pytest.mark.parametrize("mode", ["NONE", "STRICT", "RW"])
def test_lock_modes(far, mode):
    near = Agent("near", 1, sync_mode=nixl.nixl_thread_sync_t[f"NIXL_THREAD_SYNC_{mode}"])
    near.add_remote_agent(far.get_agent_metadata())

    def read(region):
        for at in range(0, SIZE, SIZE // 16):
            near.move("READ", far, [(region, at, region, at, SIZE // 16)], b"read")

    with ThreadPoolExecutor(1 if mode == "NONE" else REGIONS) as pool:
        list(pool.map(read, range(REGIONS)))
    assert (near.memory.contents() == pattern(2)).all()
    assert len(far.notifications("near", 16 * REGIONS)) == 16 * REGIONS


def test_no_call_waits_for_a_stopped_peer(link, serve):
    far, near = serve("far", 2), Agent("near", 1, options={"connect_timeout": "1h"})
    far.stop()
    near.add_remote_agent(far.metadata)
    near.make_connection("far")
    dropped = near.prepare("READ", far, WHOLE[:1], b"dropped")
    kept = near.prepare("READ", far, WHOLE[1:], b"kept")
    assert near.transfer(dropped) == near.transfer(kept) == near.check_xfer_state(kept) == "PROC"
    dropped.release()
    far.resume()
    # Neither agent makes a call meanwhile.
    until(lambda: (near.memory.contents()[1:] == pattern(2)[1:]).all())
    assert far.notifications("near") == ["kept"]
    assert (near.memory.regions[0] == pattern(1)[0]).all()


def test_an_agent_ends_while_it_dials(link, serve):
    far, near = serve("far", 2), Agent("near", 1, options={"connect_timeout": "1h"})
    far.stop()
    near.add_remote_agent(far.metadata)
    near.make_connection("far")
    before = len(os.listdir("/proc/self/task"))
    del near
    until(lambda: len(os.listdir("/proc/self/task")) < before)


def test_a_release_in_flight_gives_the_memory_back(serve):
    far, near = serve("far", 2), Agent("near", 1, options={"links": "tcp"})
    near.add_remote_agent(far.metadata)
    near.move("READ", far, [(0, 0, 0, 0, 1)])
    far.stop()
    request = near.prepare("READ", far, WHOLE[1:], b"dropped")
    assert near.transfer(request) == "PROC"
    request.release()
    far.resume()
    near.move("READ", far, WHOLE[:1], b"next")
    assert far.notifications("near") == ["next"]
    assert (near.memory.contents()[1:] == pattern(1)[1:]).all()


@pytest.mark.parametrize("met", [True, False])
def test_a_restarted_peer_is_loaded_again(link, serve, met, capfd):
    far, near = serve("far", 2), Agent("near", 1, options={"connect_timeout": "20s" if met else "2s"})
    if met:
        near.add_remote_agent(far.metadata)
        near.move("READ", far, WHOLE)
    far.kill()
    near.add_remote_agent(far.metadata)
    with pytest.raises(errors.nixlRemoteDisconnectError):
        near.move("READ", far, WHOLE)
    assert " far: " in capfd.readouterr().err
    if near.check_remote_metadata("far"):  # Only NIXL 1.4 forgets it by itself.
        near.remove_remote_agent("far")
    far = serve("far", 3)
    near.add_remote_agent(far.metadata)
    near.move("READ", far, WHOLE)
    assert (near.memory.contents() == pattern(3)).all()


def test_a_peer_that_was_unreachable_is_loaded_again(serve):
    far, near = serve("far", 2), Agent("near", 1, options={"connect_timeout": "2s"})
    near.add_remote_agent(far.metadata)
    failed = near.prepare("READ", far, WHOLE)
    # A stopped peer on this host would be waited for, so the dial gets no socket instead.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A limit below the few descriptors that a thread waits on would make poll() itself fail.
    os.close(lowest_free := os.open("/", os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        with pytest.raises(errors.nixlRemoteDisconnectError):
            near.transfer(failed)
            near.finish(failed)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    if near.check_remote_metadata("far"):
        near.remove_remote_agent("far")
    near.add_remote_agent(far.metadata)
    near.send_notif("far", b"back")
    near.move("READ", far, WHOLE)
    assert far.notifications("near") == ["back"] and (near.memory.contents() == pattern(2)).all()


def test_the_child_of_a_fork_may_drop_the_agent(far):
    near = Agent("near", 1)
    near.add_remote_agent(far.get_agent_metadata())
    if (child := os.fork()) == 0:
        del near
        os._exit(0)
    assert (
        until(lambda: time.sleep(0.01) or os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG)).si_status == 0
    )
    near.move("READ", far, WHOLE)


def test_options_are_settings(link, capfd):
    far, near = Agent("far", 2), Agent("near", 1, options={"stats": "on"})
    assert near.get_backend_params("SENNIT") == {"stats": "on"}
    near.add_remote_agent(far.get_agent_metadata())
    near.move("READ", far, WHOLE)
    del near
    assert f"far link {link} " in capfd.readouterr().err
    with pytest.raises(errors.nixlBackendError):
        Agent("near", 1, options={"linsk": "tcp"})
    assert "links" in capfd.readouterr().err.lower()


def test_host_memory_is_not_taken_for_a_gpus(capfd):
    agent, memory = Agent("alone", 1), np.zeros(64)
    with pytest.raises(errors.nixlBackendError):
        agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "VRAM")
    assert "as DRAM" in capfd.readouterr().err
