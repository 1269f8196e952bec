"""Finds the kernels that were built for each kind of device."""

import importlib

from .interface import Kernels

# By device type: its kernels, or why it has none.
REGISTRY: dict[str, Kernels | str] = {}


def _load(device_type: str) -> Kernels | str:
    try:
        return importlib.import_module(f"{__name__}.{device_type}").load()
    except ImportError as error:
        return str(error)


REGISTRY["cpu"] = _load("cpu")
REGISTRY["cuda"] = _load("cuda")
