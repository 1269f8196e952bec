"""The networks of the papers, and their weights."""

from .evaluation.edges import score_edges
from .evaluation.run import evaluate
from .export import export_onnx
from .factory import copy_matching_weights, create, shipped_weights
from .networks.network import Network, Preprocessing
from .notices import Notice
from .prediction.predictor import Predictor
from .prediction.run import predict
from .registry import names
from .storage import load, save
from .training.run import train

__all__ = [
    "Network",
    "Notice",
    "Predictor",
    "Preprocessing",
    "copy_matching_weights",
    "create",
    "evaluate",
    "export_onnx",
    "load",
    "names",
    "predict",
    "save",
    "score_edges",
    "shipped_weights",
    "train",
]
