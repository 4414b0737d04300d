"""Guards the fast path by counts, which unlike times are the same on a loaded machine.

Each count covers one 8-byte message at both ends: post, inject and poll. Each limit is about 15% above what
GCC 12 gives on x86-64. Lower it when the path gets shorter.
"""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = Path(os.environ["SENNIT_BUILD"]) / "bin/fast_path"
MESSAGES = 2560
# Link, messages in flight, most instructions, most system calls.
LIMITS = [
    ("shm", 1, 1250, 0.01),
    ("shm", 64, 880, 0.01),
    ("tcp", 1, 1600, 2.3),
    ("tcp", 64, 860, 0.2),
]


def trace(tool, link, window):
    with tempfile.NamedTemporaryFile("r") as log:
        words = [word.format(log=log.name) for word in tool.split()]
        subprocess.run([*words, PROGRAM, link, str(window), str(MESSAGES)], check=True, timeout=200)
        return Path(log.name).read_text()


def instructions(link, window):
    tool = "valgrind -q --tool=callgrind --fair-sched=yes --toggle-collect=counted --callgrind-out-file={log}"
    return int(re.search(r"^totals: (\d+)", trace(tool, link, window), re.M)[1]) / MESSAGES


def system_calls(link, window):
    # How often an idle poll yields depends on the machine's load.
    _, between, _ = trace("strace -e trace=!sched_yield -o {log}", link, window).split("getppid()")
    return (between.count("\n") - 1) / MESSAGES


def least(count, link, window, limit):
    """Load can add idle polls to a run, and never takes work away."""
    counts = [count(link, window)]
    while min(counts) > limit and len(counts) < 3:
        counts.append(count(link, window))
    return min(counts)


class FastPath(unittest.TestCase):
    def test_a_message_costs_no_more_than_it_did(self):
        for link, window, most_instructions, most_calls in LIMITS:
            with self.subTest(link=link, window=window):
                counts = (
                    least(instructions, link, window, most_instructions),
                    least(system_calls, link, window, most_calls),
                )
                print(
                    f"{link}, {window} in flight: {counts[0]:.0f} instructions, {counts[1]:.3f} system calls"
                )
                self.assertGreater(counts[0], 50, "the counted function was not found")
                self.assertLessEqual(counts[0], most_instructions)
                self.assertLessEqual(counts[1], most_calls)


if __name__ == "__main__":
    unittest.main()
