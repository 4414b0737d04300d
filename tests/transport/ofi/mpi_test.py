"""MPI jobs on two hosts under plain `sennit run`, with libfabric's tcp provider standing in for a NIC.

usage: twohosts mpi_test.py BUILD MPIRUN
"""

import os
import re
import subprocess
import sys
import unittest

BUILD, MPIRUN = sys.argv[1:3]
NIC = "FI_SENNIT_RAIL=tcp"
NIC_PORTS = ["FI_TCP_PORT_LOW_RANGE=21000", "FI_TCP_PORT_HIGH_RANGE=21099"]


class Job:
    """Runs the tour with one rank for each (host, variables)."""

    def __init__(self, *ranks):
        line = [
            f"{BUILD}/bin/sennit",
            "run",
            MPIRUN,
            "--bind-to",
            "none",
            "--mca",
            "mpi_yield_when_idle",
            "1",
        ]
        # Debian 13's mpirun crashes if each rank has a command and a host of its own.
        cases = "".join(f"{rank}) exec env {' '.join(own)} $0 20;;" for rank, (_, own) in enumerate(ranks))
        line += ["-host", ",".join(host for host, _ in ranks), "-n", str(len(ranks))]
        line += ["sh", "-c", f"case $OMPI_COMM_WORLD_RANK in {cases} esac", f"{BUILD}/bin/mpi_tour"]
        environment = os.environ | {"FI_SENNIT_STATS": "1"}
        ended = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=100)
        self.log = ended.stdout + ended.stderr
        assert ended.returncode == 0 and "are right" in ended.stdout, self.log
        self.warnings = re.findall(r"^sennit: warning: (.*)", ended.stderr, re.MULTILINE)
        self.links = set(re.findall(r"^sennit: peer .* link (\w+) ", ended.stderr, re.MULTILINE)) - {"self"}


class OverANic(unittest.TestCase):
    def test_ranks_with_and_without_a_nic_mix_with_shared_memory_beside_them(self):
        job = Job(("hosta", [NIC]), ("hosta", [NIC]), ("hostb", [NIC]), ("hostb", []))
        self.assertEqual(job.links, {"shm", "ofi", "tcp"}, job.log)
        self.assertEqual(job.warnings, [])

    def test_a_forced_nic_serves_one_host_too_and_reads_the_bulk_data(self):
        forced = [NIC, "FI_SENNIT_LINKS=ofi"]
        job = Job(("hosta", forced), ("hosta", forced))
        self.assertEqual(job.links, {"ofi"}, job.log)
        version = subprocess.check_output(["pkg-config", "--modversion", "libfabric"], text=True)
        has_rma = tuple(map(int, version.split(".")[:2])) >= (1, 18)
        self.assertRegex(job.log, r"link ofi .*direct bytes [1-9]\d{6}" if has_rma else "has no RMA")

    def test_a_nic_that_cannot_open_gives_one_warning_and_tcp(self):
        job = Job(("hosta", [NIC]), ("hostb", ["FI_SENNIT_RAIL=tcp:nonesuch"]))
        self.assertEqual(job.links, {"tcp"}, job.log)
        self.assertEqual(len(job.warnings), 1, job.log)
        self.assertIn("nonesuch", job.warnings[0])

    def test_a_nic_that_cannot_reach_its_peer_gives_each_rank_one_warning_and_tcp(self):
        chain = "chain out { type filter hook output priority 0; tcp dport 21000-21099 drop; }"
        rules = f"table inet nic {{ {chain}; }}\n"
        for host in ("hosta", "hostb"):
            subprocess.run(["on", host, "nft -f -"], input=rules, text=True, check=True)
            self.addCleanup(subprocess.run, ["on", host, "nft", "delete table inet nic"], check=True)
        variables = [NIC, *NIC_PORTS, "FI_SENNIT_CONNECT_TIMEOUT=4s"]
        job = Job(("hosta", variables), ("hostb", variables))
        self.assertEqual(job.links, {"tcp"}, job.log)
        self.assertEqual(len(job.warnings), 2, job.log)
        for warning in job.warnings:
            self.assertIn("the tcp NIC test0 cannot reach the peer: no packet came through in 2", warning)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
