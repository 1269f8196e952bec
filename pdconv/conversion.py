"""Turns an existing network's 3x3 convolutions into DCR layers."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from .folding import inherit, private_copy
from .layers.image import DiffConv2d
from .ops.checks import widened
from .patterns import DEFAULT_BRANCHES, Branch
from .plan import as_branches

Selection = Callable[[str, nn.Conv2d], bool] | str | Iterable[str] | None


def convert(
    model: nn.Module,
    select: Selection = None,
    *,
    branches: Sequence[Branch] = DEFAULT_BRANCHES,
    mix: str = "softmax",
    theta: float = 1.0,
) -> nn.Module:
    """A copy of `model` whose chosen 3x3 `nn.Conv2d`s are `DiffConv2d`s with the same outputs.

    `select` is module names, which may have wildcards, or a function of (name, module). By default
    all are chosen. The "conv" branch takes the old weight, and the others start at zero.
    """
    branches = as_branches(branches)
    if "conv" not in branches:
        raise ValueError(f"branches must include 'conv' to hold the old weights, unlike {branches}")
    model = private_copy(model)
    candidates = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module) is nn.Conv2d
        and module.kernel_size == (3, 3)
        and isinstance(module.weight, nn.Parameter)
    ]
    chosen = dict.fromkeys(_chosen(candidates, select))
    if not chosen:
        raise ValueError("select chose none of the model's plain 3x3 nn.Conv2d layers")
    options = {"branches": branches, "mix": mix, "theta": theta}
    layers: Any = {conv: inherit(_equivalent(conv, options), conv) for conv in chosen}
    owners: dict[Tensor, DiffConv2d] = {}
    for conv, layer in layers.items():
        owner = owners.setdefault(conv.weight, layer)
        layer.weights, layer.logits = owner.weights, owner.logits
    for name, conv in candidates:
        if conv in layers:
            if not name:
                return layers[conv]
            model.set_submodule(name, layers[conv])
    return model


def _chosen(candidates: list[tuple[str, nn.Conv2d]], select: Selection) -> list[nn.Conv2d]:
    if select is None or callable(select):
        return [conv for name, conv in candidates if select is None or select(name, conv)]
    chosen = []
    for pattern in [select] if isinstance(select, str) else select:
        matches = [conv for name, conv in candidates if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"select has {pattern!r}, which names no plain 3x3 nn.Conv2d")
        chosen += matches
    return chosen


@torch.no_grad()
def _equivalent(conv: nn.Conv2d, options: dict[str, Any]) -> DiffConv2d:
    geometry = (conv.stride, conv.padding, conv.dilation, conv.groups, False, conv.padding_mode)
    factory = (conv.weight.device, conv.weight.dtype)
    layer = DiffConv2d(conv.in_channels, conv.out_channels, 3, *geometry, *factory, **options)
    plain = layer.branches.index("conv")
    share = 1.0 if layer.logits is None else widened(layer.logits).softmax(0)[plain]
    for b, weight in enumerate(layer.weights):
        weight.copy_(widened(conv.weight) / share if b == plain else 0.0)
    layer.requires_grad_(conv.weight.requires_grad)
    layer.bias = conv.bias
    return layer
