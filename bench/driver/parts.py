"""The parts of `make bench`. Each runs inside test hosts, prints a table, and is False on failure."""

import os
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from driver.stacks import BENCH, OPEN_MPI_PEERS, SENNIT, YIELDING, Line, Mpi, open_mpi_stacks, over_sennit
from driver.turns import Case, cell, measure, show

K, M = 1 << 10, 1 << 20
PAIR_CASES = [
    *(Case("latency", size) for size in (8, 4 * K, 64 * K, M)),
    *(Case("exchange", size) for size in (64 * K, M)),
    *(Case("stream", size) for size in (8, 4 * K, 64 * K, 4 * M)),
    Case("deep", 8),
]
EVERYDAY_CASES = [
    Case("barrier", 0),
    *(Case("allreduce", size) for size in (8, 64 * K, 8 * M)),
    Case("bcast", M),
    *(Case("alltoall", size) for size in (K, 256 * K)),
    Case("column", 8 * K),
    Case("rows", 2 * M),
    Case("blocking", 8),
    Case("mprobe", 64),
    Case("ssend", 8),
    *(Case("put_get", size) for size in (8, M)),
    Case("fetch_add", 0),
    Case("busy_get", 4 * K),
]
PINNED = "--bind-to core"
# MPICH otherwise gives a provider no traffic within a host.
NO_LOCAL = "MPIR_CVAR_NOLOCAL=1"


@dataclass(frozen=True)
class Request:
    build: Path
    link: str
    rounds: int


def compare(request: Request, cases: Sequence[Case] = PAIR_CASES) -> bool:
    """Sennit beside its peers under one Open MPI 5 binary"""
    mpi = Mpi.installed("openmpi")
    stacks = open_mpi_stacks(request.build, mpi, request.link, PINNED)
    return show(measure(mpi, stacks, cases, request.rounds))


def blocking(request: Request) -> bool:
    """The same for a loop of blocking sends against one of blocking receives"""
    return compare(request, [Case("blocking", size) for size in (8, 4 * K, 64 * K, M)])


def everyday(request: Request) -> bool:
    """The same for collectives, strided halos, matched probes and windows"""
    mpi = Mpi.installed("openmpi")
    stacks = open_mpi_stacks(request.build, mpi, request.link, PINNED)
    stacks.pop("ofi-tcp", None)  # It has no windows.
    return show(measure(mpi, stacks, EVERYDAY_CASES, request.rounds, goal_s=0.01))


def sweep(request: Request) -> bool:
    """The same at every power of two from 1 B to 64 MiB; draws BUILD/sweep-LINK.svg"""
    from driver.plot import draw  # Only this part needs matplotlib.

    mpi = Mpi.installed("openmpi")
    cases = [Case(pattern, 1 << power) for pattern in ("latency", "stream") for power in range(27)]
    stacks = open_mpi_stacks(request.build, mpi, request.link, PINNED)
    rows = measure(mpi, stacks, cases, request.rounds, goal_s=0.005)
    if not show(rows):
        return False
    medium = {"shm": "shared memory", "tcp": "TCP"}[request.link]
    draw(rows, f"Open MPI 5, two ranks, {medium}", request.build / f"sweep-{request.link}.svg")
    return True


def encrypted(request: Request) -> bool:
    """TCP with FI_SENNIT_ENCRYPT on, beside the peers and Sennit in the clear"""
    mpi = Mpi.installed("openmpi")
    stacks = open_mpi_stacks(request.build, mpi, "tcp", PINNED)
    stacks["clear"] = ["env", "FI_SENNIT_ENCRYPT=off", *stacks[SENNIT]]
    stacks[SENNIT] = ["env", "FI_SENNIT_ENCRYPT=on", *stacks.pop(SENNIT)]
    cases = [Case("latency", 8), Case("stream", 8), Case("stream", 4 * M)]
    rows = measure(mpi, stacks, cases, request.rounds)
    print("Over the peers:")
    show({case: row.among(*OPEN_MPI_PEERS["tcp"], SENNIT) for case, row in rows.items()})
    print("Over itself:")
    return show({case: row.among("clear", SENNIT) for case, row in rows.items()})


def mpich(request: Request) -> bool:
    """MPICH 5 over Sennit and over libfabric's own provider"""
    mpi = Mpi.installed("mpich")
    line = mpi.line("-bind-to core")
    theirs = ["env", f"FI_PROVIDER={request.link}", "MPIR_CVAR_CH4_NETMOD=ofi", NO_LOCAL, *line]
    stacks = {f"ofi-{request.link}": theirs, SENNIT: over_sennit(request.build, line, request.link, NO_LOCAL)}
    return show(measure(mpi, stacks, PAIR_CASES, request.rounds))


def crowd(request: Request) -> bool:
    """Three senders to one (stream) and all-to-all: four ranks on two hosts, beside stock Open MPI 5"""
    mpi = Mpi.installed("openmpi")
    cases = [Case(pattern, size) for pattern in ("stream", "alltoall") for size in (8, 4 * K, 64 * K, M)]
    stacks = {"stock": mpi.line(YIELDING), SENNIT: over_sennit(request.build, mpi.line(YIELDING))}
    return show(measure(mpi, stacks, cases, request.rounds, ranks=4, goal_s=0.05))


def oversubscribed(request: Request) -> bool:
    """Allreduce of eight ranks on two cores: MPICH 5 over Sennit, beside stock Open MPI 5"""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    mpis = {"stock": Mpi.installed("openmpi"), SENNIT: Mpi.installed("mpich")}
    stacks = {
        "stock": mpis["stock"].line(f"--oversubscribe {YIELDING}"),
        SENNIT: over_sennit(request.build, mpis[SENNIT].line("-bind-to none"), "shm", NO_LOCAL),
    }
    cases = [Case("allreduce", size) for size in (8, 4 * K, M)]
    return show(measure(mpis, stacks, cases, request.rounds, ranks=8, goal_s=0.05))


def flows(request: Request) -> bool:
    """Bulk data between two hosts when each TCP flow is capped at 1 Gbit/s"""
    for host in ("hosta", "hostb"):
        subprocess.run(["on", host, str(BENCH / "cap-flows"), "1gbit"], check=True)
    mpi = Mpi.installed("openmpi")
    apart = "--map-by node --bind-to none"
    stacks = {
        "ompi-tcp": mpi.line(f"{apart} {OPEN_MPI_PEERS['tcp']['ompi-tcp']}"),
        "one-stream": over_sennit(request.build, mpi.line(apart), "tcp", "FI_SENNIT_TCP_STREAMS=1"),
        SENNIT: over_sennit(request.build, mpi.line(apart)),
    }
    return show(measure(mpi, stacks, [Case("stream", 4 * M)], request.rounds), by_placement=False)


def rail(request: Request) -> bool:
    """The NIC link over libfabric 2.6's tcp provider, beside that provider used directly"""
    libfabric = Mpi.installed("openmpi").prefix / "lib/libfabric.so.1"
    return (
        subprocess.call(["env", f"LD_PRELOAD={libfabric}", str(request.build / "bin/rail_bench"), "tcp"]) == 0
    )


def run_hpcc(line: Line) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(BENCH / "mpi/hpccinf.txt", folder)
        subprocess.run([*line, "-n", "4", "hpcc"], cwd=folder, stdin=subprocess.DEVNULL, check=True)
        return dict(re.findall(r"^(\w+)=(.*)$", Path(folder, "hpccoutf.txt").read_text(), re.MULTILINE))


def hpcc(request: Request) -> bool:
    """HPC Challenge, four ranks on two hosts, beside Debian's stock Open MPI 4.1"""
    line = ["/usr/bin/mpirun.openmpi", *YIELDING.split()]
    runs = [(run_hpcc(line), run_hpcc(over_sennit(request.build, line))) for _ in range(request.rounds)]
    print(f"{'':38}{'stock':>12}{SENNIT:>12}{'lead':>8}")
    for figure in (
        "HPL_Tflops",
        "PTRANS_GBs",
        "MPIRandomAccess_GUPs",
        "MPIFFT_Gflops",
        "RandomlyOrderedRingBandwidth_GBytes",
        "RandomlyOrderedRingLatency_usec",
    ):
        stock, ours = (statistics.median(float(run[side][figure]) for run in runs) for side in (0, 1))
        lead = stock / ours if figure.endswith("usec") else ours / stock
        print(f"{figure:38}{cell(stock, 5)}{cell(ours, 5)}{cell(lead, 2, 8)}")
    return all(ours["Success"] == "1" for _, ours in runs)


def in_turns(request: Request, line: Line, figures: Sequence[str], pattern: str) -> bool:
    """Prints the median of each figure, which is a group of the pattern, and less is better."""
    stacks = (line, over_sennit(request.build, line))

    def run(stack: Line) -> list[float]:
        output = subprocess.check_output(stack, stdin=subprocess.DEVNULL, text=True)
        return [float(group) for match in re.finditer(pattern, output) for group in match.groups()]

    runs = [[run(stack) for stack in stacks] for _ in range(request.rounds)]
    print(f"{'':38}{'stock':>12}{SENNIT:>12}{'lead':>8}")
    for index, figure in enumerate(figures):
        stock, ours = (statistics.median(turn[side][index] for turn in runs) for side in (0, 1))
        print(f"{figure:38}{cell(stock, 3)}{cell(ours, 3)}{cell(stock / ours, 2, 8)}")
    return True


def ranks(request: Request) -> bool:
    """Memory and first contact with 64 ranks on one host, beside stock Open MPI 5"""
    mpi = Mpi.installed("openmpi")
    mpi.compile(binary := request.build / "ranks", "ranks")
    figures = ("MPI_Init, ms", "first all-to-all, ms", "later ones, ms", "MiB a rank")
    return in_turns(request, mpi.line(f"--oversubscribe -n 64 {binary}"), figures, " ".join([r"(\S+)"] * 4))


def lammps(request: Request) -> bool:
    """LAMMPS on two ranks, of one host (shm) or two (tcp), beside Debian's stock Open MPI 4.1"""
    placing = PINNED if request.link == "shm" else "--map-by node --bind-to none"
    line = ["/usr/bin/mpirun.openmpi", *placing.split(), "-n", "2", "lmp", "-log", "none", "-in"]
    return in_turns(request, [*line, str(BENCH / "mpi/melt.lammps")], ["seconds"], r"Loop time of (\S+)")


@dataclass(frozen=True)
class Part:
    run: Callable[[Request], bool]
    links: tuple[str, ...] = ()
    hosts: str = "testhost"
    rounds: int = 21
    needs_peers: bool = False


def program(name: str, summary: str, *words: str) -> Callable[[Request], bool]:
    def run(request: Request) -> bool:
        return subprocess.call([str(request.build / "bin" / name), *words, *request.link.split()]) == 0

    run.__doc__ = summary
    return run


BOTH = ("shm", "tcp")
PARTS = {
    "floors": Part(program("floors", "What the machine itself can do: cache lines, copies and bare TCP")),
    "compare": Part(compare, BOTH, needs_peers=True),
    "blocking": Part(blocking, BOTH, needs_peers=True),
    "everyday": Part(everyday, BOTH, needs_peers=True),
    "sweep": Part(sweep, BOTH, rounds=11, needs_peers=True),
    "encrypted": Part(encrypted, needs_peers=True),
    "mpich": Part(mpich, BOTH, needs_peers=True),
    "crowd": Part(crowd, hosts="twohosts", needs_peers=True),
    "oversubscribed": Part(oversubscribed, needs_peers=True),
    "hpcc": Part(hpcc, hosts="twohosts", rounds=3),
    "lammps": Part(lammps, BOTH, hosts="twohosts", rounds=5),
    "ranks": Part(ranks, rounds=3, needs_peers=True),
    "flows": Part(flows, hosts="twohosts", rounds=7, needs_peers=True),
    "rail": Part(rail, needs_peers=True),
    "match": Part(program("fabric_bench", "The cost of a match among 100 and 50,000 entries", "match")),
    "flood": Part(program("fabric_bench", "Memory growth when a receiver posts nothing", "flood"), BOTH),
    "many": Part(program("load_bench", "1,000 endpoints send to one, then idle beside a pair", "many"), BOTH),
    "death": Part(program("load_bench", "The time from a peer's SIGKILL to the error", "death")),
    "scatter": Part(program("fabric_bench", "20,000 writes of 8 KiB beside one block", "scatter"), BOTH),
    "rules": Part(program("rules_bench", "Each choice made at run time, beside FI_SENNIT_FORCE")),
    "idle": Part(program("fabric_bench", "The processor time of an idle wait", "idle"), BOTH),
}
