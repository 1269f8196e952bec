"""The C++ kernels, for the widest instruction set that this processor has."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..stencil import Stencil
from .interface import Kernels

# Past this many weights they outgrow the cache, and oneDNN's blocking wins.
_MOST_WEIGHTS = 1 << 20
# Past CDCM's reach, a wide tile is mostly halo.
_MOST_FAR_WEIGHTS = 100 << 10
# Where oneDNN has bf16 instructions, it multiplies wide images twice as fast as we do in fp32.
_MOST_BF16_WEIGHTS = {"dense": 30 << 10, "block": 90 << 10}
_LEAST_WIDE_CHANNELS = 24
# Winograd's saving makes up for that a while longer, though not for AMX.
_MOST_WINOGRAD_BF16_WEIGHTS = 100 << 10
# The block's vectors run along channels. So few leave them empty, and its steps run faster apart.
_MOST_THIN_CHANNELS = 4
_MOST_THIN_ELEMENTS = 8 << 10  # but not on an input so small that each call counts


class CpuKernels(Kernels):
    general_dense = True

    def __init__(self, instruction_set: str) -> None:
        self.name = f"C++ ({instruction_set})"
        features = torch.cpu.get_capabilities()
        self._vendor_has_bf16 = features.get("avx512_bf16", False)
        self._vendor_has_amx = features.get("amx_tile", False)
        self._entries = vars(importlib.import_module(f"{__package__}._{instruction_set}"))

    def run(self, entry: str, arguments: tuple[Any, ...]) -> str:
        return self._entries[entry](torch.get_num_threads(), *arguments)

    def beats_vendor(self, operator: str, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        outputs, inputs = weight.shape[:2]
        if operator == "block" and max(outputs, inputs) <= _MOST_THIN_CHANNELS:
            return not torch.compiler.is_compiling() and x.numel() <= _MOST_THIN_ELEMENTS
        wide = inputs == x.shape[1] and min(outputs, inputs) >= _LEAST_WIDE_CHANNELS
        # Dilated, oneDNN's bf16 gradients can be wrong, so it would get fp32 too.
        wide = wide and not (stencil.span > 5 and weight.requires_grad)
        if not (wide and self._vendor_has_bf16 and x.dtype == torch.bfloat16 and x.dim() == 4):
            return weight.numel() <= (_MOST_WEIGHTS if stencil.span < 25 else _MOST_FAR_WEIGHTS)
        winograd = operator == "dense" and len(stencil.taps) in (8, 9) and stencil.stride == (1, 1)
        if winograd and not self._vendor_has_amx:
            return weight.numel() <= _MOST_WINOGRAD_BF16_WEIGHTS
        return weight.numel() <= _MOST_BF16_WEIGHTS[operator]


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
