"""Unmodified programs under Debian's Open MPI, started with `sennit run`."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from collections import Counter
from pathlib import Path

BUILD = Path(os.environ["SENNIT_BUILD"])
ROOT = Path(__file__).resolve().parents[3]
MPIRUN = ["mpirun.openmpi", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
TOUR_BLOCK = 4 << 20


SLOWER = "so the job uses the slower libfabric provider"


class Provider(unittest.TestCase):
    PML = "ob1"

    def attempt(self, *words, hosts="testhost", cwd=None, **variables):
        spread = ["--oversubscribe"] if hosts == "testhost" else []
        return subprocess.run(
            [ROOT / "tools" / hosts, BUILD / "bin/sennit", "run", *MPIRUN, *spread, *words],
            env=os.environ | {"FI_SENNIT_STATS": "1", "OMPI_MCA_pml": self.PML} | variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def launch(self, *words, **options):
        """Gives the job's output, and the bytes that Sennit says each link carried."""
        result = self.attempt(*words, **options)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertNotIn(SLOWER, result.stderr)
        carried = Counter()
        for link, size in re.findall(
            r"^sennit: peer \S+ link (\w+) messages \d+ bytes (\d+)", result.stderr, re.M
        ):
            carried[link] += int(size)
        del carried["self"]
        return result.stdout, +carried

    def test_one_host_uses_shared_memory_unless_held_to_tcp(self):
        for link, variables in (("shm", {}), ("tcp", {"FI_SENNIT_LINKS": "tcp"})):
            with self.subTest(link):
                output, carried = self.launch("-n", "2", BUILD / "bin/mpi_tour", "10", **variables)
                self.assertIn("are right", output)
                self.assertEqual(carried.keys(), {link})

    def test_two_hosts_use_both_links(self):
        output, carried = self.launch("-n", "4", BUILD / "bin/mpi_tour", "10", hosts="twohosts")
        self.assertIn("4 ranks", output)
        self.assertEqual(carried.keys(), {"shm", "tcp"})
        # On one host each rank swaps a block with its neighbour, and half of them put a block there too.
        self.assertGreaterEqual(carried["shm"], 6 * TOUR_BLOCK)

    def test_settings_reach_the_other_host_beside_the_users_own(self):
        show = 'echo "$(hostname) $FI_PROVIDER $FI_SENNIT_TCP_STREAMS $MINE"'
        words = ("-x", "MINE=mine", "-n", "2", "--map-by", "node", "sh", "-c", show)
        output, _ = self.launch(*words, hosts="twohosts", FI_SENNIT_TCP_STREAMS="2")
        self.assertEqual(sorted(output.splitlines()), ["hosta sennit 2 mine", "hostb sennit 2 mine"])

    def test_threads_call_at_once(self):
        output, carried = self.launch("-n", "3", BUILD / "bin/mpi_threads", hosts="twohosts")
        self.assertIn("are right", output)
        self.assertEqual(carried.keys(), {"shm", "tcp"})

    def test_results_are_those_of_any_other_transport(self):
        self.check_rules("results")

    def check_rules(self, program):
        """On two hosts, each rank's partner is on the other."""
        for hosts, ranks, link in (("testhost", "2", "shm"), ("twohosts", "4", "tcp")):
            with self.subTest(hosts):
                output, carried = self.launch("-n", ranks, BUILD / f"bin/mpi_{program}", hosts=hosts)
                self.assertIn("the results are right", output)
                self.assertIn(link, carried)

    def test_a_million_receives_can_be_posted(self):
        output, carried = self.launch("-n", "2", BUILD / "bin/mpi_receives")
        self.assertIn("1000000 receives are right", output)
        self.assertGreater(carried["shm"], 4_000_000)

    def test_a_setting_that_fails_in_mpi_init_is_named(self):
        for name, value in (
            ("FI_SENNIT_INTERFACES", "tset0"),
            ("FI_SENNIT_RUNTIME_DIR", "/nonexistent"),
            ("FI_SENNIT_LINKS", "tpc"),
        ):
            with self.subTest(name):
                # Set past `sennit run`, which would refuse some of them itself.
                result = self.attempt("-n", "2", "env", f"{name}={value}", BUILD / "bin/mpi_tour", "1")
                self.assertNotEqual(result.returncode, 0)
                self.assertRegex(result.stderr, f"sennit: .*{name}")

    def test_a_rank_that_is_cut_off_ends_the_job(self):
        # Only Sennit's path is cut, so the launcher sees nothing wrong.
        rules = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; " + "; ".join(
            f"add rule ip cut in tcp {end} 20000-20009 drop" for end in ("sport", "dport")
        )
        cut = f"nft '{rules}'"
        settings = {
            "FI_SENNIT_PORT_RANGE": "20000-20009",
            "FI_SENNIT_PEER_TIMEOUT": "3",
            "FI_SENNIT_CONNECT_TIMEOUT": "5",
        }
        for cause, before, after in (("lost peer", "true", cut), ("cannot reach peer", cut, "true")):
            with self.subTest(cause):
                rank = ("sh", "-c", f'{before} && exec "$@"', "sh", BUILD / "bin/mpi_loss", after)
                result = self.attempt("-n", "2", "--map-by", "node", *rank, hosts="twohosts", **settings)
                self.assertNotEqual(result.returncode, 0)
                self.assertRegex(result.stderr, f"sennit: .*{cause}")

    def test_under_fault_tolerance_the_other_ranks_outlive_one_that_dies(self):
        if ") 4." in subprocess.check_output([MPIRUN[0], "--version"], text=True):
            self.skipTest("Open MPI 4 has no fault tolerance")
        for links in ("shm", "tcp"):
            with self.subTest(links):
                words = ("--with-ft", "ulfm", "-n", "3", BUILD / "bin/mpi_survivors")
                result = self.attempt(*words, FI_SENNIT_LINKS=links)
                self.assertIn("2 survivors are right", result.stdout, result.stderr)

    def test_hpcc_succeeds_on_two_hosts(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copy(ROOT / "bench/mpi/hpccinf.txt", folder)
        _, carried = self.launch("-n", "4", "hpcc", hosts="twohosts", cwd=folder)
        self.assertIn("\nSuccess=1\n", (folder / "hpccoutf.txt").read_text())
        self.assertEqual(carried.keys(), {"shm", "tcp"})


class Component(Provider):
    PML = ""

    def test_the_rules_of_messages_hold(self):
        self.check_rules("messages")

    def test_the_rules_of_windows_hold(self):
        self.check_rules("windows")

    def test_collectives_are_right_with_a_board_and_without(self):
        for ranks, variables, says in (
            (2, {}, "use shared memory"),
            (3, {"THREADS": "1"}, "use shared memory"),
            (4, {}, "use shared memory"),
            (6, {}, "use shared memory"),
            (2, {"FI_SENNIT_LINKS": "tcp"}, "use messages: its ranks use another link"),
        ):
            with self.subTest(ranks=ranks, **variables):
                program = BUILD / "bin/mpi_collectives"
                result = self.attempt("-n", str(ranks), program, OMPI_MCA_coll_base_verbose="1", **variables)
                self.assertIn("the results are right", result.stdout, result.stderr)
                self.assertIn(f"boards: {int('shared' in says)}", result.stdout)
                self.assertIn(f"the collectives of 'MPI_COMM_WORLD' {says}", result.stderr)

    def test_a_user_who_chooses_collectives_gets_no_board(self):
        for choice in (("coll", "^sennit"), ("coll_tuned_use_dynamic_rules", "1")):
            output, _ = self.launch("-n", "2", "--mca", *choice, BUILD / "bin/mpi_collectives")
            self.assertIn("boards: 0", output)

    def test_a_rank_that_is_lost_ends_a_wait_at_a_board(self):
        result = self.attempt("-n", "3", BUILD / "bin/mpi_collectives", "cut")
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stderr, "sennit: .*lost peer")

    def test_the_rules_of_partitions_hold(self):
        if ") 4." in subprocess.check_output([MPIRUN[0], "--version"], text=True):
            self.skipTest("Open MPI 4 has no partitions")
        self.check_rules("partitions")

    def test_the_ranks_of_a_host_meet_in_mpi_init(self):
        for ranks in (4, 5):
            with self.subTest(ranks):
                result = self.attempt("-n", str(ranks), BUILD / "bin/mpi_idle")
                self.assertEqual(result.returncode, 0, result.stderr)
                self.assertEqual(result.stderr.count(" link shm "), ranks * (ranks - 1))

    def test_buffers_may_be_device_memory(self):
        if not (BUILD / "bin/mpi_devices").exists():
            self.skipTest("this build has no CUDA")
        self.check_rules("devices")

    def test_spawned_jobs_and_sessions_get_their_messages(self):
        for link in ("shm", "tcp"):
            with self.subTest(link):
                output, carried = self.launch("-n", "2", BUILD / "bin/mpi_jobs", FI_SENNIT_LINKS=link)
                self.assertIn("the results are right", output)
                self.assertEqual(carried.keys(), {link})

    def test_a_rank_may_leave_a_job_of_sessions_early(self):
        if ") 4." in subprocess.check_output([MPIRUN[0], "--version"], text=True):
            self.skipTest("Open MPI 4 has no sessions")
        for case in ("send", "wait"):
            self.assertIn(
                "the results are right", self.launch("-n", "2", BUILD / "bin/mpi_sessions", case)[0]
            )

    def test_hosts_that_choose_differently_are_told_why(self):
        rank = ("sh", "-c", 'OMPI_MCA_hook=$([ $PMIX_RANK = 0 ] && echo ^sennit) exec "$0"')
        result = self.attempt("-n", "2", *rank, BUILD / "bin/mpi_threads")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("sennit: Sennit's component serves only some ranks", result.stderr)

    def test_it_is_chosen_unless_the_command_line_names_another(self):
        words = ("--mca", "pml_base_verbose", "10", "-n", "1", BUILD / "bin/mpi_threads")
        for flags, chosen in (((), "sennit"), (("--mca", "pml", "ob1"), "ob1")):
            self.assertIn(f"component {chosen} selected", self.attempt(*flags, *words).stderr)

    def test_an_open_mpi_that_does_not_fit_gets_the_provider_and_one_line(self):
        for program, variables, reason in (
            ("unfit", {}, "its ompi_win_t has"),
            ("results", {"OMPI_MCA_hook": "^sennit"}, "loads no components"),
        ):
            with self.subTest(reason):
                result = self.attempt("-n", "2", BUILD / f"bin/mpi_{program}", **variables)
                self.assertIn("the results are right", result.stdout, result.stderr)
                self.assertRegex(result.stderr, "sennit: peer . link shm")
                (line,) = (line for line in result.stderr.splitlines() if SLOWER in line)
                self.assertIn(reason, line)

    def test_the_doctor_says_what_an_mpirun_would_get(self):
        # This pair stands for an Open MPI that loads no components.
        folder = Path(self.enterContext(tempfile.TemporaryDirectory(dir=BUILD)))
        for name, program in (("mpirun", MPIRUN[0]), ("ompi_info", "ompi_info")):
            (folder / name).write_text(f'#!/bin/sh\nexec env -i HOME=/ PATH="$PATH" {program} "$@"\n')
            (folder / name).chmod(0o755)
        for launcher, status in (
            (MPIRUN[0], "ok .* component"),
            (folder / "mpirun", "warning .* provider"),
            ("/bin/true", "absent"),
        ):
            line = ("env", "FI_SENNIT_LINKS=shm", BUILD / "bin/sennit", "doctor")
            said = subprocess.run([*line, "--mpirun", launcher], capture_output=True, text=True).stdout
            self.assertRegex(said, f"openmpi +{status}")


if __name__ == "__main__":
    unittest.main()
