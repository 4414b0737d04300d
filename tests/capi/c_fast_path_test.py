"""Guards the C interface's path for an 8-byte message on shared memory, by counts of instructions.

A send is sennit_try_send. A receive is sennit_recv and sennit_wait, with the polling that this does.
"""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = Path(os.environ["SENNIT_BUILD"]) / "bin/c_fast_path"
MESSAGES = 25600
SEND, RECEIVE = ["sennit_try_send"], ["sennit_recv", "sennit_wait"]
SEND_WITH_REQUEST = ["sennit_send"]
# Calls, messages in flight, most instructions. A lone message pays for a whole poll.
LIMITS = [(SEND, 64, 130), (RECEIVE, 64, 250), (SEND, 1, 130), (RECEIVE, 1, 560)]
LIMITS += [(SEND_WITH_REQUEST, 64, 200)]


def instructions(calls, window):
    with tempfile.NamedTemporaryFile("r") as log:
        words = ["valgrind", "-q", "--tool=callgrind", "--fair-sched=yes", f"--callgrind-out-file={log.name}"]
        words += [f"--toggle-collect={call}" for call in calls]
        mode = ["requests"] if calls == SEND_WITH_REQUEST else []
        subprocess.run([*words, PROGRAM, str(window), str(MESSAGES), *mode], check=True, timeout=200)
        return int(re.search(r"^totals: (\d+)", Path(log.name).read_text(), re.M)[1]) / MESSAGES


class FastPath(unittest.TestCase):
    def test_a_message_costs_no_more_than_its_limit(self):
        for calls, window, most in LIMITS:
            with self.subTest(calls=calls, window=window):
                # Load can add idle polls to a run, and never takes work away.
                count = min(instructions(calls, window) for _ in range(3))
                print(f"{' and '.join(calls)}, {window} in flight: {count:.0f} instructions")
                self.assertGreater(count, 50, "the counted calls were not found")
                self.assertLessEqual(count, most)


if __name__ == "__main__":
    unittest.main()
