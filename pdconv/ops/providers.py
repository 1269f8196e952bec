"""Finds the kernels for a tensor."""

from torch import Tensor

from ..kernels import REGISTRY, Kernels


def lookup(x: Tensor) -> Kernels | str:
    """The kernels for x's device, or why there are none."""
    device_type = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type  # which is slow
    return REGISTRY.get(device_type) or f"pdconv has no kernels for {device_type} devices"


def kernels_for(x: Tensor) -> Kernels:
    kernels = lookup(x)
    if isinstance(kernels, str):
        raise RuntimeError(kernels)
    return kernels
