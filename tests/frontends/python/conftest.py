import os
import signal
import subprocess
import sys
import textwrap

import pytest
import sennit

PATIENCE = 60


class Program:
    """Another Python process, which is killed when the test ends."""

    def __init__(self, words, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-u", *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )

    def line(self):
        return self.process.stdout.readline().strip()

    def say(self, text):
        print(text, file=self.process.stdin, flush=True)

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start():
    programs = []

    def start_one(*words, code=None, **options):
        source = ["-c", "import sennit, sys\n" + textwrap.dedent(code)] if code else []
        programs.append(Program([*source, *words], **options))
        return programs[-1]

    yield start_one
    for program in programs:
        with program.process:
            program.kill()


@pytest.fixture(autouse=True)
def private_key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FI_SENNIT_KEY_FILE", str(tmp_path / "key"))


@pytest.fixture(params=["shm", "tcp"])
def link(request, monkeypatch):
    monkeypatch.setenv("FI_SENNIT_LINKS", request.param)
    return request.param


@pytest.fixture
def near():
    with sennit.Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def far():
    with sennit.Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def peer(near, far):
    return near.connect(far.address)
