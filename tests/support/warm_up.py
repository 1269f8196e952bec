"""Runs our side of a benchmark case once, which leaves its Triton kernels in Triton's cache.

A process compiles one kernel at a time, so scripts/gpu-check starts several:
`python -m tests.support.warm_up CASE`.
"""

import sys

import torch

from benchmarks.cases import registry
from benchmarks.sides import Batch, build_module, make_inputs, make_sides


def warm_up(name, device):
    case = next(case for case in registry(device.type) if case.name == name)
    module = build_module(case, device)
    inputs = make_inputs(case, module, device)
    (ours, *_), _ = make_sides(case, module, inputs[0], "none", False)
    with torch.autocast(device.type, torch.bfloat16, case.precision == "bf16"):
        with torch.no_grad():
            (y,) = ours(Batch(inputs).copy(ours.layout))
        if case.mode == "step":
            ours(Batch(inputs, y).copy(ours.layout))


if __name__ == "__main__":
    warm_up(sys.argv[1], torch.device("cuda"))
