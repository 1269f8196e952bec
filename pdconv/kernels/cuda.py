"""The GPU kernels: CUDA C++ for the operators that stream memory, Triton for the products."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from ..stencil import Stencil
from ..tracing import at_compile_time
from .cuda_deform import DeformOnCuda
from .interface import Kernels
from .precision import convolutions_use_tf32

_PRODUCTS = ("dense", "block")
# Past these widths the work is bound by the tensor cores, where cuDNN is at its best.
_MAX_WIDTH, _MAX_NARROW_WIDTH = 256, 64


class CudaKernels(DeformOnCuda):
    name = "CUDA C++ and Triton"
    general_dense = folds_weights = False

    def __init__(self, module: ModuleType) -> None:
        for name, kernel in vars(module).items():
            if not name.startswith("_"):
                setattr(self, name, partial(self._launch, kernel))
        for operator in _PRODUCTS:
            for name in (f"{operator}_forward", f"{operator}_backward"):
                setattr(self, name, partial(self._launch, partial(_run_triton, name)))

    def refusal(self, operator: str, x: Tensor) -> str | None:
        if operator == "block" and x.shape[1] > _MAX_WIDTH:
            return f"the input has {x.shape[1]} channels and the GPU's block takes {_MAX_WIDTH}"
        return _products_refusal(x.device.index) if operator in _PRODUCTS else None

    def beats_vendor(self, operator: str, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        if x.dtype == torch.float64 or (x.dtype == torch.float32 and not convolutions_use_tf32()):
            return False  # without tensor cores, ours are only right
        narrow, wide = min(weight.shape[:2]), max(weight.shape[:2])
        return wide <= _MAX_WIDTH and (operator == "block" or narrow <= _MAX_NARROW_WIDTH)

    def _launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Runs an entry point on the current stream of its tensors' device."""
        device = next(x for x in arguments if isinstance(x, Tensor)).get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._launch(kernel, *arguments)
        stream = torch._C._cuda_getCurrentRawStream(device)
        kernel(device, *_limits(device), stream, _scratch, *arguments)


def _run_triton(name: str, *arguments: Any) -> None:
    triton = _triton_kernels()
    # Triton finds the stream, and takes its scratch memory as tensors.
    getattr(triton, name)(triton.Gpu(*arguments[:3], convolutions_use_tf32()), *arguments[5:])


@cache
def _triton_kernels() -> ModuleType:
    """Imported on first use, as importing Triton is slow."""
    return importlib.import_module(f"{__package__}.triton")


@at_compile_time
def _products_refusal(device: int | None) -> str | None:
    if not _has_triton():
        return "Triton is not installed"
    if device is not None and _capability(device) < (8, 0):
        return "Triton uses tensor cores only from compute capability 8.0 on"
    return None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


_capability = cache(torch.cuda.get_device_capability)


@cache
def _limits(device: int) -> tuple[int, int]:
    """Its multiprocessors, and the most shared memory that a block may have."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


def _scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def load() -> Kernels:
    if torch.version.hip:
        raise ImportError("the GPU kernels are for NVIDIA GPUs, and this PyTorch is built for ROCm")
    if not find_spec(f"{__package__}._cuda"):
        raise ImportError("the CUDA kernels were not built: reinstall with nvcc on PATH")
    return cast(Kernels, CudaKernels(importlib.import_module(f"{__package__}._cuda")))
