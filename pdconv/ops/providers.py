"""Finds the kernels for a tensor."""

from torch import Tensor

from ..kernels import REGISTRY, Kernels


def device_type(x: Tensor) -> str:
    return "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type  # which is slow


def lookup(x: Tensor) -> Kernels | str:
    """The kernels for x's device, or why there are none."""
    kind = device_type(x)
    return REGISTRY.get(kind) or f"pdconv has no kernels for {kind} devices"


def kernels_for(x: Tensor) -> Kernels:
    kernels = lookup(x)
    if isinstance(kernels, str):
        raise RuntimeError(kernels)
    return kernels
