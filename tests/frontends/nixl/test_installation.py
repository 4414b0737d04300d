"""`sennit nixl`, the doctor's line, and the interface of the NIXL that is installed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nixl_cu12

PACKAGES = Path(nixl_cu12.__file__).parent.parent
LIBRARIES = ".nixl_cu12.mesonpy.libs"
LINK = f"{LIBRARIES}/plugins/libplugin_SENNIT.so"


def run(*words, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)


def example(packages, tmp_path):
    """Runs the C++ program that comes in NIXL's wheel."""
    program = Path(shutil.copy(packages / "nixl_cu12.scripts/nixl_example", tmp_path))
    program.chmod(0o755)
    return run(program, "SENNIT", LD_LIBRARY_PATH=f"{packages / LIBRARIES}:{packages / 'nixl_cu12.libs'}")


def diagnosis(**variables):
    checks = json.loads(run("sennit", "doctor", "--json", FI_SENNIT_LINKS="shm", **variables).stdout)[
        "checks"
    ]
    found = next(check for check in checks if check["name"] == "nixl")
    return "{status}: {detail}. {fix}".format(**found)


def test_the_methods_are_in_the_order_of_nixls_own_back_end():
    plugin = PACKAGES / LIBRARIES / "plugins/libplugin_UCX.so"
    table = re.search(r"(\w+) (\w+) . _ZTV13nixlUcxEngine\n", run("nm", "-DS", plugin).stdout)
    start, size = (int(number, 16) for number in table.groups())
    entries = re.findall(r"(?m)^(\w+) .* nixl\w+Engine::(\w+)\(", run("readelf", "-rWC", plugin).stdout)
    theirs = [name.lower() for at, name in sorted(entries) if start <= int(at, 16) < start + size]
    source = (Path(__file__).parents[3] / "frontends/nixl/abi.hpp").read_text()
    ours = [name.replace("_", "") for name in re.findall(r"virtual \S+ (\w+)\(", source)]
    # What follows them is that back end's own.
    assert ours == theirs[: len(ours)]


def test_nixls_example(tmp_path):
    result = example(PACKAGES, tmp_path)
    assert result.returncode == 0 and "Test done" in result.stdout, result.stderr


def test_ucx_works_beside_sennit():
    code = """if True:
        from agents import Agent
        near, far = Agent("near", 1), Agent("far", 2)
        for agent in (near, far):
            agent.create_backend("UCX")
        near.add_remote_agent(far.get_agent_metadata())
        for back_end in ("UCX", "SENNIT"):
            near.agent.genNotif("far", back_end, [near.backends[back_end]])
        while near.get_new_notifs() or len(far.update_notifs().get("near", [])) < 2:
            pass
        print(sorted(far.notifs["near"]), flush=True)"""
    result = run(sys.executable, "-c", code, PYTHONPATH=f"{PACKAGES}:{Path(__file__).parent}")
    assert result.stdout == "[b'SENNIT', b'UCX']\n", result.stderr


def test_install_and_remove(tmp_path):
    folders = [tmp_path / f".nixl_cu{major}.mesonpy.libs/plugins" for major in (12, 13)]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "libplugin_UCX.so").touch()
        (folder.parent / "libnixl_common.so").symlink_to(PACKAGES / LIBRARIES / "libnixl_common.so")
    (tmp_path / LINK).symlink_to("/an/installation/that/has/gone")
    assert re.match(r"absent: .* does not see .* sennit nixl install", diagnosis(PYTHONPATH=tmp_path))
    for action, left in [("install", 2), ("install", 2), ("remove", 1), ("remove", 1), ("install", 2)]:
        assert run("sennit", "nixl", action, PYTHONPATH=tmp_path).returncode == 0
        assert [sum(file.exists() for file in folder.iterdir()) for folder in folders] == [left, left]
    assert re.match(r"ok: .*NIXL 1\..*cu12.* and NIXL 1\..*cu13", diagnosis(PYTHONPATH=tmp_path))


def test_a_chosen_folder_is_the_only_one(tmp_path):
    assert diagnosis(NIXL_PLUGIN_DIR=tmp_path).startswith("absent")
    assert run("sennit", "nixl", "install", NIXL_PLUGIN_DIR=tmp_path).returncode == 0
    code = (
        "import nixl_cu12 as n; print(*n.nixl_agent('a', n.nixl_agent_config(backends=['SENNIT'])).backends)"
    )
    assert run(sys.executable, "-c", code, NIXL_PLUGIN_DIR=tmp_path).stdout == "SENNIT\n"


def test_the_file_of_another_installation_stays(tmp_path):
    (tmp_path / "libplugin_SENNIT.so").write_text("theirs")
    assert run("sennit", "nixl", "remove", NIXL_PLUGIN_DIR=tmp_path).returncode == 0
    assert "is no link" in run("sennit", "nixl", "install", NIXL_PLUGIN_DIR=tmp_path).stderr
    assert (tmp_path / "libplugin_SENNIT.so").read_text() == "theirs"


def test_a_nixl_that_does_not_tell_its_release_is_refused(tmp_path):
    (tmp_path / LIBRARIES / "plugins").mkdir(parents=True)
    (tmp_path / LIBRARIES / "libnixl_common.so").touch()
    result = run("sennit", "nixl", "install", PYTHONPATH=tmp_path)
    assert result.returncode == 1 and "a NIXL of unknown release" in result.stderr


def test_mistakes_name_their_fix(tmp_path):
    for words, variables, status, hint in [
        (["install"], {"PYTHONPATH": ""}, 1, "pip install nixl"),
        (["install"], {"NIXL_PLUGIN_DIR": tmp_path / "missing"}, 1, "cannot change"),
        (["instal"], {}, 2, "sennit nixl install"),
    ]:
        result = run("sennit", "nixl", *words, **variables)
        assert result.returncode == status and hint in result.stderr


def test_another_release_is_refused(tmp_path):
    packages = Path(os.environ["SENNIT_REFUSED_NIXL"])
    objection = "is for NIXL 1.4 and 1.5, and this is NIXL 0.9.0"
    result = run("sennit", "nixl", "install", PYTHONPATH=packages)
    assert result.returncode == 1 and objection in result.stderr and not (packages / LINK).exists()
    assert re.match(f"warning: .*{objection}. Run pip", diagnosis(PYTHONPATH=packages))
    # As after NIXL was replaced under an installed link.
    (packages / LINK).symlink_to((PACKAGES / LINK).resolve())
    try:
        refused = example(packages, tmp_path)
    finally:
        (packages / LINK).unlink()
    assert refused.returncode > 0 and objection in refused.stderr
