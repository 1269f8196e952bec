"""Reads the CUDA module that the install compiled."""

import os
import platform
import re
from importlib.util import find_spec
from math import ceil

import pytest

from buildsystem import cuda, modules

from ..support.machine_code import cuobjdump


@pytest.fixture(scope="module")
def module():
    if "cuda" not in modules.wanted():
        pytest.skip("this install has no CUDA module")
    spec = find_spec("pdconv.kernels._cuda")
    if not spec and platform.machine() != "x86_64":
        pytest.skip("an install on ARM may leave out the CUDA module")
    return spec.origin


def is_wanted(architecture):
    try:
        return any(flag.endswith(f"code={architecture}") for flag in cuda.find_nvcc())
    except cuda.UnusableError:  # pip's compiler built the module, and is gone
        return not os.environ.get("TORCH_CUDA_ARCH_LIST")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_87", "sm_90", "sm_100", "sm_120"])
def test_no_kernel_spills(module, architecture):
    usage = cuobjdump("-res-usage", "-arch", architecture, module)
    stacks = dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage))
    if not stacks and not is_wanted(architecture):
        pytest.skip(f"TORCH_CUDA_ARCH_LIST or an old nvcc leaves out {architecture}")
    assert stacks
    assert {kernel: size for kernel, size in stacks.items() if size != "0"} == {}


@pytest.mark.parametrize(
    "kernel",
    [
        r"tiled_forward\S+Radial",
        r"tiled_backward\S+Radial",
        "pool_forward_kernelIfLi4",
        "pool_backward_kernelIfLi4",
        r"sampling\S+forward_kernelI13__nv_bfloat16Li8",
        "differentiate_kernelIfLi4",
        "gather_kernelIfLi4",
    ],
)
def test_kernels_move_128_bits_at_a_time(module, kernel):
    # The architectures share their source, so one stands for all.
    architecture = re.search(r"sm_\d+", cuobjdump("-lelf", module))[0]
    usage = cuobjdump("-res-usage", "-arch", architecture, module)
    name = re.search(rf"Function (\S+{kernel}\S+):", usage)[1]
    code = cuobjdump("-sass", "-arch", architecture, "-fun", name, module)
    assert re.search(r"LDG\.E\S*\.128", code)
    assert re.search(r"STG\.E\S*\.128", code)
    if kernel.startswith("pool_backward"):
        assert all(".128" in store for store in re.findall(r"STG\.E\S*", code))


@pytest.mark.parametrize(("element", "lanes"), [("f", 4), ("13__nv_bfloat16", 8)])
@pytest.mark.parametrize(
    ("channels", "weighted", "turns", "most"),
    [(64, False, 1, 150), (64, True, 1, 150), (16, False, 4, 185)],
    ids=["wide", "wide depthwise", "InternImage"],
)
def test_the_instructions_for_an_output_of_an_aggregation(
    module, element, lanes, channels, weighted, turns, most
):
    """For a 3x3 with so many channels in an offset group, counting every branch as run."""
    usage = cuobjdump("-res-usage", "-arch", "sm_90", module)
    if "Function" not in usage and not is_wanted("sm_90"):
        pytest.skip("TORCH_CUDA_ARCH_LIST leaves out sm_90")
    halves = 2 if channels >= 8 * lanes else 1
    kernel = rf"sampling\S+forward_kernelI{element}Li{lanes}E\S+ResultE{weighted:d}ELi{halves}E"
    name = re.search(rf"Function (\S+{kernel}\S+):", usage)[1]
    code = cuobjdump("-sass", "-arch", "sm_90", "-fun", name, module)
    lines = [line for line in re.findall(r"/\*\w{4}\*/ +(.*?);", code) if "NOP" not in line]
    jumps = [(index, re.search(r"BRA.*0x(\w+)", line)) for index, line in enumerate(lines)]
    lengths = [index - int(jump[1], 16) // 16 + 1 for index, jump in jumps if jump]
    finding, reading, _, turn = [length for length in lengths if length > 1]  # the loops
    outputs = halves * lanes
    found = ceil(9 / (channels // outputs))
    each_turn = turn + (found - 1) * finding + 8 * reading
    assert ((len(lines) - turn) / turns + each_turn) / outputs <= most
