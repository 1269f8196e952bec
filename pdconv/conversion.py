"""Turns an existing network's 3x3 convolutions into DCR layers."""

import math
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from .layers.image import DiffConv2d
from .migrations import untie_for_logits
from .ops.checks import widened
from .patterns import DEFAULT_BRANCHES, IDENTITY, Branch
from .plain import PlainConv2d
from .plan import as_branches
from .replacing import inherit, private_copy

Selection = Callable[[str, nn.Conv2d], bool] | str | Iterable[str] | None

# The old weight's share of a softmax mix. A step of gradient descent moves the kernel by the square
# of this, so it must be near 1 for a learning rate to carry over.
CONV_SHARE = 0.9
_SETTINGS = (
    "in_channels",
    "out_channels",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)
_CONV_STATE = (*vars(nn.Conv2d(1, 1, 1, device="meta")), "weight", "bias")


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
    all are chosen. The "conv" branch takes the old weight, and the others start at zero. A layer
    whose weight is also another module's gets `mix="sum"`, under which it can stay so.
    """
    branches = as_branches(branches)
    if "conv" not in branches:
        raise ValueError(f"branches must include 'conv' to hold the old weights, unlike {branches}")
    if IDENTITY in branches:
        raise ValueError("an identity branch cannot start at zero, so it would change the outputs")
    model = private_copy(model)
    candidates = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Conv2d)
        and type(module) in (nn.Conv2d, PlainConv2d)
        and module.kernel_size == (3, 3)
        and isinstance(module.weight, nn.Parameter)
        and "forward" not in vars(module)
    ]
    chosen = dict.fromkeys(_chosen(candidates, select))
    if not chosen:
        raise ValueError("select chose none of the model's plain 3x3 nn.Conv2d layers")
    others = [module for module in model.modules() if module not in chosen]
    shared = {parameter for module in others for parameter in module.parameters(recurse=False)}
    layers: dict[nn.Module, nn.Module] = {}
    owners: dict[Tensor, DiffConv2d] = {}
    for conv in chosen:
        options = {"branches": branches, "theta": theta}
        layer = _equivalent(conv, "sum" if conv.weight in shared else mix, options)
        if mix == "softmax" and conv.weight in shared:
            layer.register_load_state_dict_pre_hook(untie_for_logits)
        owner = owners.setdefault(conv.weight, layer)
        layer.weights = owner.weights
        layer.logits = owner.logits
        layers[conv] = inherit(layer, conv, _CONV_STATE)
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
def _equivalent(conv: nn.Conv2d, mix: str, options: dict[str, Any]) -> DiffConv2d:
    settings = {name: getattr(conv, name) for name in _SETTINGS}
    factory: Any = {"device": conv.weight.device, "dtype": conv.weight.dtype}
    layer = DiffConv2d(**settings, bias=False, mix=mix, **factory, **options)
    layer.requires_grad_(conv.weight.requires_grad)
    for weight in layer.weights:
        weight.zero_()
    plain = layer.branches.index("conv")
    if layer.logits is None:
        layer.weights[plain] = conv.weight
    else:
        layer.logits.fill_(math.log((1 - CONV_SHARE) / CONV_SHARE / (len(layer.logits) - 1)))
        layer.logits[plain] = 0
        layer.weights[plain].copy_(widened(conv.weight) / widened(layer.logits).softmax(0)[plain])
    layer.bias = conv.bias
    return layer
