"""What a wheel from tools/wheel holds beside the Python module, used where pip has put it."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sennit

PACKAGE = Path(sennit.__file__).parent
COMMAND = Path(sys.executable).with_name("sennit")


def output(*words, **variables):
    result = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def checks(**variables):
    return {
        check["name"]: check
        for check in json.loads(output(COMMAND, "doctor", "--json", **variables))["checks"]
    }


def test_it_needs_only_the_c_and_cpp_runtimes():
    for file in [PACKAGE / "bin/sennit", *PACKAGE.rglob("*.so")]:
        dynamic = output("readelf", "--dynamic", file)
        allowed = (
            r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.|ld-linux|libsennit-|libsodium-|libfmt-|mca_pml_sennit"
        )
        others = [name for name in re.findall(r"NEEDED.*\[(.*)]", dynamic) if not re.match(allowed, name)]
        assert others == (["libfabric.so.1"] if file.name == "libsennit-fi.so" else []), file
        for folders in re.findall(r"PATH.*\[(.*)]", dynamic):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), file


@pytest.mark.parametrize("kind, library", [("cuda", "libcuda.so.1"), ("rocm", "libhsa-runtime64.so.1")])
def test_it_moves_device_memory(kind, library):
    double = Path(os.environ["SENNIT_CUDA_DOUBLE"]).with_name(library)
    assert checks(LD_PRELOAD=str(double))[kind]["status"] == "ok"


def test_it_has_the_provider_and_the_nic_link():
    found = checks(FI_SENNIT_RAIL="tcp")
    assert found["provider"]["status"] == found["ofi"]["status"] == "ok"
    assert str(PACKAGE) in found["provider"]["detail"]


def test_the_doctor_passes_without_libfabric(tmp_path):
    (tmp_path / "libfabric.so.1").touch()
    assert checks(LD_LIBRARY_PATH=str(tmp_path))["provider"]["status"] == "absent"


def test_it_runs_an_mpi_job(tmp_path):
    output("mpicc", Path(__file__).parents[2] / "examples/mpi/tour.c", "-o", tmp_path / "tour")
    job = f"{sys.executable} -m sennit run mpirun --oversubscribe -n 2 {tmp_path}/tour 2>&1"
    said = output("sh", "-c", job, FI_SENNIT_STATS="1", OMPI_MCA_pml_base_verbose="10")
    assert " link shm " in said and "component sennit selected" in said
    files = PACKAGE.glob("lib/sennit-openmpi/5.0.*/mca_*_sennit.so")
    assert sorted(file.name.split("_")[1] for file in files) == ["coll", "osc", "pml"]


def test_a_job_inherits_no_ignored_signal_from_python():
    ignored = int(output(COMMAND, "run", "grep", "SigIgn", "/proc/self/status").split()[1], 16)
    assert not any(ignored >> (number - 1) & 1 for number in (signal.SIGPIPE, signal.SIGXFSZ))
