"""The build's choice of modules and of a CUDA compiler, on a tiny tree with stand-ins for nvcc."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from buildsystem import cuda, modules
from buildsystem.graph import ROOT

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
SETUP = ("setup.py", "build_ext", "--inplace")
IN_PLACE = ("-m", "buildsystem")
GPUS = {"11.5": "75 80 87", "12.4": "70 75 80 87 90", "13.0": "75 80 87 90 100 120"}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("PDCONV_BUILD", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def python(tmp_path):
    """Runs Python in a tree whose only source is empty."""
    shutil.copytree(ROOT / "buildsystem", tmp_path / "buildsystem")
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    for package in ("pdconv", "pdconv/kernels", "models", "models/new"):
        write(tmp_path / package / "__init__.py")
    write(tmp_path / "csrc/bindings/cpu.cpp")
    return lambda *arguments, **settings: subprocess.run(
        [sys.executable, *arguments],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Hides the machine's nvcc, and makes stand-ins. That of "path" is on PATH."""
    monkeypatch.setattr(os, "get_exec_path", lambda env=None: [str(tmp_path / "path/bin")])
    monkeypatch.setattr(cuda, "USUAL_HOME", tmp_path / "usual")
    monkeypatch.setattr(cuda.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))

    def make(home, release="13.0", complaint=None):
        gpus = " ".join(f"sm_{number}" for number in GPUS[release].split())
        program = write(
            tmp_path / home / "bin/nvcc",
            f"#!/bin/sh\ncase $1 in\n--version) echo release {release}, V{release}.1;;\n"
            f"--list-gpu-code) echo {gpus};;\n"
            f"*) echo {complaint} >&2; exit {int(bool(complaint))};;\nesac\n",
        )
        program.chmod(0o755)
        return str(program)

    return make


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("command", [SETUP, IN_PLACE])
def test_a_narrower_build_removes_the_modules_that_it_leaves_out(python, tmp_path, command):
    kernels = write(tmp_path / f"pdconv/kernels/_cuda{SUFFIX}").parent
    result = python(*command, PDCONV_BUILD="baseline")
    assert result.returncode == 0, result.stderr
    assert [module.name for module in kernels.glob("*.so")] == [f"_baseline{SUFFIX}"]


def test_sources_of_one_name_in_two_folders_are_both_built_without_setuptools(python, tmp_path):
    write(tmp_path / "setuptools.py", "raise ImportError")
    for folder in ("one", "two/deeper"):
        write(tmp_path / "csrc/cpu" / folder / "same.cpp", f'auto {folder[:3]} = "in {folder}";')
    result = python(*IN_PLACE, PDCONV_BUILD="baseline")
    assert result.returncode == 0, result.stderr
    module = (tmp_path / f"pdconv/kernels/_baseline{SUFFIX}").read_bytes()
    assert b"in one" in module and b"in two/deeper" in module


def test_a_compile_error_fails_the_build(python, tmp_path):
    write(tmp_path / "csrc/bindings/cpu.cpp", "#error broken\n")
    result = python(*SETUP, PDCONV_BUILD="baseline")
    assert result.returncode and "broken" in result.stdout


def test_an_unknown_module_is_refused(python):
    result = python(*SETUP, PDCONV_BUILD="avx9")
    assert result.returncode and "PDCONV_BUILD names ['avx9']" in result.stderr


def test_the_distributions_hold_every_package_and_what_builds_them(python, tmp_path):
    script = "from buildsystem.backend import *; build_sdist('dist'); build_wheel('dist')"
    # No nvcc builds for this GPU, so the CUDA module is wanted and then left out.
    result = python("-c", script, TORCH_CUDA_ARCH_LIST="99.0")
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        names = set(wheel.namelist())
    assert {"pdconv/models/new/__init__.py", f"pdconv/kernels/_baseline{SUFFIX}"} <= names
    assert not any("buildsystem" in name or "_cuda" in name for name in names)
    with tarfile.open(*tmp_path.glob("dist/*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"buildsystem/backend.py", "csrc/bindings/cpu.cpp"} <= names


@pytest.mark.parametrize("kind", ["wheel", "editable", "sdist"])
def test_pip_is_asked_for_the_compiler_only_to_compile(python, kind):
    script = f"from buildsystem.backend import *; print(get_requires_for_build_{kind}())"
    result = python("-c", script, TORCH_CUDA_ARCH_LIST="99.0")
    assert result.returncode == 0, result.stderr
    assert (cuda.PIP_COMPILER in result.stdout) == (kind != "sdist")


def test_the_system_toolkits_come_before_pips(toolkit):
    assert modules.requirements() == [cuda.PIP_COMPILER]
    for home in ("nvidia/cu13", "usual", "path", "home"):
        program = toolkit(home)
        assert cuda.find_nvcc()[0] == program
        assert modules.requirements() == []


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"release": "11.5"}, "older than CUDA 12"),
        ({"complaint": "unsupported GNU version"}, "unsupported GNU version"),
    ],
)
def test_an_unusable_toolkit_gives_way_to_pips(toolkit, tmp_path, fault, reason):
    toolkit("path", **fault)
    assert modules.requirements() == [cuda.PIP_COMPILER]
    with pytest.raises(cuda.UnusableError, match=reason):
        cuda.find_nvcc()
    program = toolkit("nvidia/cu13")
    assert {program, f"-L{tmp_path}/nvidia/cu13/lib"} <= set(cuda.find_nvcc())


def test_no_usable_toolkit_fails_only_a_build_that_names_cuda(
    toolkit, tmp_path, monkeypatch, capsys
):
    toolkit("path", complaint="unsupported GNU version")
    monkeypatch.setattr(modules, "_MODULES", ["cuda"])
    assert modules.build(tmp_path.joinpath) == []
    assert "unsupported GNU version" in capsys.readouterr().err
    monkeypatch.setenv("PDCONV_BUILD", "cuda")
    with pytest.raises(SystemExit, match="unsupported GNU version"):
        modules.build(tmp_path.joinpath)


def test_a_build_for_the_cpu_asks_for_no_compiler(toolkit, monkeypatch):
    monkeypatch.setenv("PDCONV_BUILD", "cpu")
    assert "baseline" in modules.wanted() and modules.requirements() == []


@pytest.mark.parametrize(
    ("driver", "listed", "asks"),
    [(None, "", False), ("libcuda.so.1", "", True), (None, "9.0", True)],
)
def test_arm_asks_for_the_compiler_on_a_sign_of_a_gpu(toolkit, monkeypatch, driver, listed, asks):
    monkeypatch.setattr(cuda.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cuda, "find_library", lambda name: driver)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert bool(modules.requirements()) == asks


@pytest.mark.parametrize(
    ("release", "listed", "codes"),
    [
        ("13.0", "", "sm_75 sm_80 sm_87 sm_90 compute_90 sm_100 sm_120"),
        ("12.4", "", "sm_75 sm_80 sm_87 sm_90 compute_90"),
        ("13.0", "7.0;8.7;9.0a+PTX", "sm_87 sm_90a compute_90a"),
        ("12.4", "7.0", "sm_70"),
    ],
)
def test_the_gpus_are_those_that_nvcc_knows(toolkit, monkeypatch, release, listed, codes):
    toolkit("path", release)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert (
        " ".join(flag.rpartition("=")[2] for flag in cuda.find_nvcc() if "code=" in flag) == codes
    )


def test_a_toolkit_that_predates_a_listed_gpu_gives_way(toolkit, monkeypatch):
    toolkit("path", "12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 12.0")
    assert modules.requirements() == [cuda.PIP_COMPILER]


def test_a_gpu_given_by_name_is_refused(toolkit, monkeypatch):
    toolkit("path")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(SystemExit, match="write numbers"):
        cuda.find_nvcc()
