"""Compiles the Triton kernels ahead of time, and reads their machine code."""

import json
import os
import subprocess
import sys

import pytest

from ..support.builds import ROOT
from ..support.machine_code import SHARED_BYTES

pytest.importorskip("triton")

# Every width and operator, spread over the architectures.
CASES = {
    80: [
        "cdcm,24,24,bfloat16,interleaved",
        "3x3,60,60,tf32,interleaved",
        "block,240,240,bfloat16,interleaved",
        "radial-block,60,120,tf32,interleaved,8,72,norm",
        "1x1,120,24,bfloat16,planar",
    ],
    87: [
        "stdc,48,48,float16,interleaved",
        "1x1,240,24,tf32,interleaved",
        "block,120,120,float16,interleaved,8,72,norm",
        "block,24,48,tf32,interleaved",
        "3x3,3,60,tf32,planar",
    ],
    90: [
        "stdc,48,144,bfloat16,interleaved",
        "cdcm,24,24,tf32,interleaved",
        "1x1,120,24,tf32,interleaved,1,20",
        "block,60,60,bfloat16,interleaved",
        "radial-block,240,240,tf32,interleaved",
        "block,48,48,bfloat16,planar",
        "3x3,24,24,float64,interleaved",
        "block,24,24,float32,interleaved",
    ],
}


@pytest.mark.parametrize("architecture", CASES)
def test_kernels_use_tensor_cores_and_wide_loads_and_do_not_spill(architecture):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_triton", str(architecture)]
    output = subprocess.check_output([*command, *CASES[architecture]], cwd=ROOT, env=environment)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(CASES[architecture])
    for kernel in kernels:
        assert kernel["stack"] == 0, kernel
        assert kernel["shared"] <= SHARED_BYTES[architecture], kernel
        operator, channels, _, dtype, *_ = kernel["case"].split(",")
        if kernel["name"] in ("_arrange", "_add_up"):
            continue
        # Full fp32 must keep off the tensor cores, which would drop its last 13 bits.
        multiplies = kernel["name"] != "_transpose" and dtype not in ("float32", "float64")
        assert kernel["tensor_cores"] == multiplies, kernel
        # A block's thread keeps the weights of all its channels, and so takes few.
        few = "block" in operator and (operator, dtype) != ("block", "tf32")
        if channels != "3":
            assert kernel["load_bits"][0] >= (64 if few else 128), kernel
