"""Transfers between processes, waiting, asyncio, and peers that die."""

import ast
import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sennit
from conftest import PATIENCE

EXAMPLES = Path(__file__).parents[3] / "examples"
BLOCKS, WORDS = 2000, 1024

# It shares a region, and then makes no call until it is given a line.
TARGET = f"""
    import numpy as np
    with sennit.Endpoint() as endpoint:
        values = np.arange({BLOCKS * WORDS})
        region = endpoint.register(values)
        if sys.argv[1] == "allocate":
            region = endpoint.allocate(values.nbytes)
            region.numpy(int)[:] = values
            values = region.numpy(int)
        print(endpoint.address, region.handle.hex())
        input()
        print(endpoint.notification().wait().data, values.sum())
"""


def attach(endpoint, target):
    address, handle = target.line().split()
    peer = endpoint.connect(address)
    return peer, peer.attach(bytes.fromhex(handle))


@pytest.mark.parametrize("memory", ["register", "allocate"])
def test_scatter_with_a_target_that_does_not_poll(link, near, start, memory):
    target = start(memory, code=TARGET)
    peer, remote = attach(near, target)
    assert (peer.path.link, remote.mapped) == (link, (link, memory) == ("shm", "allocate"))
    local = np.zeros((BLOCKS, WORDS), int)
    cache = near.register(local)
    ours, theirs = np.random.permutation(BLOCKS), np.random.permutation(BLOCKS)
    blocks = {"local_offsets": ours * 8192, "remote_offsets": theirs * 8192, "sizes": 8192}
    assert remote.read(cache, **blocks).wait(PATIENCE).size == local.nbytes
    assert (local[ours] == np.arange(local.size).reshape(local.shape)[theirs]).all()

    transfer = remote.prepare_write(cache, **blocks)
    for notify in (None, b"request 17"):
        local += 1
        transfer.post(notify=notify).wait(PATIENCE)
    target.say("")
    assert target.line() == f"b'request 17' {local.sum()}"
    assert peer.statistics.bytes_sent >= 2 * local.nbytes


def test_mapped_memory_needs_no_help(near, start):
    target = start("allocate", code=TARGET)
    _, remote = attach(near, target)
    target.stop()
    assert remote.fetch_add(8, -3).wait(PATIENCE).value == 1
    assert remote.compare_exchange(8, -2, 77).wait(PATIENCE).value == 2**64 - 2
    assert remote.exchange(8, 1).wait(PATIENCE).value == 77
    got = np.zeros(BLOCKS * WORDS, int)
    remote.read(got).wait(PATIENCE)
    assert (got == np.arange(got.size)).all()


@pytest.mark.parametrize("memory", ["register", "allocate"])
def test_a_dead_peer_raises_its_own_exception(link, near, start, memory):
    target = start(memory, code=TARGET)
    peer, remote = attach(near, target)
    waiting = peer.recv()
    remote.read(bytearray(8)).wait(PATIENCE)
    target.kill()
    for request in (remote.read(bytearray(8)), waiting, peer.notification()):
        with pytest.raises(sennit.PeerLostError):
            request.wait(PATIENCE)
    with pytest.raises(sennit.PeerLostError) as caught:
        peer.send(b"").wait(PATIENCE)
    assert isinstance(caught.value, ConnectionError) and not peer.alive and near.peers == []


def test_connections_that_fail(near, far):
    far.close()
    with pytest.raises(sennit.UnreachableError):
        near.connect(far.address)
    with pytest.raises(TimeoutError):
        near.connect("127.0.0.1:7001", timeout=0.05)
    with pytest.raises(ValueError, match="HOST:PORT"):
        near.connect("nowhere")
    with pytest.raises(ValueError, match="FI_SENNIT_LINKS"):
        sennit.Endpoint(link="tcp")
    with pytest.raises(sennit.CancelledError, match="closed"):
        far.recv()


def test_a_chosen_port_and_settings():
    with sennit.Endpoint(listen=7002) as server, sennit.Endpoint(links=["tcp"], attach=False) as client:
        peer = client.connect("localhost:7002")
        peer.send(b"any size", tag=0x1F).wait(PATIENCE)
        got = server.recv(tag=0x10, ignore=0xF).wait(PATIENCE)
        assert (got.data, got.tag, server.port, peer.path.link) == (b"any size", 0x1F, 7002, "tcp")
        assert {got.source} == set(server.peers)
        assert client.connect(server.address) == peer


def test_timeouts_cancels_and_truncation(peer, far):
    with pytest.raises(TimeoutError):
        far.recv(bytearray(8)).wait(timeout=0.01)
    canceled, kept = far.recv(), far.recv(bytearray(2))
    canceled.cancel()
    with pytest.raises(sennit.CancelledError):
        canceled.wait(PATIENCE)
    assert not kept.done()
    peer.send(b"long")
    with pytest.raises(sennit.TruncatedError, match="4 bytes"):
        kept.wait(PATIENCE)


def test_waiting_sleeps_and_lets_other_threads_run(link, peer, far):
    def wait():
        far.recv().wait(PATIENCE)
        return time.thread_time()

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait)
        time.sleep(0.5)
        peer.send(b"").wait(PATIENCE)
        assert waiting.result() < 0.1


@pytest.mark.parametrize("call", ["endpoint.recv().wait()", "endpoint.connect('127.0.0.1:7003')"])
def test_ctrl_c_ends_a_wait(start, call):
    code = f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        endpoint = sennit.Endpoint(connect_timeout="10 min")
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            {call}
        except KeyboardInterrupt:
            sys.exit(3)
    """
    assert start(code=code).process.wait(PATIENCE) == 3


def test_ctrl_c_ends_an_attach(start):
    code = """
        endpoint = sennit.Endpoint()
        region = endpoint.allocate(8)
        print(endpoint.address, region.handle.hex())
        input()
    """
    target = start(code=code)
    code = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        peer = sennit.Endpoint().connect(sys.argv[1])
        print()
        input()
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            peer.attach(bytes.fromhex(sys.argv[2]), 600)
        except KeyboardInterrupt:
            sys.exit(3)
    """
    program = start(*target.line().split(), code=code)
    program.line()
    target.stop()
    program.say("")
    assert program.process.wait(PATIENCE) == 3


def test_closing_ends_another_thread_s_wait(near):
    request = near.recv()
    threading.Timer(0.05, near.close).start()
    with pytest.raises(sennit.CancelledError):
        request.wait(PATIENCE)


def test_exit_is_quiet_and_delivers(link, near, start):
    code = """
        import threading
        endpoint = sennit.Endpoint()
        threading.Thread(target=endpoint.recv().wait, daemon=True).start()
        peer = endpoint.connect(sys.argv[1])
        for number in range(50):
            peer.send(bytes([number])).wait()
    """
    program = start(near.address, code=code, stderr=subprocess.STDOUT)
    assert (program.line(), program.process.wait(PATIENCE)) == ("", 0)
    assert [near.recv().wait(PATIENCE).data[0] for _ in range(50)] == list(range(50))


def test_a_forked_child_leaves_the_parent_s_endpoint_alone(start):
    code = """
        import os
        endpoint = sennit.Endpoint()
        region = endpoint.allocate(8)
        memoryview(region)[0] = 5
        peer = endpoint.connect(endpoint.address)
        if os.fork() == 0:
            try:
                peer.send(b"")
            except ValueError as error:
                print(error)
            sys.exit()
        os.wait()
        print(peer.attach(region.handle).fetch_add(0, 1).wait(60).value)
    """
    program = start(code=code)
    assert "fork" in program.line()
    assert program.line() == "5"


def test_asyncio(link, peer, near, far):
    region = far.allocate(8 << 20)
    remote = peer.attach(region.handle)

    async def echo():
        while True:
            got = await far.recv()
            await got.source.send(got.data, got.tag)

    async def ask(tag):
        for size in (1, 300_000):
            await peer.send(bytes([tag]) * size, tag)
            assert (await peer.recv(tag=tag)).data == bytes([tag]) * size

    async def main():
        server = asyncio.create_task(echo())
        await asyncio.gather(*map(ask, range(20)))
        server.cancel()

        before = time.thread_time()
        request = far.notification()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(request, 0.5)
        assert time.thread_time() - before < 0.1 and request.done()

        got, _ = await asyncio.gather(far.notification(), remote.write(b"x" * region.size, notify=b"here"))
        assert got.data == b"here" and bytes(region) == b"x" * region.size

        asyncio.get_running_loop().call_later(0.01, far.close)
        outcomes = await asyncio.gather(far.recv(), peer.recv(), return_exceptions=True)
        assert list(map(type, outcomes)) == [sennit.CancelledError, sennit.PeerLostError]

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_the_stubs_name_what_the_module_has():
    stub = ast.parse((Path(sennit.__file__).resolve().parent / "_native.pyi").read_text())
    classes = [node for node in stub.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    assert len(classes) == 7
    for node in classes:
        declared = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
        declared |= {item.target.id for item in node.body if isinstance(item, ast.AnnAssign)}
        actual = set(vars(getattr(sennit, node.name)))
        assert {name for name in declared ^ actual if not name.startswith("__")} == set(), node.name


def test_the_quickstart_which_the_readme_shows():
    assert (EXAMPLES / "quickstart.py").read_text() in (EXAMPLES.parent / "README.md").read_text()
    result = subprocess.run(
        [sys.executable, EXAMPLES / "quickstart.py"], capture_output=True, timeout=PATIENCE
    )
    assert result.stdout.startswith(b"shm: "), result.stderr


def test_the_kv_cache_example_survives_either_restart(start):
    def prefill():
        return start(EXAMPLES / "kv_cache/prefill.py", 7004)

    def decode():
        return start(EXAMPLES / "kv_cache/decode.py", "127.0.0.1:7004")

    def outcome(program):
        while (line := program.line()).startswith("trying again"):
            pass
        return line

    server, client, spare_client = prefill(), decode(), decode()
    client.say(1)
    assert outcome(client) == "prompt 1: 38 pages over shm"
    server.kill()
    client.say(2)
    assert client.line().startswith("trying again: lost peer")
    prefill()
    assert outcome(client) == "prompt 2: 11 pages over shm"
    client.kill()
    spare_client.say(3)
    assert spare_client.line() == "prompt 3: 48 pages over shm"
