"""The C++ kernels, for the widest instruction set that this processor has."""

import importlib
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..stencil import MAX_CACHED, Stencil
from ..tracing import at_compile_time
from .cpu_frames import FrameByFrame
from .interface import Kernels

# Where PyTorch's convolution, oneDNN, takes over. Unless a measurement is given, each is an
# estimate from its reason. csrc/cpu/tuning.h has the thresholds among our own paths.

# Past this many weights they outgrow the cache, and oneDNN's blocking wins. Winograd's wide form
# has blocks too.
_MOST_WEIGHTS = 1 << 20
# From the span of the networks' widest dilated sum on, a wide tile is mostly halo.
_LEAST_FAR_SPAN = 25
_MOST_FAR_WEIGHTS = 100 << 10
# Where only oneDNN multiplies in bf16, it is twice as fast on wide images as we are in fp32.
_MOST_DENSE_BF16_WEIGHTS = 30 << 10
_MOST_BLOCK_BF16_WEIGHTS = 90 << 10
_LEAST_WIDE_CHANNELS = 24
# Winograd's saving makes up for that a while longer, though not for AMX.
_MOST_WINOGRAD_BF16_WEIGHTS = 100 << 10
# A wider span is dilated. oneDNN's bf16 gradients can then be wrong, so it would get fp32 too.
_MOST_UNDILATED_SPAN = 5
# The block's vectors run along channels. So few leave them empty, and its steps run faster apart.
_MOST_FEW_CHANNELS = 4
_MOST_SMALL_ELEMENTS = 8 << 10  # but not on an input so small that each call counts
# For inference on interleaved tensors, oneDNN's depthwise 3x3x3 was the faster from 27 channels on
# in fp32. In bf16 it was the slower at 32, and the faster at 96.
_LEAST_CUBE_CHANNELS = 24
_LEAST_BF16_CUBE_CHANNELS = 64
_MOST_SMALL_CUBE_ELEMENTS = 100 << 10  # on fewer, starting it takes longer than it saves


class CpuKernels(FrameByFrame):
    general_dense = True
    mixes = True
    makes_maps = True

    def __init__(self, instruction_set: str) -> None:
        self.name = f"C++ ({instruction_set})"
        features = torch.cpu.get_capabilities()
        self._vendor_has_bf16 = features.get("avx512_bf16", False)
        self._vendor_has_amx = features.get("amx_tile", False)
        self._module_name = f"{__package__}._{instruction_set}"
        self._entries = vars(importlib.import_module(self._module_name))
        self.multiplies_bf16 = self._entries["_multiplies_bf16"]()
        self.multiplies_int8 = self._entries["_multiplies_int8"]()
        self._only_vendor_has_bf16 = self._vendor_has_bf16 and not self.multiplies_bf16

    def run(self, entry: str, arguments: tuple[Any, ...]) -> str:
        return self._entries[entry](torch.get_num_threads(), *arguments)

    def suits_winograd(self, stencil: Stencil, inputs: int, outputs: int) -> bool:
        return _suits_winograd(self._module_name, stencil.text, inputs, outputs)

    def _suits_wide_winograd(self, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        """Asked only where it changes the choice. torch.compile must not read the image's size."""
        if weight.numel() <= _MOST_FAR_WEIGHTS or x.dim() != 4:
            return False
        if torch.compiler.is_dynamo_compiling() or any(type(n) is not int for n in x.shape):
            return False
        images, inputs, rows, columns = x.shape
        sizes = (images, rows, columns, inputs, weight.shape[0])
        return inputs == weight.shape[1] and self._entries["_suits_wide_winograd"](stencil, *sizes)

    def beats_vendor(self, operator: str, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        if operator == "depthwise":
            return self._depthwise_wins(x, weight, stencil)
        if operator == "block":
            return self._block_wins(x, weight, stencil)
        if operator == "dense":
            return self._dense_wins(x, weight, stencil)
        return self._product_wins(x, weight, stencil, _MOST_DENSE_BF16_WEIGHTS)

    def _depthwise_wins(self, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        if len(stencil.taps) != 27 or x.stride(1) != 1 or weight.requires_grad:
            return True
        if not torch.compiler.is_dynamo_compiling() and x.numel() <= _MOST_SMALL_CUBE_ELEMENTS:
            return True
        channels = weight.shape[0]
        if x.dtype == torch.bfloat16 and self._vendor_has_bf16:
            return channels < _LEAST_BF16_CUBE_CHANNELS
        return x.dtype != torch.float32 or channels < _LEAST_CUBE_CHANNELS or x.requires_grad

    def _block_wins(self, x: Tensor, pointwise: Tensor, stencil: Stencil) -> bool:
        if max(pointwise.shape[0], pointwise.shape[1]) <= _MOST_FEW_CHANNELS:
            return not torch.compiler.is_dynamo_compiling() and x.numel() <= _MOST_SMALL_ELEMENTS
        return self._product_wins(x, pointwise, stencil, _MOST_BLOCK_BF16_WEIGHTS)

    def _dense_wins(self, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        if self._suits_wide_winograd(x, weight, stencil):
            return not (self._vendor_has_amx and x.dtype == torch.bfloat16)
        may_save = self._meets_vendor_bf16(x, weight, stencil) and not self._vendor_has_amx
        if may_save and self.suits_winograd(stencil, weight.shape[1], weight.shape[0]):
            return weight.numel() <= _MOST_WINOGRAD_BF16_WEIGHTS
        return self._product_wins(x, weight, stencil, _MOST_DENSE_BF16_WEIGHTS)

    def _product_wins(self, x: Tensor, weight: Tensor, stencil: Stencil, most_bf16: int) -> bool:
        if self._meets_vendor_bf16(x, weight, stencil):
            return weight.numel() <= most_bf16
        far = stencil.span >= _LEAST_FAR_SPAN
        return weight.numel() <= (_MOST_FAR_WEIGHTS if far else _MOST_WEIGHTS)

    def _meets_vendor_bf16(self, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        """Whether oneDNN would multiply in bf16, at its full speed, where we cannot."""
        if not self._only_vendor_has_bf16 or x.dtype != torch.bfloat16 or x.dim() != 4:
            return False
        if stencil.span > _MOST_UNDILATED_SPAN and weight.requires_grad:
            return False
        outputs, inputs = weight.shape[:2]
        return inputs == x.shape[1] and min(outputs, inputs) >= _LEAST_WIDE_CHANNELS


@at_compile_time
@lru_cache(MAX_CACHED)
def _suits_winograd(module_name: str, stencil: str, inputs: int, outputs: int) -> bool:
    """The kernels' own rule, but for the image's size, which torch.compile must not read."""
    module = importlib.import_module(module_name)
    return module._suits_winograd(Stencil.parse(stencil), inputs, outputs)


def instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, the widest first."""
    known = ["avx512", "avx2", "baseline"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    usable = known[known.index(capability) :] if capability in known else ["baseline"]
    return [name for name in usable if find_spec(f"{__package__}._{name}")]


def load() -> Kernels:
    usable = instruction_sets()
    if not usable:
        raise ImportError(
            f"no CPU kernels were built in {Path(__file__).parent}: reinstall on Linux with a C++ "
            "compiler, and with `pip install -e .` if that folder is a checkout"
        )
    return CpuKernels(usable[0])
