"""Opens what version 0.1.0 saved."""

import sys
from typing import Any

from torch import Tensor, nn

from . import constant
from .dcr import norms


def alias_moved_modules() -> None:
    """A whole pickled model, such as YOLO's trainer saves, names each class by its old module."""
    sys.modules.setdefault("pdconv.ops.constant", constant)
    sys.modules.setdefault("pdconv.norms", norms)


def untie_for_logits(layer: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook before loading, for a converted layer that shares its weight and so has no logits.

    In a checkpoint of version 0.1.0, such a layer has logits and a weight of its own.
    """
    logits = state.get(f"{prefix}logits")
    if logits is not None and layer.logits is None:
        plain = layer.branches.index("conv")
        shared = layer.weights[plain]
        layer.weights[plain] = nn.Parameter(shared.detach().clone(), shared.requires_grad)
        layer.logits = nn.Parameter(shared.new_empty(logits.shape), shared.requires_grad)
        vars(layer)["mix"] = "softmax"
