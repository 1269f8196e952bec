"""The extension modules of pdconv.kernels: which to build, and with what flags."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from . import cuda
from .graph import ROOT, Graph
from .host import CXX, LANGUAGE_FLAGS, LIBRARY_FLAGS, compile_bindings, kernel_sources

_CPU_FLAGS = ["-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wno-psabi"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# One module for each instruction set, so that no wide instruction leaks into a narrower build
# through a shared inline function. On ARM the baseline is NEON.
_INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    _INSTRUCTION_SETS |= {"avx2": _AVX2, "avx512": _AVX512}
_MODULES = [*_INSTRUCTION_SETS, "cuda"]


def wanted() -> list[str]:
    """The modules that PDCONV_BUILD lists, or all. "cuda" may yet turn out to have no compiler."""
    if sys.platform != "linux" or not shutil.which(CXX[0]):
        return []
    listed = os.environ.get("PDCONV_BUILD", " ".join(_MODULES)).replace(",", " ").split()
    if unknown := set(listed) - {*_MODULES, "cpu"}:
        sys.exit(f"PDCONV_BUILD names {sorted(unknown)}, but this machine builds {_MODULES}")
    if "cpu" in listed:
        listed += _INSTRUCTION_SETS
    return [name for name in _MODULES if name in listed]


def requirements() -> list[str]:
    """What pip must add to the build's environment."""
    if "cuda" not in wanted():
        return []
    try:
        cuda.find_nvcc()
    except cuda.UnusableError:
        asked = "PDCONV_BUILD" in os.environ or bool(os.environ.get("TORCH_CUDA_ARCH_LIST"))
        return [cuda.PIP_COMPILER] if cuda.pip_compiler_suits(asked) else []
    return []


def build(destination: Callable[[str], Path]) -> list[str]:
    """Builds the modules, copies each to the destination of its name, and returns the names."""
    graph = Graph("ninja")
    names = wanted()
    built = {name: _link_cpu(graph, name) for name in names if name != "cuda"}
    if "cuda" in names and (nvcc := _nvcc_or_notice()):
        built["cuda"] = _link_cuda(graph, nvcc)
    if built and graph.run(list(built.values())).returncode:
        sys.exit("pdconv's kernels failed to compile")
    # A module that this build leaves out would still be loaded, with its old code.
    for name in _MODULES:
        destination(name).unlink(missing_ok=True)
    for name, module in built.items():
        destination(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / module, destination(name))
    return list(built)


def _nvcc_or_notice() -> list[str] | None:
    try:
        return cuda.find_nvcc()
    except cuda.UnusableError as reason:
        advice = f"{reason}\nInstall a CUDA toolkit, or pip install '{cuda.PIP_COMPILER}'"
    if "PDCONV_BUILD" in os.environ:
        sys.exit(f"PDCONV_BUILD names cuda, which cannot be built: {advice}")
    print(f"warning: pdconv's CUDA kernels are left out: {advice}", file=sys.stderr)
    return None


def _host_compiler() -> list[str]:
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    return [*CXX, *LANGUAGE_FLAGS, "-O3", *LIBRARY_FLAGS, *extra]


def _link_cpu(graph: Graph, name: str) -> Path:
    compiler = [*_host_compiler(), *_CPU_FLAGS, *_INSTRUCTION_SETS[name]]
    objects = compile_bindings(graph, "cpu", _host_compiler())
    objects += graph.compile(name, kernel_sources("cpu"), compiler)
    linker = [*CXX, "-fopenmp", *shlex.split(os.environ.get("LDFLAGS", ""))]
    return graph.link(name, objects, linker)


def _link_cuda(graph: Graph, nvcc: list[str]) -> Path:
    compiler = [*nvcc, *LANGUAGE_FLAGS, "-O3", "-Xcompiler=" + ",".join(LIBRARY_FLAGS)]
    objects = compile_bindings(graph, "cuda", _host_compiler())
    objects += graph.compile("cuda", kernel_sources("cuda"), compiler)
    return graph.link("cuda", objects, nvcc)
