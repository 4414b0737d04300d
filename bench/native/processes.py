"""The processes of a comparison from Python. Each answers a line of input with a line of JSON."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

PATIENCE_S = 120

# The fastest settings that were found for each peer.
QUIET = {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR", "MC_FORCE_TCP": "1", "OPENBLAS_NUM_THREADS": "1"}
SETTINGS = {
    "shm": {"UCX_MM_SEG_SIZE": "64k"},
    "tcp": {
        "FI_SENNIT_LINKS": "tcp",
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "test0",
        "UCX_TCP_TX_SEG_SIZE": "256k",
        "UCX_TCP_RX_SEG_SIZE": "256k",
    },
}


class Side:
    def __init__(self, script: str, words: list[str], link: str, cleanup: ExitStack) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-B", Path(__file__).with_name(script), *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=QUIET | SETTINGS[link] | dict(os.environ),
        )
        cleanup.callback(self.process.wait)
        cleanup.callback(self.process.kill)

    def tell(self, command: str, argument: object = None, answered: bool = False) -> None:
        print(json.dumps([command, argument, answered]), file=self.process.stdin, flush=True)

    def ask(self, command: str, argument: object = None) -> Any:
        assert self.process.stdout
        self.tell(command, argument, answered=True)
        ready = select.select([self.process.stdout], [], [], PATIENCE_S)[0]
        if not (line := ready and self.process.stdout.readline()):
            raise RuntimeError(f"it ended, or gave no answer to '{command}' in {PATIENCE_S} s")
        return json.loads(line)


@contextmanager
def turn_of(sides: list[Side]) -> Iterator[None]:
    """They are stopped outside their turn, since some stacks spin when idle."""
    for side in sides:
        side.process.send_signal(signal.SIGCONT)
    try:
        yield
    finally:
        for side in sides:
            side.process.send_signal(signal.SIGSTOP)


def take_output() -> TextIO:
    """Keeps standard output for the answers, since the peers log to it."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return answers


def serve(commands: dict[str, Callable[[Any], object]], answers: TextIO) -> None:
    for line in sys.stdin:
        command, argument, answered = json.loads(line)
        answer = commands[command](argument)
        if answered:
            print(json.dumps(answer), file=answers)
