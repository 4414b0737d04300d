"""`sennit run` and `sennit info`, as a user calls them."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["SENNIT_BUILD"])
ROOT = Path(__file__).resolve().parents[3]


def sennit(*words, program=BUILD / "bin/sennit", **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", "/")} | variables
    return subprocess.run([program, *words], env=environment, capture_output=True, text=True, timeout=60)


def environment_of(result):
    return dict(line.split("=", 1) for line in result.stdout.splitlines())


class Case(unittest.TestCase):
    def expect(self, result, status, *phrases):
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        for phrase in phrases:
            self.assertIn(phrase, result.stdout if status == 0 else result.stderr)

    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))


class Run(Case):
    def test_the_command_keeps_its_words_status_and_signal(self):
        words = ["--help", "two words", "", "--", "--print-env", "run", "info", "-n", "[a,b]", "++"]
        for start in (["run"], ["run", "--"]):
            self.assertEqual(sennit(*start, "printf", "%s|", *words).stdout, "|".join(words) + "|")
        self.expect(sennit("run", "sh", "-c", "exit 42"), 42)
        self.expect(sennit("run", "sh", "-c", "kill $$"), -signal.SIGTERM)

    def test_mistakes_name_the_fix(self):
        self.expect(sennit(), 2, "run", "info")
        self.expect(sennit("run"), 2, "sennit run mpirun")
        self.expect(sennit("run", "-n", "4", "./program"), 2, "go after its name")
        self.expect(sennit("run", "no-such-program"), 127, "no-such-program", "PATH")
        self.expect(sennit("run", "/dev/null"), 126, "mode")
        self.expect(sennit("run", "true", FI_SENNIT_LINK="tcp"), 2, "Did you mean FI_SENNIT_LINKS?")
        self.expect(sennit("run", "true", FI_SENNIT_LINKS="tpc"), 2, "Did you mean tcp?")

    def test_libfabric_finds_sennit_alone(self):
        result = sennit("run", "fi_info", FI_PROVIDER="tcp")
        self.assertIn("FI_PROVIDER=tcp would hide Sennit", result.stderr)
        self.assertEqual(
            [line for line in result.stdout.splitlines() if "provider" in line], ["provider: sennit"]
        )

    def test_a_program_that_does_not_name_sennit_is_not_offered_it(self):
        def offered(*words, **variables):
            path = str(BUILD / "lib/libfabric")
            result = sennit(*words, program="fi_info", FI_PROVIDER_PATH=path, **variables)
            return "provider: sennit" in result.stdout

        self.assertFalse(offered())
        self.assertFalse(offered(FI_PROVIDER="^tcp"))
        self.assertTrue(offered(FI_PROVIDER="tcp,Sennit"))
        self.assertTrue(offered("--provider", "sennit"))

    def test_the_users_choices_stand(self):
        result = sennit(
            "run", "env", FI_PROVIDER="sennit,verbs", FI_PROVIDER_PATH="@/theirs", OMPI_MCA_pml="ucx"
        )
        seen = environment_of(result)
        self.assertEqual(seen["FI_PROVIDER"], "sennit,verbs")
        self.assertEqual(seen["FI_PROVIDER_PATH"], f"@{BUILD.resolve()}/lib/libfabric:/theirs")
        self.assertEqual(seen["OMPI_MCA_pml"], "ucx")
        self.assertIn("OMPI_MCA_pml=ucx is kept", result.stderr)

    def test_running_twice_or_through_a_shell_gives_the_same_environment(self):
        once = environment_of(sennit("run", "env"))
        twice = sennit("run", BUILD / "bin/sennit", "run", "env")
        self.assertEqual((environment_of(twice), twice.stderr), (once, ""))
        script = sennit("run", "--print-env").stdout + "env"
        shell = subprocess.run(["/bin/sh", "-c", script], env={}, capture_output=True, text=True)
        for name in once.keys() - {"PATH", "HOME"}:
            self.assertEqual(environment_of(shell)[name], once[name])

    def test_a_task_prolog_gives_the_same_environment_unquoted(self):
        theirs = {"FI_PROVIDER_PATH": "/it's theirs"}
        expected = environment_of(sennit("run", "env", **theirs))
        lines = sennit("run", "--print-env", "--task-prolog", **theirs).stdout.splitlines()
        names = expected.keys() - {"PATH", "HOME"}
        self.assertCountEqual(lines, [f"export {name}={expected[name]}" for name in names])
        self.expect(sennit("run", "--print-env", "--task-prolog", FI_PROVIDER_PATH="a\nb"), 2, "newline")
        warned = sennit("run", "--print-env", "--task-prolog", OMPI_MCA_pml="ucx")
        self.assertIn("print sennit: warning: OMPI_MCA_pml=ucx is kept", warned.stdout)
        self.expect(sennit("run", "--task-prolog", "true"), 2, "--print-env --task-prolog")


class Bypasses(Case):
    """The launchers here start nothing."""

    def setUp(self):
        self.bin = self.folder()
        scripts = dict.fromkeys(("mpiexec.hydra", "mpirun", "srun", "sbatch"), "true")
        for name, body in (scripts | {"mpichversion": 'echo "MPICH Device: $DEVICE"'}).items():
            (self.bin / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.bin / name).chmod(0o755)
        (self.bin / "mpiexec").symlink_to("mpiexec.hydra")

    def launch(self, line, **variables):
        return sennit("run", *line.split(), PATH=f"{self.bin}:{os.environ['PATH']}", **variables)

    def warning(self, line, **variables):
        result = self.launch(line, **variables)
        self.expect(result, 0)
        return result.stderr

    def test_an_mpich_without_libfabric_is_refused(self):
        self.expect(self.launch("mpiexec", DEVICE="ch4:ucx"), 1, "ch4:ofi")

    def test_mpich_keeps_its_local_ranks_unless_told_otherwise(self):
        self.assertNotIn("MPIR_CVAR_NOLOCAL", environment_of(sennit("run", "env")))
        self.assertIn("within each host", self.warning("mpiexec", DEVICE="ch4:ucx ofi"))
        self.assertEqual(self.warning("mpiexec", DEVICE="ch4:ofi", MPIR_CVAR_NOLOCAL="1"), "")

    def test_a_way_around_sennit_is_named(self):
        (self.bin / "oshrun").symlink_to(shutil.which("true"))
        for line, cause in (
            ("srun --export=NONE true", "--export=NONE keeps"),
            ("sbatch --export HOME,PATH job", "--export=HOME,PATH keeps"),
            ("mpiexec -genvnone true", "-genvnone keeps"),
            ("mpirun --mca pml ucx true", "--mca pml ucx, so"),
            ("mpirun --mca mtl ofi true", "loses the data"),
            ("mpirun -x FI_PROVIDER=tcp true", "FI_PROVIDER=tcp, so"),
            ("mpiexec -genv I_MPI_FABRICS shm:ofi true", "within a host"),
            ("oshrun true", "OpenSHMEM"),
        ):
            self.assertIn(cause, self.warning(line))
        self.assertIn("SLURM_EXPORT_ENV=NONE keeps", self.warning("srun true", SLURM_EXPORT_ENV="NONE"))

    def test_a_harmless_line_gets_no_warning(self):
        for line in ("srun --export=ALL,A=b true", "mpirun --mca pml ob1 -x A=b true", "srun --export"):
            self.assertEqual(self.warning(line), "")
        self.assertEqual(self.warning("srun --export=ALL true", SLURM_EXPORT_ENV="NONE"), "")
        self.assertEqual(self.warning(f"srun --export=NONE {BUILD}/bin/sennit run true"), "")

    def test_only_slurms_first_task_warns(self):
        self.assertIn("is kept", self.warning("true", OMPI_MCA_pml="ucx", SLURM_PROCID="0"))
        self.assertEqual(self.warning("true", OMPI_MCA_pml="ucx", SLURM_PROCID="1"), "")


class Info(Case):
    def test_it_shows_links_limits_and_settings(self):
        self.expect(
            sennit("info", FI_SENNIT_TCP_STREAMS="2"), 0, "Links", "Limits", "* FI_SENNIT_TCP_STREAMS"
        )
        host = json.loads(sennit("info", "--json", FI_SENNIT_LINKS="tcp").stdout)
        usable = {link["name"]: link["usable"] for link in host["links"]}
        self.assertEqual(usable, {"self": True, "shm": False, "ofi": False, "tcp": True})

    def test_its_limits_are_the_providers(self):
        limits = json.loads(sennit("info", "--json").stdout)["limits"]
        advertised = sennit("run", "fi_info", "-v").stdout
        self.assertIn(f"max_msg_size: {limits['message_bytes']}\n", advertised)
        self.assertIn(f"inject_size: {limits['inject_bytes']}\n", advertised)
        self.assertIn(f" iov_limit: {limits['segments']}\n", advertised)

    def test_the_manual_has_every_setting_as_it_is(self):
        rows = [
            "| `{variable}` | {} | {accepts} | {help} |".format(setting["default"] or "unset", **setting)
            for setting in json.loads(sennit("info", "--json").stdout)["settings"]
        ]
        written = [
            line for line in (ROOT / "docs/settings.md").read_text().splitlines() if line.startswith("| `FI_")
        ]
        self.assertTrue(written == rows, "the table in docs/settings.md must be:\n" + "\n".join(rows))


class Installation(Case):
    def test_it_works_wherever_it_is_moved(self):
        folder = self.folder()
        subprocess.run(
            ["cmake", "--install", BUILD, "--prefix", folder / "first"], check=True, capture_output=True
        )
        prefix = (folder / "first").rename(folder / "it's moved")
        (folder / "link").symlink_to(prefix / "bin/sennit")
        # The checkout and the build are hidden under empty file systems.
        hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && cd / && exec "$3" run fi_info'
        result = sennit("--mount", "sh", "-c", hide, "-", BUILD, ROOT, folder / "link", program="unshare")
        self.expect(result, 0, "provider: sennit")

        shutil.rmtree(prefix / "lib/libfabric")
        self.expect(sennit("run", "true", program=folder / "link"), 1, "cannot read the provider")

    def test_the_provider_exports_one_symbol_and_needs_no_optional_library(self):
        provider = BUILD / "lib/libfabric/libsennit-fi.so"
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", provider], text=True)
        self.assertEqual(symbols.split(), ["fi_prov_ini"])
        self.assertNotRegex(
            subprocess.check_output(["readelf", "-d", provider], text=True), "libcuda|libhsa|verbs"
        )


if __name__ == "__main__":
    unittest.main()
