"""The same programs under the MPIs that Debian 12 lacks, and under Slurm. `make test-launchers` runs this."""

import functools
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

BUILD = Path(os.environ["SENNIT_BUILD"])
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
FOLDER = BUILD / "launchers"
RUN = (BUILD / "bin/sennit", "run")
INTEL_PACKAGES = ("impi-rt==2021.19.3", "impi-devel==2021.19.0")


@functools.cache
def prefix(mpi):
    if mpi != "intel":
        return Path(subprocess.check_output([ROOT / "bench/peers"], text=True).strip()) / mpi
    folder = FOLDER / mpi
    if not (folder / "bin/mpiexec").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-deps", *INTEL_PACKAGES], check=True)
    return folder


@functools.cache
def program(mpi, name):
    binary, libraries = FOLDER / f"{name}-{mpi}", prefix(mpi) / "lib"
    linking = [f"-L{libraries}", "-lmpi", f"-Wl,-rpath,{libraries}", "-Wl,--allow-shlib-undefined"]
    source = [f"-I{prefix(mpi)}/include", HERE / f"{name}.c"]
    subprocess.run(["cc", "-O1", "-pthread", *source, "-o", binary, *linking], check=True)
    return binary


def on(hosts, *words, **variables):
    common = {
        "FI_SENNIT_STATS": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "I_MPI_HYDRA_BOOTSTRAP": "rsh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": "/run/bin/launch",
    }
    return subprocess.run(
        [ROOT / "tools" / hosts, *words],
        env=os.environ | common | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )


def launch(mpi, name, ranks, *flags, words=(), **variables):
    """Two ranks to a host."""
    placing = ("--bind-to", "none") if mpi == "openmpi" else ("-hosts", "hosta,hostb", "-ppn", "2")
    line = (prefix(mpi) / "bin/mpiexec", *placing, *flags, "-n", str(ranks), program(mpi, name))
    return on("twohosts", *RUN, *line, *words, PATH=f"{prefix(mpi)}/bin:{os.environ['PATH']}", **variables)


def setUpModule():
    FOLDER.mkdir(exist_ok=True)


class Case(unittest.TestCase):
    def expect(self, result, text, links):
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn(text, result.stdout)
        self.assertEqual(set(re.findall(r"sennit: peer \S+ link (\w+)", result.stderr)) - {"self"}, links)


class Mpis(Case):
    def test_results_are_those_of_any_other_transport(self):
        for mpi, links in (("openmpi", {"shm", "tcp"}), ("mpich", {"tcp"}), ("intel", {"shm", "tcp"})):
            with self.subTest(mpi):
                self.expect(launch(mpi, "results", 4), "the results are right", links)

    def test_open_mpis_component_keeps_the_rules(self):
        for name in ("collectives", "messages", "partitions", "windows", "threads"):
            with self.subTest(name):
                result = launch("openmpi", name, 4)
                self.expect(result, "are right", {"shm", "tcp"})
                self.assertNotIn("libfabric provider", result.stderr)
        self.expect(launch("openmpi", "collectives", 2), "boards: 1\nthe results are right", {"shm"})
        self.expect(launch("openmpi", "jobs", 2), "the results are right", {"shm", "tcp"})
        for case in ("send", "wait"):
            self.expect(launch("openmpi", "sessions", 2, words=[case]), "the results are right", {"shm"})

    def test_open_mpi_5_can_fall_back_to_the_provider(self):
        result = launch("openmpi", "results", 4, OMPI_MCA_hook="^sennit")
        self.expect(result, "the results are right", {"shm", "tcp"})
        self.assertIn("libfabric provider", result.stderr)

    def test_a_million_receives_can_be_posted(self):
        for mpi in ("openmpi", "mpich", "intel"):
            with self.subTest(mpi):
                result = launch(mpi, "receives", 2, MPIR_CVAR_NOLOCAL="1" if mpi == "mpich" else "0")
                self.expect(result, "1000000 receives are right", {"shm"})

    def test_a_setting_that_fails_in_mpi_init_is_named(self):
        for mpi in ("openmpi", "mpich", "intel"):
            with self.subTest(mpi):
                result = launch(mpi, "results", 4, FI_SENNIT_INTERFACES="tset0")
                self.assertNotEqual(result.returncode, 0)
                self.assertRegex(result.stderr, "sennit: .*FI_SENNIT_INTERFACES")

    def test_under_fault_tolerance_the_other_ranks_outlive_one_that_dies(self):
        for pml in ("", "ob1"):
            result = launch("openmpi", "survivors", 4, "--with-ft", "ulfm", OMPI_MCA_pml=pml)
            self.assertIn("3 survivors are right", result.stdout, result.stderr)

    def test_open_mpi_leaves_a_provider_alone_that_merely_lies_on_its_path(self):
        line = (
            prefix("openmpi") / "bin/mpiexec",
            "--oversubscribe",
            "-n",
            "2",
            program("openmpi", "results"),
        )
        result = on("testhost", *line, FI_PROVIDER_PATH=str(BUILD / "lib/libfabric"))
        self.expect(result, "the results are right", set())


class Slurm(Case):
    def prolog(self):
        script = FOLDER / "prolog"
        script.write_text(f"#!/bin/sh\nexec {RUN[0]} run --print-env --task-prolog\n")
        script.chmod(0o755)
        return f"TaskProlog={script}"

    def test_a_wrapped_task_uses_sennit_whatever_is_exported(self):
        for mpi, interface in (("openmpi", "pmix"), ("mpich", "pmi2"), ("intel", "pmi2")):
            with self.subTest(mpi):
                line = ("srun", "-N2", f"--mpi={interface}", "--export=HOME,FI_SENNIT_STATS")
                result = on("with-slurm", *line, *RUN, program(mpi, "results"))
                self.expect(result, "the results are right", {"tcp"})

    def test_a_task_prolog_puts_a_plain_srun_on_sennit(self):
        line = ("srun", "-N2", "--mpi=pmix", program("openmpi", "results"))
        self.expect(on("with-slurm", *line, SLURM_EXTRA=self.prolog()), "the results are right", {"tcp"})
        result = on("with-slurm", *line, SLURM_EXTRA=self.prolog(), FI_SENNIT_LINKS="tpc", FI_PROVIDER="tcp")
        self.assertIn("sennit: warning: FI_PROVIDER=tcp would hide Sennit", result.stdout)
        self.assertRegex(result.stderr, "sennit: .*FI_SENNIT_LINKS")


if __name__ == "__main__":
    unittest.main()
