"""The sennit command, a program that the wheel brings along."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    program = Path(__file__).parent / "bin" / "sennit"
    if not program.exists():
        sys.exit(
            "sennit: this package was built without the command. "
            "Install libcli11-dev and nlohmann-json3-dev, and build it again."
        )
    if sys.argv[1:2] in (["nixl"], ["doctor"]):
        os.environ.setdefault("SENNIT_PYTHON", sys.executable)
    # Python ignores these, and a job under `sennit run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["sennit", *sys.argv[1:]])


if __name__ == "__main__":
    main()
