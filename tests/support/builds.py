"""Test builds of the kernels: csrc/cuda for the host, and either device's under sanitizers."""

import fcntl
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import ninja
import pybind11
import pytest

ROOT = Path(__file__).parents[2]
FOLDER = Path("build", f"tests-{sys.implementation.cache_tag}")
CXX = shlex.split(os.environ.get("CXX", "c++"))
# Whether this is the process that `run_sanitized` starts.
SANITIZED = "PDCONV_SANITIZED" in os.environ

_COMMON = "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -Wno-psabi -Icsrc"
_SANITIZE = "-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
_FLAGS = {"cuda": "-Og -Itests/support/host -x c++", "cpu": "-Og -fopenmp -march=native"}
_SOURCES = {"cuda": "csrc/cuda/*.cu", "cpu": "csrc/cpu/*.cpp"}


def _script():
    lines = [
        f"builddir = {FOLDER}",
        "rule compile",
        f"  command = {shlex.join(CXX)} {_COMMON} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {shlex.join(CXX)} -shared -fopenmp $flags $in -o $out",
    ]

    def step(rule, name, inputs, flags):
        lines.append(f"build {FOLDER / name}: {rule} {' '.join(inputs)}\n  flags = {flags}")
        return str(FOLDER / name)

    headers = shlex.join(
        f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
    )
    shared = {
        device: [step("compile", f"bindings/{device}.o", [f"csrc/bindings/{device}.cpp"], headers)]
        for device in _SOURCES
    }
    fibers = "-O2 -fcf-protection=none -Itests/support/host"
    shared["cuda"].append(step("compile", "fibers.o", ["tests/support/host/fibers.cpp"], fibers))
    for device, checks in (("cuda", ""), ("cuda", _SANITIZE), ("cpu", _SANITIZE)):
        name, flags = _name(device, bool(checks)), f"{checks} {_FLAGS[device]}"
        objects = [
            step("compile", f"{name}/{source.stem}.o", [str(source.relative_to(ROOT))], flags)
            for source in sorted(ROOT.glob(_SOURCES[device]))
        ]
        step("link", f"{name}.so", shared[device] + objects, checks)
    return "\n".join(lines) + "\n"


def _name(device, sanitized):
    return f"{device}-sanitized" if sanitized else device


@cache
def _build(device, sanitized):
    """Brings a module up to date. Returns its path and ninja's result, to cache failures too."""
    target, script = FOLDER / f"{_name(device, sanitized)}.so", ROOT / FOLDER / "build.ninja"
    script.parent.mkdir(parents=True, exist_ok=True)
    program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with open(script.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the folder
        script.write_text(_script())
        command = [program, "-f", script, "-j", jobs, target]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return ROOT / target, result


@cache
def load(device, entry):
    """Imports the device's module, sanitized if this process is, through the named entry."""
    path, build = _build(device, SANITIZED)
    assert build.returncode == 0, build.stdout + build.stderr
    spec = importlib.util.spec_from_file_location(entry, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_sanitized(*pytest_arguments):
    """Runs tests in a process where the `provider` fixture's kernels are under ASan and UBSan.

    For example, `run_sanitized("tests/ops/test_pool.py", "-k", "emulated")`.
    """
    if SANITIZED:
        pytest.skip("this is the sanitized process")
    # ASan must come first, and finds the C++ library's exception hooks only if that is loaded too.
    libraries = [
        subprocess.check_output([*CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "PDCONV_SANITIZED": "1",
        "LD_PRELOAD": " ".join(libraries),
        # Python leaks by design, and ASan's stand-in stacks know nothing of the fibers.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # Reports go to the real stderr just before the process dies, so pytest must not capture it.
    command = [sys.executable, "-m", "pytest", "-xq", "--capture=sys", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, *pytest_arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:8000]
