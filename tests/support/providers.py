"""The `provider` fixture, which runs a test on each implementation of the kernels."""

import os
import sys
from functools import cache
from unittest import mock

import pytest
import torch

from pdconv.kernels import REGISTRY, cuda
from pdconv.kernels.cpu import CpuKernels
from pdconv.kernels.cuda import CudaKernels
from pdconv.ops import native
from pdconv.ops.backends import backend

from . import builds
from .machine_code import SHARED_BYTES

HAS_GPU = torch.cuda.is_available()
# Triton reads this on import, so a process either interprets or compiles.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


class EmulatedKernels(CudaKernels):
    """The GPU's kernels on CPU tensors: CUDA C++ on fibers, Triton in its interpreter."""

    name = "emulated GPU"
    device = 0
    on_trial = False  # or "auto" would find emulation too slow
    # So few that small inputs already make blocks loop.
    multiprocessors = 2
    shared_bytes = SHARED_BYTES[90]

    def refusal(self, operator, x, training):
        if HAS_GPU and operator in ("dense", "block"):
            pytest.skip("beside a GPU, Triton compiles and does not interpret")
        return super().refusal(operator, x, training)

    def fuses(self, x, group_channels):
        return not HAS_GPU and super().fuses(x, group_channels)

    def _launch(self, kernel, *arguments):
        kernel(self.device, self.multiprocessors, self.shared_bytes, 0, self.scratch, *arguments)

    def identity(self, device):
        return self.name

    def capturing(self):
        return False

    def synchronize(self, device):
        pass

    def scratch(self, size):
        return torch.full((size,), 255, dtype=torch.uint8)


@cache
def emulated_kernels():
    return EmulatedKernels(builds.load("cuda", "_cuda"))


@cache
def _sanitized_cpu_kernels():
    with mock.patch.dict(
        sys.modules, {"pdconv.kernels._baseline": builds.load("cpu", "_baseline")}
    ):
        return CpuKernels("baseline")


def _poisoning(allocate):
    def run(*arguments):
        results = allocate(*arguments)
        for result in results:
            result.fill_(torch.nan if result.is_floating_point() else 255)
        return results

    return run


@pytest.fixture(params=["cpu", "emulated", *["cuda"] * HAS_GPU])
def provider(request, monkeypatch):
    """The device for the test's tensors. Only our kernels run, on outputs that start as NaN.

    Narrow it with `pytest.mark.parametrize("provider", [...], indirect=True)`.
    """
    if request.param == "emulated":
        monkeypatch.setitem(REGISTRY, "cpu", emulated_kernels())
    elif request.param == "cpu" and builds.SANITIZED:
        monkeypatch.setitem(REGISTRY, "cpu", _sanitized_cpu_kernels())
    if request.param != "cpu":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(native, "allocate", _poisoning(native.allocate))
    with backend("native"):
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def small_gpu(provider, monkeypatch):
    """Plans for a real GPU as for the emulated one, so that its blocks loop over small inputs."""
    if provider.type == "cuda":
        limits = (EmulatedKernels.multiprocessors, cuda._limits(0)[1])
        monkeypatch.setattr(cuda, "_limits", lambda _: limits)


on_gpu_kernels = pytest.mark.parametrize(
    "provider", ["emulated", *["cuda"] * HAS_GPU], indirect=True
)
# For tests of Triton's kernels, which a process either compiles or interprets.
on_one_gpu = pytest.mark.parametrize("provider", ["cuda" if HAS_GPU else "emulated"], indirect=True)
