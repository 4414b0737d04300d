"""No message is lost, torn or out of order when programs time out, cancel, close or exit."""

import asyncio
import contextlib
import json
import signal
import subprocess
import time

import numpy as np
import pytest
import sennit
from conftest import PATIENCE
from test_endpoints import EXAMPLES

SIZES = [8, 100_000, 8 << 20]


def arrive(peer, far):
    """Returns once the far end has had all that was posted before."""
    peer.send(b"", tag=99).wait(PATIENCE)
    far.recv(tag=99).wait(PATIENCE)


@pytest.mark.parametrize("unread", [False, True])
def test_a_send_that_is_done_arrives_however_its_process_ends(link, near, start, unread):
    code = """
        import os
        peer = sennit.Endpoint().connect(sys.argv[1])
        for request in [peer.send(bytes([number]) * 100) for number in range(100)]:
            request.wait()
        os._exit(0)
    """
    program = start(near.address, code=code)
    first = near.recv().wait(PATIENCE)
    while unread and program.process.poll() is None:
        first.source.send(b"input that makes the kernel reset the connection")
        time.sleep(0.001)
    assert program.process.wait(PATIENCE) == 0
    assert [near.recv().wait(PATIENCE).data[0] for _ in range(99)] == list(range(1, 100))


def test_exit_hooks_can_use_an_endpoint_whenever_they_were_registered(link, near, start):
    code = """
import atexit, sys
atexit.register(lambda: peer.send(b"early hook").wait(60))
import sennit
peer = sennit.Endpoint().connect(sys.argv[1])
atexit.register(lambda: peer.send(b"late hook").wait(60))
peer.send(bytes(4 << 20))
"""
    program = start("-c", code, near.address, stderr=subprocess.STDOUT)
    got = [near.recv().wait(PATIENCE).data for _ in range(3)]
    assert got == [bytes(4 << 20), b"late hook", b"early hook"]
    assert (program.line(), program.process.wait(PATIENCE)) == ("", 0)


def test_a_close_that_gives_up_says_how_much_and_fails_that_receive(link, near, start):
    code = """
        with sennit.Endpoint(close_timeout="200 ms") as endpoint:
            peer = endpoint.connect(sys.argv[1])
            peer.send(bytes(4 << 20), tag=1)
            peer.send(b"second", tag=1).wait()
    """
    program = start(near.address, code=code, stderr=subprocess.STDOUT)
    assert f"dropped {4 << 20} bytes" in program.line()
    assert program.process.wait(PATIENCE) == 0
    with pytest.raises(sennit.PeerLostError):
        near.recv(tag=1).wait(PATIENCE)
    assert near.recv(tag=1).wait(PATIENCE).data == b"second"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("idiom", ["temporary", "rebound", "same buffer", "polled buffer", "asyncio"])
def test_a_loop_of_timeouts_loses_nothing(link, near, start, size, idiom):
    code = """
        import time
        peer = sennit.Endpoint().connect(sys.argv[1])
        for number in range(40):
            time.sleep(number % 4 / 2000)
            peer.send(bytes([number]) * int(sys.argv[2]), number).wait()
    """
    start(near.address, size, code=code)
    room, got, request = bytearray(size), [], None
    deadline = time.monotonic() + PATIENCE

    async def take():
        return await asyncio.wait_for(near.recv(), 0.0005)

    while len(got) < 40 and time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError, asyncio.TimeoutError):
            if idiom == "asyncio":
                status = asyncio.run(take())
            elif idiom == "temporary":
                status = near.recv().wait(0.0002)
            else:
                time.sleep(0.0005)  # The last request is still open, and may take a message.
                request = near.recv(None if idiom == "rebound" else room)
                if idiom == "polled buffer" and not request.done() and len(got) % 2 and size == 8:
                    continue
                status = request.wait(0.002)
            assert (status.data or room) == bytes([status.tag]) * size
            got.append(status.tag)
    assert got == list(range(40))


def test_a_message_that_is_given_back_keeps_its_place(link, peer, far):
    first, second = far.recv(), far.recv(bytearray(8))
    for text in (b"one", b"two", b"three"):
        peer.send(text, tag=len(text) + text[1])
    first_of_all = ord("n") + 3
    peer.notify(b"").wait(PATIENCE)
    far.notification().wait(PATIENCE)
    del first
    assert second.wait(PATIENCE).tag == first_of_all
    assert [far.recv().wait(PATIENCE).data for _ in range(2)] == [b"two", b"three"]


def test_receives_with_and_without_a_buffer_match_in_the_order_of_posting(link, peer, far):
    room = bytearray(6)
    header, body = far.recv(), far.recv(room)
    peer.send(b"header")
    peer.send(b"tensor")
    assert (header.wait(PATIENCE).data, body.wait(PATIENCE).size, room) == (b"header", 6, b"tensor")


@pytest.mark.parametrize("timeout", [0, 0.1])
def test_a_cancelled_send_is_whole_or_fails(link, near, start, timeout):
    code = """
        endpoint = sennit.Endpoint()
        room = bytearray(32 << 20)
        request = endpoint.recv(room, tag=1)
        print(endpoint.address)
        endpoint.recv(tag=2).wait()
        try:
            request.wait(5)
            print(sorted(set(room)))
        except sennit.Error as error:
            print(error.code)
    """
    receiver = start(code=code)
    peer = near.connect(receiver.line())
    peer.send(b"", tag=3).wait(PATIENCE)
    receiver.stop()
    values = np.ones(32 << 20, np.uint8)

    async def send():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(peer.send(values, tag=1), timeout)

    asyncio.run(send())
    values[:] = 2
    receiver.process.send_signal(signal.SIGCONT)
    peer.send(b"", tag=2).wait(PATIENCE)
    assert receiver.line() == "canceled"


def test_a_stopped_writer_changes_no_closed_region(near, start):
    code = """
        remote = sennit.Endpoint().connect(sys.argv[1]).attach(bytes.fromhex(sys.argv[2]))
        ones = b"\\1" * remote.size
        try:
            while True:
                remote.write(ones).wait()
        except sennit.RegionError:
            print("closed")
    """
    for _ in range(3):
        region = near.allocate(32 << 20)
        values = region.numpy()
        writer = start(near.address, region.handle.hex(), code=code)
        deadline = time.monotonic() + PATIENCE
        while not values[-1] and time.monotonic() < deadline:
            time.sleep(0.001)
        writer.stop()
        region.close()
        values[:] = 0
        writer.process.send_signal(signal.SIGCONT)
        assert (writer.line(), values.any()) == ("closed", False)


def test_blocks_that_overlap_at_their_destination_are_refused(link, peer, far):
    region = far.allocate(4096)
    remote, local = peer.attach(region.handle), bytearray(4096)
    with pytest.raises(sennit.ArgumentError, match="overlap at offset 60 of the remote region"):
        remote.write(local, local_offsets=[0, 100], remote_offsets=[60, 0], sizes=64)
    with pytest.raises(sennit.ArgumentError, match="local buffer"):
        remote.prepare_read(local, local_offsets=[64, 0, 64], remote_offsets=[0, 64, 128], sizes=64)
    assert (
        remote.read(local, local_offsets=[64, 0], remote_offsets=[0, 0], sizes=64).wait(PATIENCE).size == 128
    )


def test_a_timeout_says_what_is_waited_for(link, near, start, monkeypatch):
    monkeypatch.setenv("FI_SENNIT_ATTACH", "off")
    code = """
        endpoint = sennit.Endpoint(name="decode-3")
        region = endpoint.register(bytearray(16 << 20))
        print(endpoint.address, region.handle.hex())
        input()
    """
    target = start(code=code)
    address, handle = target.line().split()
    peer = near.connect(address)
    target.stop()
    remote = peer.attach(bytes.fromhex(handle))
    assert peer.name == "decode-3"
    with pytest.raises(TimeoutError, match="read of 16 MiB from peer decode-3, 0 bytes moved"):
        remote.read(bytearray(16 << 20)).wait(0.05)


def test_closing_a_peer_drops_what_it_left(link, peer, far):
    peer.send(b"unwanted")
    arrive(peer, far)
    [client] = far.peers
    waiting = client.recv(tag=5)
    client.close()
    with pytest.raises(sennit.CancelledError):
        waiting.wait(PATIENCE)
    with pytest.raises(sennit.PeerLostError):
        peer.recv().wait(PATIENCE)
    assert not far.recv().done() and far.peers == []


def test_the_prefill_example_frees_the_pages_of_the_prompt_that_was_read(near, start, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "kv_cache")
    import paged

    start(EXAMPLES / "kv_cache/prefill.py", 7005)
    peer = near.connect("127.0.0.1:7005")

    def ask(prompt):
        peer.send(json.dumps({"prompt": prompt, "page_count": paged.PAGES // 2}).encode(), paged.ASK)
        return json.loads(peer.recv(tag=paged.READY).wait(PATIENCE).data)

    _, second = ask(1), ask(2)
    peer.notify(str(second["ticket"]).encode())
    assert sorted(ask(3)["pages"]) == sorted(second["pages"])
