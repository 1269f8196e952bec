"""Chooses between our kernels and plain PyTorch."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..kernels import REGISTRY, Kernels
from ..stencil import MAX_TAPS, Stencil
from ..tracing import exporting, transformed

BACKENDS = ("auto", "native", "reference")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# A tile holds its halo, so a stencil that reaches further would crowd the cache with it.
MAX_SPAN = 64


class _Choice(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_choice = _Choice()
_announced: set[str] = set()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Selects what runs pdconv's operators in this thread.

    "auto", the default, picks the fastest. "reference" is plain PyTorch. "native" is our kernels,
    and raises with the reason where none applies.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {name!r}")
    previous, _choice.backend = _choice.backend, name
    try:
        yield
    finally:
        _choice.backend = previous


def lookup(x: Tensor) -> Kernels | str:
    """The kernels for x's device, or why there are none."""
    device_type = "cpu" if x.is_cpu else x.device.type  # the first is ten times quicker
    return REGISTRY.get(device_type) or f"pdconv has no kernels for {device_type} devices"


def kernels_for(x: Tensor) -> Kernels:
    kernels = lookup(x)
    if isinstance(kernels, str):
        raise RuntimeError(kernels)
    return kernels


def stencil_refusal(stencil: Stencil) -> str | None:
    if len(stencil.taps) > MAX_TAPS:
        return f"the stencil has {len(stencil.taps)} taps and the kernels take {MAX_TAPS}"
    if stencil.span > MAX_SPAN:
        return f"the stencil spans {stencil.span} pixels and the kernels take {MAX_SPAN}"
    if max(stencil.stride) > MAX_SPAN:  # a tile holds the pixels between its windows too
        return f"the stride is {stencil.stride} and the kernels take {MAX_SPAN}"
    return None


def use_kernels(
    operator: str,
    x: Tensor,
    refusal: str | None = None,
    product: tuple[Tensor, Stencil] | None = None,
) -> bool:
    """Whether `operator` runs on our kernels for x.

    `refusal` is the operator's own reason not to. `product` is (weight, stencil) for the
    operators that compete with the vendor's matrix products.
    """
    choice = _choice.backend
    if choice == "reference":
        return False
    refusal = refusal or _refusal(operator, x)
    if choice == "native":
        if refusal:
            raise RuntimeError(f"no native {operator} kernel applies: {refusal}")
        return True
    return not refusal and (product is None or kernels_for(x).beats_vendor(operator, x, *product))


def folds_on_kernels(weight: Tensor) -> bool:
    """`use_kernels` for work on weights, which plain PyTorch may do under any backend."""
    kernels = lookup(weight)
    if isinstance(kernels, str) or not kernels.folds_weights or _choice.backend == "reference":
        return False
    return not _refusal("dense", weight)


def _refusal(operator: str, x: Tensor) -> str | None:
    kernels = lookup(x)
    if isinstance(kernels, str):
        device_type = x.device.type
        expected = device_type in REGISTRY and not torch.compiler.is_compiling()
        if expected and device_type not in _announced:
            _announced.add(device_type)
            warnings.warn(f"pdconv runs unaccelerated on {device_type}: {kernels}", stacklevel=2)
        return kernels
    if x.dtype not in DTYPES:
        return f"the kernels do not take {x.dtype}"
    if transformed():
        return "torch.func and forward-mode differentiation run on plain PyTorch"
    if exporting() or torch.jit.is_tracing():
        return "exported and traced graphs hold only stock operators"
    return kernels.refusal(operator, x)
