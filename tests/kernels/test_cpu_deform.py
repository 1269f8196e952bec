"""The CPU kernels' tiles, slabs and threads, in every instruction set."""

import pytest
import torch

from pdconv.kernels.cpu import instruction_sets

from ..support.deform_cases import LAYOUTS, Case, arranged, assert_near, ours, plain
from ..support.paths import watch_paths

CASES = {
    "one image, split by channels": Case(1, 150, 19, (11, 13)),
    "several rounds, split by images": Case(7, 5, 3, (39, 38)),
    "several rounds, several slabs": Case(4, 68, 2, (39, 38), (2, 2)),
    "split by offset groups": Case(1, 72, 12, (11, 12), groups=3, offset_groups=4),
    "split by everything": Case(2, 132, 4, (9, 12), offset_groups=2),
    "depthwise": Case(3, 83, 83, (10, 11), groups=83),
    "depthwise, large kernel": Case(1, 42, 42, (14, 15), (5, 4), groups=42, offset_groups=2),
    "two outputs for each channel": Case(2, 20, 40, (10, 11), groups=20),
}


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("provider", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_thread_count_is_right_and_repeats(provider, set_threads, threads, case):
    tensors, grad = arranged(case, LAYOUTS[threads % 2], torch.float32)
    expected = plain(tensors, grad, case.window)
    set_threads(threads)
    first, second = ours(tensors, grad, case.window), ours(tensors, grad, case.window)
    assert_near(first, expected, 5e-6)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_instruction_set(monkeypatch, set_threads, instruction_set, case):
    set_threads(1)
    taken = watch_paths(monkeypatch, instruction_set)
    tolerances = {
        torch.float64: 1e-12,
        torch.float32: 5e-6,
        torch.float16: 1e-3,
        torch.bfloat16: 8e-3,
    }
    for i, (dtype, tolerance) in enumerate(tolerances.items()):
        tensors, grad = arranged(case, LAYOUTS[i % 2], dtype)
        assert_near(ours(tensors, grad, case.window), plain(tensors, grad, case.window), tolerance)
    depthwise = case.channels == case.out_channels
    operator, path = ("aggregate", "sampled sum") if depthwise else ("deform", "sampled product")
    assert taken[f"{operator}_forward"] == taken[f"{operator}_backward"]
    assert taken[f"{operator}_forward"] - {"bf16 products"} == {path}
