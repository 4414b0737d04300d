"""Peers that come and go, tagged notifications, and waiting for several requests."""

import asyncio
import contextlib
import signal
import sys
import time

import pytest
import sennit
from conftest import PATIENCE
from test_delivery import arrive


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_connect_accept_and_loss(link, near):
    async def main():
        accepting, ours = asyncio.ensure_future(near.accept()), near.accept()
        with sennit.Endpoint(name="worker") as worker:
            server = await worker.connect_async(near.address)
            client = await accepting
            assert (client.name, near.peers, worker.peers) == ("worker", [client], [server])
            assert not ours.done() and not worker.accept().done()
            lost = [client.lost(), client.lost(), server.lost()]
            assert not any(request.done() for request in lost)
            server.close()
            errors = await asyncio.gather(*lost, client.lost())
        assert [error.code for error in errors] == ["peer_lost", "peer_lost", "canceled", "peer_lost"]
        assert "worker" in str(errors[0])
        near.close()
        with pytest.raises(sennit.CancelledError):
            await ours

    run(main())


def test_a_killed_peer_ends_the_wait_for_its_loss(link, near, start):
    client = start(near.address, code="peer = sennit.Endpoint().connect(sys.argv[1]); print(); input()")

    async def main():
        peer = await near.accept()
        asyncio.get_running_loop().call_later(0.05, client.kill)
        assert isinstance(await peer.lost(), sennit.PeerLostError)

    client.line()
    run(main())
    assert near.statistics.peers_lost == 1


def test_accept_misses_no_client_that_has_something_to_say(link, near):
    unseen = near.accept()
    for name in ("spoke", "silent"):
        with sennit.Endpoint(name=name) as client:
            server = client.connect(near.address)
            if name == "spoke":
                server.send(b"last words").wait(PATIENCE)
    deadline = time.monotonic() + PATIENCE
    while near.peers and time.monotonic() < deadline:
        time.sleep(0.001)
    del unseen
    assert near.accept().wait(PATIENCE).recv().wait(PATIENCE).data == b"last words"
    assert not near.accept().done()


def test_a_connect_leaves_the_loop_free(near):
    async def main():
        connecting = near.connect_async("127.0.0.1:7010")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(near.connect_async("127.0.0.1:7010"), 0.02)
        with pytest.raises(sennit.TimedOutError):
            await near.connect_async("127.0.0.1:7010", timeout=0.02)
        assert [request.kind for request in near.pending()] == ["connect"]
        with sennit.Endpoint(listen=7010, name="late"):
            assert (await connecting).name == "late"

    sennit.Endpoint(listen=7010).close()  # It makes the key file.
    run(main())


def test_notifications_match_by_tag(link, peer, far):
    for tag in (1, 0x21, 3):
        peer.notify(bytes([tag]), tag=tag)
    got = far.notification(tag=3).wait(PATIENCE)
    assert (got.tag, got.data) == (3, b"\3")
    assert got.source.notification(0x20, ignore=0xF).wait(PATIENCE).tag == 0x21
    assert not far.notification(tag=3).done() and not far.recv(tag=1).done()
    assert far.notification().wait(PATIENCE).tag == 1


def test_asyncio_wait_takes_requests(link, peer, far):
    async def main():
        one, two, cut = far.recv(tag=1), far.notification(tag=2), far.recv(bytearray(1), tag=3)
        assert await asyncio.wait([one, two], timeout=0.01) == (set(), {one, two})
        with pytest.raises(asyncio.InvalidStateError):
            one.result()
        asyncio.get_running_loop().call_later(0.01, peer.notify, b"two", 2)
        assert await asyncio.wait([one, two], return_when=asyncio.FIRST_COMPLETED) == ({two}, {one})
        assert (two.cancel(), two.result().data, two.exception()) == (False, b"two", None)

        sent = peer.send(b"long", 3)
        done, pending = await asyncio.wait([one, cut, sent], return_when=asyncio.FIRST_EXCEPTION)
        assert cut in done and one in pending and isinstance(cut.exception(), sennit.TruncatedError)
        peer.send(b"one", 1)
        arrive(peer, far)
        assert one.cancel() and one.cancelled()
        for kind in (asyncio.CancelledError, sennit.CancelledError):
            with pytest.raises(kind):
                await one
        assert [(await got).data for got in asyncio.as_completed([far.recv()])] == [b"one"]
        assert (await asyncio.shield(peer.send(b"four"))).size == 4

    run(main())


def test_a_request_that_asyncio_wait_left_open_makes_way_for_one_with_its_buffer(link, peer, far):
    async def main():
        room = bytearray(3)
        _, pending = await asyncio.wait([far.recv(room, 0)], timeout=0.01)
        peer.send(b"one"), peer.send(b"two")
        arrive(peer, far)
        await far.recv(room, 0)
        assert room == b"one"
        del pending
        assert (await far.recv()).data == b"two"

    run(main())


def test_a_cancelled_gather_is_a_cancelled_task_and_loses_nothing(link, peer, far):
    async def gather():
        with contextlib.suppress(sennit.Error):
            await asyncio.gather(far.recv(tag=1), far.recv(tag=2))

    async def main():
        task = asyncio.create_task(gather())
        await peer.send(b"kept", 1)
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and far.pending() == []
        assert (await far.recv()).data == b"kept"

    run(main())


@pytest.mark.parametrize("ending", [asyncio.TimeoutError, sennit.TruncatedError])
def test_a_gather_that_fails_gives_back_a_message_that_was_there_before_it(link, peer, far, ending):
    async def main():
        peer.send(b"kept", 1)
        if ending is sennit.TruncatedError:
            peer.send(b"long", 2)
        arrive(peer, far)
        with contextlib.suppress(ending):
            await asyncio.wait_for(asyncio.gather(far.recv(bytearray(4), 1), far.recv(bytearray(1), 2)), 0.05)

    run(main())
    assert far.recv().wait(PATIENCE).data == b"kept"


def test_a_receive_that_gather_has_left_ends_with_its_loop(link, peer, far):
    async def main():
        peer.send(b"long", 1)
        await asyncio.gather(far.recv(bytearray(1), 1), far.recv(tag=2))

    with pytest.raises(sennit.TruncatedError):
        run(main())
    assert far.pending() == []
    peer.send(b"next", 2)
    assert far.recv().wait(PATIENCE).data == b"next"


def test_a_plain_await_hears_of_a_cancel_as_an_error_of_sennit_s(near):
    async def main():
        request = near.recv()
        asyncio.get_running_loop().call_soon(request.cancel)
        with pytest.raises(sennit.CancelledError) as caught:
            await request
        assert not isinstance(caught.value, asyncio.CancelledError)

    run(main())


def test_a_loop_that_is_not_running_yet_takes_a_request(peer, far):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.call_later(0.01, peer.send, b"late")
        assert loop.run_until_complete(far.recv()).data == b"late"
    assert sys.modules["sennit._loop"]._watchers.get(far) is None


def test_a_message_costs_the_same_however_many_tasks_are_idle(peer, far):
    """By the lines of Python that run, which load does not change. bench/native/awaiters has the times."""

    async def idle(request):
        await request

    async def lines_for_a_message(count):
        kinds = (lambda tag: far.recv(tag=tag), lambda tag: far.notification(tag), lambda _: client.lost())
        tasks = [asyncio.create_task(idle(kinds[tag % 3](tag))) for tag in range(1, count + 1)]
        await asyncio.sleep(0.01)
        counts = []

        def trace(*_event):
            counts[-1] += 1
            return trace

        for _ in range(20):
            counts.append(0)
            sys.settrace(trace)
            asyncio.get_running_loop().call_soon(peer.send, b"")
            await far.recv(tag=0)
            sys.settrace(None)
        assert len(far.pending()) == count
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return min(counts)

    arrive(peer, far)
    [client] = far.peers
    assert 0 < run(lines_for_a_message(5000)) <= run(lines_for_a_message(3)) * 1.5


def test_wait_all(link, peer, far):
    receives = [far.recv(tag=tag) for tag in range(3)]
    results = sennit.wait_all([*receives, *(peer.send(bytes(tag), tag) for tag in (2, 1, 0))], PATIENCE)
    assert [status.size for status in results] == [0, 1, 2, 2, 1, 0]
    assert sennit.wait_all(iter(())) == []

    cut, whole = far.recv(bytearray(1)), far.recv()
    peer.send(b"long"), peer.send(b"whole")
    with pytest.raises(sennit.TruncatedError):
        sennit.wait_all([cut, whole])
    assert whole.done() and whole.wait().data == b"whole"
    with pytest.raises(TypeError, match="takes requests, not int"):
        sennit.wait_all([whole, 1])


def test_a_wait_all_that_times_out_uses_no_message_up(link, peer, far):
    room = bytearray(3)
    requests = [far.recv(room, 0), far.recv(tag=5)]
    peer.send(b"one"), peer.send(b"two")
    arrive(peer, far)
    with pytest.raises(TimeoutError, match="with the tag 5"):
        sennit.wait_all(requests, 0.01)
    requests = [far.recv(room, 0), far.recv(tag=0)]
    assert (sennit.wait_all(requests, PATIENCE)[1].data, room) == (b"two", b"one")


def test_wait_any(link, near, peer, far):
    requests = [far.recv(tag=1), far.notification(), far.recv(bytearray(1), tag=3), far.accept()]
    assert sennit.wait_any(requests, PATIENCE) is requests[3]
    del requests[3]
    with pytest.raises(TimeoutError):
        sennit.wait_any(requests, 0.01)
    peer.notify(b"")
    assert sennit.wait_any(requests, PATIENCE) is requests.pop(1)
    peer.send(b"long", 3)
    with pytest.raises(sennit.TruncatedError):
        sennit.wait_any(requests, PATIENCE).wait()
    sent = peer.send(b"")
    assert sennit.wait_any([peer.recv(), sent], PATIENCE) is sent
    for wrong in ([], [requests[0], near.recv()]):
        with pytest.raises(sennit.ArgumentError):
            sennit.wait_any(wrong)


def test_a_transfer_that_asyncio_cancels_lets_go_of_its_buffer(link, near, start):
    code = """
        endpoint = sennit.Endpoint()
        region = endpoint.register(bytearray(1 << 20))
        print(endpoint.address, region.handle.hex())
        input()
    """
    target = start(code=code)
    address, handle = target.line().split()
    remote, room = near.connect(address).attach(bytes.fromhex(handle)), bytearray(1 << 20)
    target.stop()

    async def main():
        # Its notification cannot be confirmed, or taken in, while the target is stopped.
        request = remote.read(room, notify=bytes(4 << 20))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(request, 0.05)
        room.clear()
        assert near.pending() == []

    run(main())
    target.process.send_signal(signal.SIGCONT)
