"""Test builds of the kernels: csrc/cuda for the host, and either device's under sanitizers."""

import fcntl
import importlib.util
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from buildsystem.graph import ROOT, Graph
from buildsystem.host import CXX, LANGUAGE_FLAGS, LIBRARY_FLAGS, compile_bindings, kernel_sources

# Whether this is the process that `run_sanitized` starts.
SANITIZED = "PDCONV_SANITIZED" in os.environ

_COMPILER = [*CXX, *LANGUAGE_FLAGS, *LIBRARY_FLAGS, "-fno-strict-aliasing", "-Wno-psabi"]
_SANITIZE = ["-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_HOST = Path("tests/support/host")
_FLAGS = {"cuda": ["-Og", f"-I{_HOST}", "-x", "c++"], "cpu": ["-Og", "-fopenmp", "-march=native"]}


def _link(graph, device, sanitized):
    name = f"{device}-sanitized" if sanitized else device
    checks = _SANITIZE if sanitized else []
    objects = compile_bindings(graph, device, _COMPILER)
    if device == "cuda":
        flags = ["-O2", "-fcf-protection=none", f"-I{_HOST}"]
        objects += graph.compile("fibers", [_HOST / "fibers.cpp"], _COMPILER + flags)
    objects += graph.compile(name, kernel_sources(device), _COMPILER + checks + _FLAGS[device])
    return graph.link(name, objects, [*CXX, "-fopenmp", *checks])


@cache
def _build(device, sanitized):
    """Brings a module up to date. Returns its path and ninja's result, to cache failures too."""
    graph = Graph("tests")
    # All are described each time, as ninja forgets the headers of steps that its script lacks.
    variants = [("cuda", False), ("cuda", True), ("cpu", True)]
    target = {variant: _link(graph, *variant) for variant in variants}[device, sanitized]
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    (ROOT / graph.folder).mkdir(parents=True, exist_ok=True)
    with open(ROOT / graph.folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the folder
        return ROOT / target, graph.run([target], env=environment, capture_output=True)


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
