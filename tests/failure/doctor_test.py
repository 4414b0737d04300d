"""`sennit doctor` on healthy and sick hosts, and between two."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["SENNIT_BUILD"])
SENNIT = BUILD / "bin/sennit"
TWO_HOSTS = Path(__file__).resolve().parents[2] / "tools/twohosts"


class Doctor(unittest.TestCase):
    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory(dir=BUILD)))

    def call(self, *line, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home)} | variables
        return subprocess.run(
            line, env=environment, cwd=self.home, capture_output=True, text=True, timeout=120
        )

    def checks(self, *line, **variables):
        result = self.call(*(line or (SENNIT, "doctor", "--json")), **variables)
        self.assertIn(result.returncode, (0, 1), result.stderr)
        report = json.loads(result.stdout)
        failed = [check for check in report["checks"] if check["status"] == "failed"]
        self.assertEqual((report["ok"], result.returncode), (not failed, int(bool(failed))))
        self.assertTrue(all(check["fix"] for check in failed), failed)
        self.found = {check["name"]: check for check in report["checks"]}
        return self.found

    def expect(self, check, status, *phrases):
        self.assertEqual(check["status"], status, check)
        for phrase in phrases:
            self.assertIn(phrase, f"{check['detail']} {check['fix']}")

    def test_a_healthy_host(self):
        checks = self.checks(FI_SENNIT_RAIL="tcp")
        for link in ("self", "shm", "ofi", "tcp"):
            self.expect(checks[link], "ok")
            self.assertEqual(checks[link]["link"], link)
            self.assertGreater(checks[link]["gigabytes_per_s"], 0)
        for name in ("settings", "provider", "host"):
            self.expect(checks[name], "ok")
        self.expect(checks["addresses"], "ok", "10.77.0.1")
        self.expect(checks["key"], "absent")
        self.assertEqual(list(self.home.iterdir()), [])

    def test_for_people(self):
        result = self.call(SENNIT, "doctor", FI_SENNIT_LINKS="SHM")
        self.assertRegex(result.stdout, r"shm +ok .* GB/s")
        self.assertRegex(result.stdout, r"tcp +absent +FI_SENNIT_LINKS leaves it out")
        self.assertEqual((result.stdout.splitlines()[-1], result.returncode), ("Nothing failed.", 0))

    def test_each_mistake_is_named_and_the_rest_is_still_tried(self):
        (self.home / "key").write_text("secret\n")
        (self.home / "key").chmod(0o644)
        checks = self.checks(
            FI_SENNIT_LINKZ="tcp",
            FI_SENNIT_TCP_STREAMS="12",
            FI_SENNIT_INTERFACES="tset0",
            FI_SENNIT_KEY_FILE="key",
            FI_SENNIT_RAIL="nothing",
        )
        self.expect(checks["settings"], "failed", "Did you mean FI_SENNIT_LINKS?", "Did you mean 8?")
        self.expect(checks["addresses"], "failed", "Did you mean test0?")
        self.expect(checks["key"], "failed", "chmod 600")
        self.expect(checks["ofi"], "failed", "nothing")
        self.expect(checks["shm"], "ok")

    def test_a_container_that_forbids_a_call(self):
        def without(calls):
            forbid = ["strace", "-f", "-o", "/dev/null", "--seccomp-bpf", "-e", f"trace={calls}"]
            return self.checks(*forbid, "-e", f"inject={calls}:error=EPERM", SENNIT, "doctor", "--json")

        checks = without("process_vm_readv,process_vm_writev")
        self.expect(checks["shm"], "ok")
        self.expect(checks["attach"], "warning", "two copies", "PTRACE")
        checks = without("memfd_create")
        self.expect(checks["shm"], "failed", "shared memory", "memfd_create")
        self.expect(checks["tcp"], "ok")

    def test_a_missing_provider(self):
        for folder in ("bin", "lib"):
            (self.home / folder).mkdir()
        shutil.copy(SENNIT, self.home / "bin")
        checks = self.checks(self.home / "bin/sennit", "doctor", "--json", LD_LIBRARY_PATH=str(BUILD / "lib"))
        self.expect(checks["provider"], "failed", "libsennit-fi.so is missing")

    def test_device_memory_against_the_doubles(self):
        doubles = {"cuda": "libcuda.so.1", "rocm": "libhsa-runtime64.so.1"}
        for kind, library in doubles.items():
            with self.subTest(kind):
                if not (BUILD / "gpu-doubles" / library).exists():
                    self.skipTest(f"this build has no {library}")
                checks = self.checks(LD_PRELOAD=str(BUILD / "gpu-doubles" / library))
                self.expect(checks[kind], "ok", "no stop in host memory")

    def across(self, prepare="true", listen="", address="$(cut -d'\"' -f6 said)", **variables):
        script = f"""
            rm -f fifo; mkfifo fifo
            on hostb '{prepare}; {SENNIT} doctor --listen --json {listen}' >fifo &
            head -1 fifo >said
            {SENNIT} doctor --json {address}"""
        return self.checks(TWO_HOSTS, "bash", "-c", script, **variables)["peer"]

    def test_a_second_host(self):
        self.expect(self.across(), "ok", "reached at 10.77.0.2:", "in the clear")

    def test_encryption_is_named_and_is_no_fault_of_the_nic(self):
        peer = self.across(FI_SENNIT_ENCRYPT="on", FI_SENNIT_RAIL="tcp")
        self.expect(peer, "ok", "encrypted, since FI_SENNIT_ENCRYPT is on")
        self.assertTrue(peer["encrypted"])
        self.expect(self.found["ofi"], "absent", "FI_SENNIT_ENCRYPT is on")

    def test_a_second_host_by_name_and_port(self):
        self.expect(self.across(listen="--port 7000", address="hostb:7000"), "ok", "10.77.0.2:7000")

    def test_a_second_host_with_another_key(self):
        arguments = ("export FI_SENNIT_KEY_FILE=other", "--port 7000", "hostb:7000")
        self.expect(self.across(*arguments), "failed", "there is no key file")
        own = self.home / "own"
        own.touch(0o600)
        own.write_text("sennit-key 1 " + "ab" * 32)
        self.expect(self.across(*arguments, FI_SENNIT_KEY_FILE=str(own)), "failed", "another key")

    def test_a_second_host_behind_a_firewall(self):
        chain = "add chain inet wall in { type filter hook input priority 0; policy drop; }"
        wall = f'nft "add table inet wall; {chain}"'
        peer = self.across(wall, FI_SENNIT_CONNECT_TIMEOUT="2s")
        self.expect(peer, "failed", "10.77.0.2:", "timed out", "FI_SENNIT_INTERFACES")

    def test_a_wrong_command_line(self):
        self.assertEqual(self.call(SENNIT, "doctor", "--port", "7000").returncode, 2)
        self.expect(self.checks(SENNIT, "doctor", "--json", "sennit:cut")["peer"], "failed", "whole address")


if __name__ == "__main__":
    unittest.main()
