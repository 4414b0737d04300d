"""What an operator can see."""

import dataclasses
import logging
import subprocess
import time

import pytest
import sennit
from conftest import PATIENCE
from test_delivery import arrive


def soon(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def test_what_is_open_and_what_is_unreceived(link, near, peer, far):
    peer.send(b"small", tag=4).wait(PATIENCE)
    peer.send(bytes(4 << 20), tag=5)
    peer.notify(b"hi", tag=6).wait(PATIENCE)
    arrive(peer, far)
    kept = [peer.recv(bytearray(8), tag=9), near.notification(), near.accept(), peer.lost()]
    time.sleep(0.02)
    assert [(one.kind, one.peer, one.tag, one.size, one.moved) for one in near.pending()] == [
        ("send", peer, 5, 4 << 20, 0),
        ("receive", peer, 9, 8, 0),
        ("receive of a notification", None, None, 0, 0),
        ("accept", None, 0, 0, 0),
        ("watch", peer, 0, 0, 0),
    ]
    first = near.pending()[0]
    assert first.waits_for == "the peer to post a matching receive" and 0.02 <= first.age < PATIENCE
    [client] = far.peers
    assert far.unreceived() == [
        sennit.Unreceived("message", client, 4, 5),
        sennit.Unreceived("message", client, 5, 4 << 20),
        sennit.Unreceived("notification", client, 6, 2),
    ]
    sennit.wait_all([far.recv(), far.recv(), far.notification()], PATIENCE)
    assert far.unreceived() == [] and soon(lambda: len(near.pending()) == len(kept))
    near.close()
    assert near.pending() == []


def test_totals_outlast_peers(link, near):
    for _ in range(20):
        with sennit.Endpoint() as client:
            client.connect(near.address).send(b"12345").wait(PATIENCE)
            near.recv().wait(PATIENCE).source.send(b"123").wait(PATIENCE)
            with pytest.raises(sennit.TruncatedError):
                client.recv(bytearray(1)).wait(PATIENCE)
            client.recv()
            assert client.statistics.errors == {"truncated": 1}
    time.sleep(0.8)  # Peers that have closed are forgotten after less than this.
    assert dataclasses.astuple(near.statistics) == (20, 20, 60, 100, 0, 0, 0, 20, 0, {})


def test_a_duration_ends_with_its_request_and_not_with_the_wait(link, peer, far):
    before = time.monotonic()
    request = far.recv(tag=0)
    time.sleep(0.05)
    sent = peer.send(b"")
    sent.wait(PATIENCE), arrive(peer, far)
    longest = time.monotonic() - before
    time.sleep(0.05)
    assert 0 < sent.wait().duration < longest and 0.05 <= request.wait().duration < longest


def test_reprs():
    with sennit.Endpoint(name="trainer", listen=7011) as far, sennit.Endpoint() as near:
        peer = near.connect(far.address)
        region, memory = far.register([bytes(1536), b"", b""], read_only=True), far.allocate(2 << 20)
        remote, request = peer.attach(memory.handle), peer.recv(tag=3)
        assert [
            repr(thing) for thing in (peer, region, remote, remote.prepare_read(bytearray(8)), request)
        ] == [
            "<sennit.Peer 'trainer' over shm>",
            "<sennit.Region: 1.5 KiB in 3 tensors, read-only>",
            "<sennit.Remote: 2 MiB at peer 'trainer', mapped>",
            "<sennit.Transfer: read of 8 B in 1 block>",
            "<sennit.Request: receive from peer trainer with the tag 3, 0 bytes moved, waiting for a "
            "matching message>",
        ]
        assert repr(far) == "<sennit.Endpoint 'trainer' on port 7011, 1 peer>"
        far.peers[0].send(b"x" * 99, 3)
        assert f"tag=3, value=0, source={peer!r}, data=b'{'x' * 40}'..., duration=" in repr(
            request.wait(PATIENCE)
        )
        assert repr(request) == "<sennit.Request: done>"
        request = peer.recv()
    assert repr(request) == "<sennit.Request: failed, canceled>"
    assert (repr(far)[-7:], repr(memory)[-7:], repr(peer)[-5:]) == ("closed>", "closed>", "lost>")


def test_the_logger_hears_of_peers_and_of_dropped_requests_that_fail(link, near, caplog):
    caplog.set_level(logging.INFO, "sennit")
    with sennit.Endpoint(name="decode-3") as far:
        peer = near.connect(far.address)
        assert soon(lambda: f"peer decode-3 uses {link}" in caplog.text)
    peer.lost().wait(PATIENCE)
    peer.notify(b"")
    near.recv()
    assert soon(lambda: "dropped has failed: lost peer decode-3" in caplog.text)
    assert any(message.startswith("lost peer decode-3") for message in caplog.messages)
    assert {(record.name, record.levelname) for record in caplog.records} == {("sennit", "INFO")}


@pytest.mark.parametrize(
    ("set_up", "ending", "line"),
    [
        ("pass", "endpoint.close()", "sennit: warning: closing dropped"),
        ("logging.basicConfig()", "endpoint.close()", "WARNING:sennit:closing dropped"),
        ("logging.basicConfig()", "pass", "sennit: warning: closing dropped"),
        ("logging.getLogger('sennit').setLevel('ERROR')", "endpoint.close()", ""),
    ],
)
def test_a_warning_goes_to_the_logger_or_else_to_standard_error(near, start, set_up, ending, line):
    code = f"""
        import logging
        {set_up}
        endpoint = sennit.Endpoint(close_timeout="100 ms")
        endpoint.connect(sys.argv[1]).send(bytes(4 << 20))
        {ending}
    """
    program = start(near.address, code=code, stderr=subprocess.STDOUT)
    output = program.process.communicate(timeout=PATIENCE)[0]
    assert output.startswith(line) and (output.count("\n"), program.process.returncode) == (bool(line), 0)


def test_a_handler_may_use_the_endpoint_also_in_a_forked_child(start):
    code = """
        import logging, os, threading
        heard = threading.Event()
        class Handler(logging.Handler):
            def emit(self, record):
                endpoint.peers, endpoint.pending()
                heard.set()
        logging.basicConfig(level="INFO", handlers=[Handler()])
        for forks in (True, False):
            heard.clear()
            with sennit.Endpoint() as endpoint:
                endpoint.connect(endpoint.address)
                print(heard.wait(60))
            if forks and os.fork():
                os.wait()
                break
    """
    assert start(code=code).process.communicate(timeout=PATIENCE)[0].split() == ["True", "True"]
