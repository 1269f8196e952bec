"""scripts/gpu-check, with stand-ins for the programs that need a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from pdconv.ops import journal

from .support import explain_cases
from .support.builds import ROOT
from .support.launches import recorded
from .support.providers import HAS_GPU

# It notes its arguments, and fails or hangs where the environment says so.
PYTHON = """#!/bin/bash
[[ $1 == -c ]] && exec echo 9.0
[[ $* == *--list* ]] && echo sdnet/case
(IFS=$'\\t'; echo "$*" >>"$CALLS")
[[ $* == *${HANG:-never}* ]] && exec sleep 600
[[ $* != *${FAIL:-never}* ]]
"""
# The real one, with no patience for the step that hangs.
TIMEOUT = f"""#!/bin/bash
[[ $* == *${{HANG:-never}}* ]] && set -- "$1" 0.2 "${{@:3}}"
exec {shutil.which("timeout")} "$@"
"""
SANITIZER = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
exec "$@"
"""
# Does each command's own selection, on a machine that seems to have a GPU.
SELECT = """
import json, sys, pytest, torch
from unittest import mock
import benchmarks.__main__, pdconv.models.cli

class Keep:
    def pytest_collection_finish(self, session):
        selected.append([item.nodeid for item in session.items])

pdconv.models.cli.make_parser()
selected = []
with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1):
    for _, module, *arguments in json.loads(sys.argv[1]):
        if module == "pytest":
            assert pytest.main([*arguments, "--collect-only", "-n0"], [Keep()]) == 0, arguments
        elif module == "benchmarks":
            assert benchmarks.__main__.main([*arguments, "--list"]) == 0
print(json.dumps([pdconv.models.cli.__file__, selected]))
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a checkout")
    for name in ("benchmarks", "buildsystem", "csrc", "models", "pdconv", "scripts", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("_cuda*.so"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    (folder / "bin").mkdir()
    for name, text in {
        "python3": PYTHON,
        "timeout": TIMEOUT,
        "compute-sanitizer": SANITIZER,
    }.items():
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    return folder


@pytest.fixture
def gpu_check(checkout, tmp_path):
    """Returns the exit status, each step's verdict, and the interpreter's command lines."""

    def run(*arguments, **variables):
        calls = tmp_path / "calls"
        path = f"{checkout / 'bin'}:{os.environ['PATH']}"
        ours = {"PATH": path, "OUT": str(tmp_path), "CALLS": str(calls)}
        command = [checkout / "scripts/gpu-check", *arguments]
        status = subprocess.run(command, env=ours | variables, capture_output=True).returncode
        lines = (tmp_path / "summary.txt").read_text().splitlines()
        verdicts = dict(line.partition(" after ")[0].split(": ") for line in lines)
        return status, verdicts, [line.split("\t") for line in calls.read_text().splitlines()]

    return run


def test_a_step_that_hangs_or_fails_costs_only_itself(gpu_check):
    status, everything, _ = gpu_check()
    assert status == 0 and set(everything.values()) == {"passed"}
    status, verdicts, _ = gpu_check(HANG="repeats", FAIL="looping or small_tile")
    assert status == 1
    assert verdicts == everything | {
        "production sizes": "OUT OF TIME",
        "racecheck Triton": "FAILED",
    }


def test_nothing_follows_a_failed_build(gpu_check):
    assert gpu_check(FAIL="buildsystem")[:2] == (1, {"build": "FAILED"})


def test_steps_can_be_chosen_and_arguments_reach_the_benchmark(gpu_check):
    status, verdicts, calls = gpu_check("dcr/*", STEPS="^benchmarks$")
    assert status == 0 and list(verdicts) == ["build", "benchmarks"]
    assert calls[-1][-1] == "dcr/*"


def test_every_step_selects_tests_or_cases_that_exist(gpu_check, checkout):
    calls = gpu_check()[2]
    copy = checkout / "build/gpu-check-copy"
    command = [sys.executable, "-c", SELECT, json.dumps(calls)]
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    result = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr
    origin, selected = json.loads(result.stdout.splitlines()[-1])
    assert origin.startswith(str(copy))
    assert len(selected) == sum("pytest" in call for call in calls) > 0
    assert not [test for tests in selected for test in tests if "emulated" in test]


def test_without_a_gpu_it_says_so(tmp_path):
    environment = os.environ | {
        "PYTHON": sys.executable,
        "CUDA_VISIBLE_DEVICES": "",
        "OUT": str(tmp_path),
    }
    result = subprocess.run([ROOT / "scripts/gpu-check"], env=environment, capture_output=True)
    assert result.returncode == 1 and b"needs an NVIDIA GPU" in result.stderr


CASES = ["sdnet/1x3x320x320/inference/best-layout/bf16", "block/3x91x53x47/step/channels-last/fp32"]
emulated = pytest.mark.skipif(HAS_GPU, reason="the emulated GPU has no Triton beside a real one")


@emulated
def test_the_defaults_are_printed_and_compared_with_the_last_run(tmp_path, capsys):
    saved = tmp_path / "defaults.txt"
    with recorded():
        assert explain_cases.main([*CASES, "--device=cpu", f"--save={saved}"]) is None
        tables = saved.read_text()
        assert capsys.readouterr().out == tables
        assert re.search(r"block +pdconv +Triton +Triton", tables)
        again = [*CASES, "--device=cpu", f"--same-as={saved}"]
        assert explain_cases.main(again) is None
        saved.write_text(tables.replace("Triton", "-", 1))
        assert "not reused" in explain_cases.main(again)


@emulated
def test_a_kernel_that_is_lost_fails_the_defaults(monkeypatch):
    monkeypatch.setattr(journal, "_warned", set())
    launch = "pdconv.kernels.triton.launches.Launch.__call__"
    with recorded(), mock.patch(launch, side_effect=RuntimeError("it races")):
        assert "it races" in explain_cases.main([CASES[1], "--device=cpu"])
