"""The networks of the papers, and their weights."""

from .export import export_onnx
from .factory import copy_matching_weights, create, shipped_weights
from .networks.network import Network, Preprocessing
from .registry import names
from .storage import load, save

__all__ = [
    "Network",
    "Preprocessing",
    "copy_matching_weights",
    "create",
    "export_onnx",
    "load",
    "names",
    "save",
    "shipped_weights",
]
