"""The GPU kernels: CUDA C++ for the operators that stream memory, Triton for the products."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from .cuda_deform import DeformOnCuda
from .interface import Kernels


class CudaKernels(DeformOnCuda):
    name = "CUDA C++ and Triton"
    fuses_pool = False

    def __init__(self, module: ModuleType) -> None:
        for name, kernel in vars(module).items():
            if not name.startswith("_"):
                setattr(self, name, partial(self._launch, kernel))

    def refusal(self, operator: str, x: Tensor) -> str | None:
        if not hasattr(self, f"{operator}_forward"):
            return f"there is no GPU kernel for {operator}"
        return None

    def beats_vendor(self, operator: str, x: Tensor, out_channels: int, taps: int) -> bool:
        return False

    def _launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Runs a C++ entry point on the current stream of its tensors' device."""
        device = next(x for x in arguments if isinstance(x, Tensor)).get_device()
        with torch.cuda.device(device):
            stream = torch._C._cuda_getCurrentRawStream(device)
            kernel(device, _multiprocessors(device), stream, _scratch, *arguments)


@cache
def _multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def load() -> Kernels:
    if torch.version.hip:
        raise ImportError("the GPU kernels are for NVIDIA GPUs, and this PyTorch is built for ROCm")
    if not find_spec(f"{__package__}._cuda"):
        raise ImportError("the CUDA kernels were not built: reinstall with nvcc on PATH")
    return cast(Kernels, CudaKernels(importlib.import_module(f"{__package__}._cuda")))
