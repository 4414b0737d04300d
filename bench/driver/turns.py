"""Measures several stacks in turns, so that each sees the same machine.

All stacks stay alive and take turns in short batches. A virtual machine's cores move between near and far
caches, so two batches are compared only if they saw the same cache-line latency.
"""

import math
import os
import select
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from driver.stacks import SENNIT, Line, Mpi

WARM_UP = 3
FEWEST_PAIRS = 5
PATIENCE_S = 20
# Between cores that share a cache, a line takes less than this.
NEAR_US = 0.15


def size_name(size: int) -> str:
    for unit, letter in ((1 << 20, "M"), (1 << 10, "K")):
        if size >= unit:
            return f"{size // unit}{letter}"
    return f"{size}B"


class Case(NamedTuple):
    pattern: str
    size: int

    def __str__(self) -> str:
        if self.pattern == "deep":
            return "deep_match"
        return f"{self.pattern}_{size_name(self.size)}" if self.size else self.pattern


class Batch(NamedTuple):
    microseconds: float
    lines: tuple[float, float]


class Job:
    """One MPI job that runs a batch when asked, and none after its first failure."""

    def __init__(self, line: Line, ranks: int, binary: Path, folder: Path) -> None:
        folder.mkdir()
        (folder / "lines").write_bytes(bytes(4096))
        fifos = [folder / name for name in (*map(str, range(ranks)), "out")]
        for fifo in fifos:
            os.mkfifo(fifo)
        *self.orders, self.answers = (os.open(fifo, os.O_RDWR) for fifo in fifos)
        self.steps: dict[Case, int] = {}
        self.alive = True
        command = [*line, "-n", str(ranks), str(binary), str(folder)]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def batch(self, case: Case, goal_s: float) -> Batch | None:
        steps = self.steps.get(case, 1)
        for fifo in self.orders if self.alive else ():
            os.write(fifo, f"{case.pattern} {case.size} {steps}\n".encode())
        for _ in range(PATIENCE_S * 5):
            if not self.alive or self.process.poll() is not None:
                break
            if select.select([self.answers], [], [], 0.2)[0]:
                seconds, messages, before, after = map(float, os.read(self.answers, 256).split())
                self.steps[case] = int(steps * goal_s / seconds) + 1
                return Batch(seconds / messages * 1e6, (before, after))
        self.alive = False
        return None

    def close(self) -> None:
        for fifo in (*self.orders, self.answers):
            os.close(fifo)
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.terminate()


@dataclass
class Row:
    """One case: each stack's batches, round by round."""

    batches: dict[str, list[Batch | None]]

    def microseconds(self, stack: str) -> float | None:
        times = [batch.microseconds for batch in self.batches[stack] if batch]
        return statistics.median(times) if times else None

    def lines(self) -> list[float]:
        return [
            line for batches in self.batches.values() for batch in batches if batch for line in batch.lines
        ]

    def among(self, *stacks: str) -> "Row":
        return Row({name: self.batches[name] for name in stacks})

    def between(self, least: float, most: float) -> "Row":
        """Only the batches that saw such a cache-line latency."""

        def kept(batch: Batch | None) -> Batch | None:
            return batch if batch and least < min(batch.lines) and max(batch.lines) <= most else None

        return Row({name: list(map(kept, batches)) for name, batches in self.batches.items()})

    def lead_over(self, peer: str, by_placement: bool = True) -> float | None:
        """The median of the peer's time over Sennit's; None if too few rounds can be compared."""
        ratios = [
            theirs.microseconds / ours.microseconds
            for theirs, ours in zip(self.batches[peer], self.batches[SENNIT], strict=True)
            if theirs
            and ours
            and (not by_placement or max(theirs.lines + ours.lines) <= 1.5 * min(theirs.lines + ours.lines))
        ]
        return statistics.median(ratios) if len(ratios) >= FEWEST_PAIRS else None

    def lead(self, by_placement: bool = True) -> float | None:
        """The lead over the peer that does best; None unless every peer was measured."""
        leads = [self.lead_over(peer, by_placement) for peer in self.batches if peer != SENNIT]
        return None if None in leads else min(filter(None, leads))


def measure(
    mpi: Mpi | dict[str, Mpi],
    stacks: dict[str, Line],
    cases: Sequence[Case],
    rounds: int,
    ranks: int = 2,
    goal_s: float = 0.02,
) -> dict[Case, Row]:
    rows = {case: Row({name: [] for name in stacks}) for case in cases}
    with ExitStack() as cleanup:
        # Both test hosts see TMPDIR, and on each it is memory.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=os.getenv("TMPDIR", "/dev/shm"))))
        mpis = mpi if isinstance(mpi, dict) else dict.fromkeys(stacks, mpi)
        binaries = {each: folder / f"mpibench-{each.prefix.name}" for each in mpis.values()}
        for each, binary in binaries.items():
            each.compile(binary)
        jobs = []
        for name, line in stacks.items():
            jobs.append((name, Job(line, ranks, binaries[mpis[name]], folder / name)))
            cleanup.callback(jobs[-1][1].close)
        for turn in range(-WARM_UP, rounds):
            for case in cases:
                for name, job in jobs if turn % 2 else reversed(jobs):
                    batch = job.batch(case, goal_s)
                    if turn >= 0:
                        rows[case].batches[name].append(batch)
        for name, job in jobs:
            if not job.alive:
                print(f"{name} failed, or gave no answer in {PATIENCE_S} s")
    return rows


def cell(value: float | None, digits: int, width: int = 12) -> str:
    return f"{'-':>{width}}" if value is None else f"{value:{width}.{digits}f}"


def show(rows: dict[Case, Row], by_placement: bool = True) -> bool:
    """Prints the table. False if Sennit failed in any batch."""
    names = next(iter(rows.values())).batches
    any_far = by_placement and any(line > NEAR_US for row in rows.values() for line in row.lines())
    placements = {"near": (0, NEAR_US), "far": (NEAR_US, math.inf)} if any_far else {}
    titles = "".join(f"{name:>12}" for name in names) + "".join(
        f"{name:>8}" for name in ("lead", *placements)
    )
    print(f"{'us/message':14}{titles}")
    for case, row in rows.items():
        times = "".join(cell(row.microseconds(name), 3) for name in names)
        leads = [row.lead(by_placement), *(row.between(*limits).lead() for limits in placements.values())]
        print(f"{case!s:14}{times}" + "".join(cell(lead, 2, 8) for lead in leads))
    return all(all(row.batches[SENNIT]) for row in rows.values())
