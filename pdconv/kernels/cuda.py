"""The GPU kernels: CUDA C++ for the operators that stream memory, Triton for the products."""

import importlib
from collections.abc import Callable, Hashable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..torch_private import current_stream
from ..tracing import at_compile_time
from .cuda_deform import DeformOnCuda
from .interface import KernelError, Kernels
from .precision import convolutions_use_tf32

_PRODUCTS = ("dense", "block")
_TRITON_ENTRIES = (
    "dense_forward",
    "dense_backward",
    "block_forward",
    "block_backward",
    "fused_deform_forward",
    "fused_deform_backward",
)
# The block keeps its 1x1 in shared memory.
_MAX_BLOCK_WIDTH = 256
# The depth of a tensor core's product. Fewer channels in an offset group would leave it part empty.
_LEAST_FUSED_CHANNELS = 16


class CudaKernels(DeformOnCuda):
    """`module` is the compiled CUDA module, or why there is none."""

    name = "CUDA C++ and Triton"
    general_dense = False
    on_trial = True

    def __init__(self, module: ModuleType | str) -> None:
        self._no_module = module if isinstance(module, str) else None
        self._entries = {} if isinstance(module, str) else vars(module)

    def lack(self, operator: str) -> str | None:
        if operator not in _PRODUCTS:
            return self._no_module
        return None if _has_triton() else "Triton is not installed: `pip install triton`"

    def refusal(self, operator: str, x: Tensor, training: bool) -> str | None:
        if operator == "block" and x.shape[1] > _MAX_BLOCK_WIDTH:
            return f"the input has {x.shape[1]} channels; the GPU's block takes {_MAX_BLOCK_WIDTH}"
        if operator == "block" and training and self._no_module:
            return f"the block's backward ends in a CUDA kernel, and {self._no_module}"
        if operator in _PRODUCTS and not _has_tensor_cores(x.device.index):
            return "Triton uses tensor cores only from compute capability 8.0 on"
        return None

    def fuses(self, x: Tensor, group_channels: int) -> bool:
        is_rounded = x.element_size() == 2 or (x.dtype == torch.float32 and convolutions_use_tf32())
        has_means = _has_triton() and _has_tensor_cores(x.device.index)
        return is_rounded and has_means and group_channels >= _LEAST_FUSED_CHANNELS

    def run(self, entry: str, arguments: tuple[Any, ...]) -> str:
        in_triton = entry in _TRITON_ENTRIES
        try:
            self._launch(
                partial(_run_triton, entry) if in_triton else self._entries[entry], *arguments
            )
        except (torch.OutOfMemoryError, KernelError):
            raise
        except Exception as error:
            raise KernelError(_triton_failure(error) if in_triton else str(error)) from error
        return "Triton" if in_triton else "CUDA C++"

    def _launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Runs an entry point on the current stream of its tensors' device."""
        for argument in arguments:
            if isinstance(argument, Tensor):
                break
        device = argument.get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._launch(kernel, *arguments)
        kernel(device, *_limits(device), current_stream(device), _scratch, *arguments)

    def switches(self) -> Hashable:
        return convolutions_use_tf32(), torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark

    def identity(self, device: torch.device) -> str:
        driver = Path("/proc/driver/nvidia/version")
        facts = (
            torch.cuda.get_device_name(device),
            torch.cuda.get_device_capability(device),
            _limits(device.index),
            driver.read_text() if driver.exists() else None,
            torch.backends.cudnn.version(),
            _triton_version() if _has_triton() else None,
        )
        return repr(facts)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)


def _run_triton(name: str, *arguments: Any) -> None:
    triton = _triton_kernels()
    # Triton finds the stream, and takes its scratch memory as tensors.
    getattr(triton, name)(triton.Gpu(*arguments[:3], convolutions_use_tf32()), *arguments[5:])


def _triton_failure(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return (
        f"Triton could not compile or launch a kernel ({type(error).__name__}: {lines[-1]}): it "
        "needs a C compiler, Python's headers, and the Triton release that PyTorch asks for"
    )


@cache
def _triton_kernels() -> ModuleType:
    """Imported on first use, as importing Triton is slow."""
    return importlib.import_module(f"{__package__}.triton")


def _triton_version() -> str | None:
    try:
        return importlib.import_module("triton").__version__
    except ImportError:  # which must not cost the CUDA kernels their trials
        return None


@at_compile_time
@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@at_compile_time
def _has_tensor_cores(device: int | None) -> bool:
    return device is None or _capability(device) >= (8, 0)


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
    try:
        return CudaKernels(importlib.import_module(f"{__package__}._cuda"))
    except ImportError as error:
        cause = "were not built" if isinstance(error, ModuleNotFoundError) else f"fail ({error})"
        return CudaKernels(f"the CUDA kernels {cause}: `pip install -v` pdconv again to see why")
