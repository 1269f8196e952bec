"""The GPU kernels."""

from .interface import Kernels


def load() -> Kernels:
    raise ImportError("the CUDA kernels were not built: reinstall with nvcc on PATH")
