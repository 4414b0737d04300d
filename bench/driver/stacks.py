"""The MPI installations, and the launch line of each stack that is measured."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent.parent
SENNIT = "sennit"

_UCX = "--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self"
_OFI = "--mca pml cm --mca mtl ofi --mca btl self --mca opal_common_ofi_provider_include"
# The fastest settings that were found for each peer.
OPEN_MPI_PEERS = {
    "shm": {
        "ompi-sm": "--mca pml ob1 --mca btl self,sm",
        "ucx": f"{_UCX} -x UCX_TLS=sm,self",
    },
    "tcp": {
        "ompi-tcp": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include test0 --mca osc rdma",
        "ucx-tuned": f"{_UCX} -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=test0"
        " -x UCX_TCP_TX_SEG_SIZE=256k -x UCX_TCP_RX_SEG_SIZE=256k",
        "ofi-tcp": f"{_OFI} tcp",
    },
}
# For ranks that outnumber the cores.
YIELDING = "--bind-to none --mca mpi_yield_when_idle 1"

Line = list[str]


@dataclass(frozen=True)
class Mpi:
    """An MPI from `bench/peers`: "openmpi" or "mpich"."""

    prefix: Path

    @staticmethod
    def installed(name: str) -> "Mpi":
        return Mpi(Path(subprocess.check_output([BENCH / "peers"], text=True).strip()) / name)

    def line(self, flags: str) -> Line:
        return [str(self.prefix / "bin/mpiexec"), *flags.split()]

    def compile(self, binary: Path, program: str = "mpibench") -> None:
        libraries = self.prefix / "lib"
        source = [f"-I{self.prefix}/include", f"{BENCH}/mpi/{program}.c"]
        linking = [f"-L{libraries}", "-lmpi", f"-Wl,-rpath,{libraries}", "-Wl,--allow-shlib-undefined"]
        subprocess.run(["gcc", "-O3", *source, "-o", str(binary), *linking], check=True)


def over_sennit(build: Path, line: Line, link: str = "shm", *variables: str) -> Line:
    """The line as a user runs it. Shared memory is Sennit's own choice, so only TCP needs a setting."""
    held = ["FI_SENNIT_LINKS=tcp"] if link == "tcp" else []
    return ["env", *held, *variables, str(build / "bin/sennit"), "run", *line]


def open_mpi_stacks(build: Path, mpi: Mpi, link: str, placement: str) -> dict[str, Line]:
    peers = {name: mpi.line(f"{placement} {flags}") for name, flags in OPEN_MPI_PEERS[link].items()}
    return peers | {SENNIT: over_sennit(build, mpi.line(placement), link)}
