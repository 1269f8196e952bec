"""Finds the kernels that were built for each kind of device."""

from collections.abc import Callable

from . import cpu, cuda
from .interface import Kernels


def _load(load: Callable[[], Kernels]) -> Kernels | str:
    try:
        return load()
    except ImportError as error:
        return str(error)


# By device type: its kernels, or why it has none.
REGISTRY: dict[str, Kernels | str] = {"cpu": _load(cpu.load), "cuda": _load(cuda.load)}
