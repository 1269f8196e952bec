"""setup.py's choice of modules, on a tree whose only source is empty."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


@pytest.fixture
def build(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "setup.py", tmp_path)
    for folder in ("csrc/bindings", "pdconv/kernels"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "csrc/bindings/cpu.cpp").touch()
    return lambda modules: subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--inplace"],
        cwd=tmp_path,
        env=os.environ | {"PDCONV_BUILD": modules},
        capture_output=True,
        text=True,
    )


def test_a_narrower_build_removes_the_modules_that_it_leaves_out(build, tmp_path):
    kernels = tmp_path / "pdconv/kernels"
    (kernels / f"_cuda{SUFFIX}").touch()
    result = build("baseline")
    assert result.returncode == 0, result.stderr
    assert [module.name for module in kernels.iterdir()] == [f"_baseline{SUFFIX}"]


def test_a_compile_error_fails_the_build(build, tmp_path):
    (tmp_path / "csrc/bindings/cpu.cpp").write_text("#error broken\n")
    result = build("baseline")
    assert result.returncode and "broken" in result.stdout


def test_an_unknown_module_is_refused(build):
    result = build("avx9")
    assert result.returncode and "PDCONV_BUILD names ['avx9']" in result.stderr
