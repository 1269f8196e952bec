"""Finds a CUDA compiler that works, and says which GPUs it builds for."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from ctypes.util import find_library
from pathlib import Path
from typing import NamedTuple

from .host import CXX, LANGUAGE_FLAGS

PIP_COMPILER = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
# Any GPU from 9.0 on that has no code here compiles the PTX when the module loads.
DEFAULT_ARCHITECTURES = "7.5 8.0 8.7 9.0+PTX 10.0 12.0"
USUAL_HOME = Path("/usr/local/cuda")
_OLDEST_RELEASE = 12
# The kernels use no newer feature, so later GPUs share one of these and nvcc's slow front end.
_VIRTUAL_ARCHITECTURES = (80, 90)
# The headers on which an nvcc fails if the C++ compiler or the C library is too new for it.
_PROBE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cmath>
#include <functional>
__global__ void probe(float* x) { *x = std::floor(*x); }
"""


class Architecture(NamedTuple):
    number: int
    suffix: str
    with_ptx: bool


class UnusableError(Exception):
    """Says why there is no nvcc, or why one cannot build the kernels."""


def find_nvcc() -> list[str]:
    """The command of the first nvcc that works, with its architectures."""
    reasons = []
    for program in dict.fromkeys(_candidates()):
        try:
            return _checked_command(program)
        except (UnusableError, OSError) as reason:
            reasons.append(f"{program}: {reason}")
    raise UnusableError("\n".join(reasons) or "no nvcc was found")


def pip_compiler_suits(asked_for_cuda: bool) -> bool:
    """Most ARM machines are small boards with no NVIDIA GPU, so there it takes a sign of one."""
    if platform.machine() == "aarch64":
        return asked_for_cuda or bool(find_library("cuda"))
    return platform.machine() == "x86_64"


def _candidates() -> Iterator[Path]:
    home = os.environ.get("CUDA_HOME")
    folders = [Path(home, "bin")] if home else []
    folders += [*map(Path, os.get_exec_path()), USUAL_HOME / "bin"]
    folders += [Path(packages, "nvidia/cu13/bin") for packages in sys.path]
    for folder in folders:
        if program := shutil.which("nvcc", path=folder):
            yield Path(program).absolute()


def _checked_command(program: Path) -> list[str]:
    release = re.search(r"release (\d+)\.\d+", _run([str(program), "--version"]))
    if not release or int(release[1]) < _OLDEST_RELEASE:
        raise UnusableError(f"it is older than CUDA {_OLDEST_RELEASE}")
    known = re.findall(r"sm_(\d+)", _run([str(program), "--list-gpu-code"]))
    architectures = _architectures({int(number) for number in known})
    command = [str(program), "--cudart=static"]
    if program.match("nvidia/cu13/bin/nvcc"):
        command.append(f"-L{program.parents[1] / 'lib'}")  # it looks in lib64
    if not shutil.which("g++"):
        command.append(f"-ccbin={CXX[-1]}")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text(_PROBE)
        flags = [*LANGUAGE_FLAGS, *_code_flags(architectures[:1]), "-shared", "-Xcompiler=-fPIC"]
        _run([*command, *flags, str(source), "-o", f"{source}.so"])
    return command + _code_flags(architectures)


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UnusableError((result.stderr or result.stdout).strip()[:1000])
    return result.stdout


def _architectures(known: set[int]) -> list[Architecture]:
    """Those wanted that an nvcc knows. One that predates a GPU named by the user will not do."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    wanted = [_parse(entry) for entry in listed or DEFAULT_ARCHITECTURES.split()]
    usable = [entry for entry in wanted if entry.number in known]
    if not usable or (listed and max(wanted).number > max(known)):
        raise UnusableError(f"it cannot build for TORCH_CUDA_ARCH_LIST={' '.join(listed)}")
    return usable


def _parse(entry: str) -> Architecture:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
    if not match:
        sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write numbers, such as 8.7 or 9.0+PTX")
    return Architecture(int(match[1] + match[2]), match[3], bool(match[4]))


def _code_flags(architectures: list[Architecture]) -> list[str]:
    flags = []
    for number, suffix, with_ptx in architectures:
        earlier = [base for base in _VIRTUAL_ARCHITECTURES if base <= number and not suffix]
        virtual = f"compute_{max(earlier, default=number)}{suffix}"
        flags.append(f"-gencode=arch={virtual},code=sm_{number}{suffix}")
        if with_ptx:
            flags.append(f"-gencode=arch={virtual},code={virtual}")
    return list(dict.fromkeys(flags))
