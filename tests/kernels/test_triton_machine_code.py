"""Compiles the Triton kernels ahead of time, and reads their machine code."""

import random

import pytest
import torch

import pdconv
from pdconv import models

from ..support.machine_code import SHARED_BYTES, compiling

pytest.importorskip("triton")

from ..support.compile_triton import describe_cases
from ..support.plans import step, variants
from ..support.triton_driver import stand_in_driver

# Every width and operator, spread over the architectures.
CASES = {
    80: [
        "cdcm,24,24,bfloat16,interleaved",
        "3x3,60,60,tf32,interleaved",
        "block,240,240,bfloat16,interleaved",
        "radial-block,60,120,tf32,interleaved,8,72,norm",
        "1x1,120,24,bfloat16,planar",
        "deform,128,128,tf32,planar",
    ],
    87: [
        "stdc,48,48,float16,interleaved",
        "1x1,240,24,tf32,interleaved",
        "block,120,120,float16,interleaved,8,72,norm",
        "block,24,48,tf32,interleaved",
        "3x3,3,60,tf32,planar",
        "deform,60,64,bfloat16,interleaved",
        "1x1,60,24,tf32,planar,8,74",  # planes of 4 times an odd number of pixels
    ],
    90: [
        "stdc,48,144,bfloat16,interleaved",
        "cdcm,24,24,tf32,interleaved",
        "1x1,120,24,tf32,interleaved,1,20",
        "3x3,64,64,bfloat16,interleaved,3,37",
        "block,60,60,bfloat16,interleaved",
        "radial-block,240,240,tf32,interleaved",
        "block,48,48,bfloat16,planar",
        "3x3,24,24,float64,interleaved",
        "block,24,24,float32,interleaved",
        "deform,256,256,bfloat16,interleaved",
        "deform,64,64,bfloat16,interleaved",
    ],
}


@pytest.mark.parametrize("architecture", CASES)
def test_kernels_use_tensor_cores_and_wide_loads_and_do_not_spill(architecture):
    kernels = compiling(describe_cases, architecture, CASES[architecture])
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
        if operator == "deform":  # offsets and masks come singly
            assert kernel["load_bits"][-1] >= (64 if channels == "60" else 128), kernel
        elif channels != "3":
            assert kernel["load_bits"][0] >= (64 if few else 128), kernel


def count_kernels():
    """For one size and for 30 random ones: in PiDiNet, and in steps of two layers on planes."""
    generator = random.Random(0)
    pidinet = models.create("pidinet").eval().requires_grad_(False)
    layers = torch.nn.Sequential(pdconv.DiffBlock2d(8, 8), pdconv.CPDC2d(8, 8, padding=1))

    def infer(*size):
        pidinet(torch.zeros(1, 3, *size))

    def train(*size):
        step(layers, torch.zeros(generator.randint(1, 3), 8, *size, requires_grad=True), None)

    def count(run, sizes):
        return len(variants(lambda: [run(*size) for size in sizes]))

    sizes = [(generator.randint(16, 512), generator.randint(16, 512)) for _ in range(30)]
    with stand_in_driver(90):
        return [(count(run, [(320, 480)]), count(run, sizes)) for run in (infer, train)]


def test_image_sizes_that_vary_compile_few_more_kernels():
    (one_size, any_size), (one_plane, any_plane) = compiling(count_kernels)
    # A layer has a kernel for large images and one for small ones.
    assert 0 < one_size <= any_size <= 2 * one_size
    # Planes also have three alignments.
    assert 0 < one_plane <= any_plane <= 4 * one_plane
