"""The C++ compiler, and the sources and flags that all builds of the kernels share."""

import os
import shlex
import sysconfig
from pathlib import Path

import pybind11

from .graph import ROOT, Graph

CXX = shlex.split(os.environ.get("CXX", "c++"))
LANGUAGE_FLAGS = ["-std=c++17", "-Icsrc"]
LIBRARY_FLAGS = ["-fPIC", "-fvisibility=hidden"]
_PATTERNS = {"cpu": "*.cpp", "cuda": "*.cu"}


def kernel_sources(device: str) -> list[Path]:
    found = (ROOT / "csrc" / device).rglob(_PATTERNS[device])
    return sorted(source.relative_to(ROOT) for source in found)


def compile_bindings(graph: Graph, device: str, compiler: list[str]) -> list[Path]:
    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    return graph.compile("bindings", [Path(f"csrc/bindings/{device}.cpp")], compiler + headers)
