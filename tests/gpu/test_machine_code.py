"""Reads the CUDA module that the install compiled."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import pytest


def cuobjdump(*arguments):
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tool)}
    return subprocess.check_output([tool, *arguments], text=True, env=environment)


@pytest.fixture(scope="module")
def module():
    if not shutil.which("nvcc") or "cuda" not in os.environ.get("PDCONV_BUILD", "cuda"):
        pytest.skip("this install has no CUDA module")
    return find_spec("pdconv.kernels._cuda").origin


@pytest.mark.parametrize("architecture", ["sm_80", "sm_87", "sm_90"])
def test_no_kernel_spills(module, architecture):
    usage = cuobjdump("-res-usage", "-arch", architecture, module)
    stacks = dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage))
    if not stacks and os.environ.get("TORCH_CUDA_ARCH_LIST"):
        pytest.skip(f"TORCH_CUDA_ARCH_LIST leaves out {architecture}")
    assert stacks
    assert {kernel: size for kernel, size in stacks.items() if size != "0"} == {}
