import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

os.environ["NIXL_LOG_LEVEL"] = "ERROR"


class Server:
    """An agent in another process, which makes no call unless it is asked for notifications."""

    def __init__(self, name, *arguments):
        self.name = name
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("agents.py"), name, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        metadata, self.kind, *addresses = self.process.stdout.readline().split()
        self.metadata, self.addresses = bytes.fromhex(metadata), list(map(int, addresses))

    def notifications(self, sender):
        print(sender, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().split()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def serve():
    servers = []

    def start(*arguments):
        servers.append(Server(*arguments))
        return servers[-1]

    yield start
    for server in servers:
        with server.process:
            server.process.kill()


@pytest.fixture(params=["shm", "tcp"])
def link(request, monkeypatch):
    monkeypatch.setenv("FI_SENNIT_LINKS", request.param)
    return request.param
