"""Turns a trained model's layers into plain convolutions for inference."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .held import WEIGHT_HOOKS, refresh_weights
from .layers.folded import FoldedConv
from .norms import SyncNorm, norm_affine

__all__ = ["fold", "norm_affine"]

_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, SyncNorm)


def fold(model: nn.Module, fused: bool = False) -> nn.Module:
    """A copy of `model` for inference, in which each of our layers is a plain convolution.

    With `fused`, the weights are folded but our kernels still run them. The norms inside our
    layers fold by their running statistics. So does an eval-mode batch norm that follows a
    convolution in an `nn.Sequential`. Any module with a method `folded(fused)` takes part.
    """
    with torch.no_grad():
        model = _fold_in_place(private_copy(model), fused, {})
        for module in reversed(list(model.modules())):  # children first
            if type(module).forward is nn.Sequential.forward:
                _merge_norms(module)
            _localise_norms(module)
    return model


def private_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    memo: dict[int, Any] = {}
    for module in model.modules():
        # deepcopy refuses the weights that hooks compute, and process groups.
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
            elif name == "process_group":
                memo[id(value)] = value
    return copy.deepcopy(model, memo)


def inherit(new: nn.Module, old: nn.Module) -> nn.Module:
    """Gives a replacement the mode and the forward hooks of the module that it replaces."""
    kept = set(old.modules())
    for module in new.modules():
        if module not in kept:
            module.training = old.training
    for key, hook in old._forward_pre_hooks.items():
        if not isinstance(hook, WEIGHT_HOOKS):
            new.register_forward_pre_hook(
                hook, with_kwargs=key in old._forward_pre_hooks_with_kwargs
            )
    for key, hook in old._forward_hooks.items():
        new.register_forward_hook(hook, with_kwargs=key in old._forward_hooks_with_kwargs)
    return new


def _fold_in_place(module: nn.Module, fused: bool, done: dict[nn.Module, nn.Module]) -> nn.Module:
    """Outermost first. `done` keeps a module that is used twice shared."""
    if module not in done:
        folded = _folded(module, fused) if hasattr(type(module), "folded") else module
        done[module] = folded if folded is module else inherit(folded, module)
        for name, child in folded._modules.items():
            if child is not None:
                folded._modules[name] = _fold_in_place(child, fused, done)
    return done[module]


def _folded(module: Any, fused: bool) -> nn.Module:
    for kind in type(module).__mro__:
        if "folded" in vars(kind):
            break
        if "forward" in vars(kind):
            raise TypeError(
                f"{kind.__name__} overrides forward, which folding would lose: "
                "give it a method folded(fused), or hold the pdconv layer as a submodule"
            )
    refresh_weights(module)
    return module.folded(fused)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _merge_norms(sequence: nn.Module) -> None:
    layers: Any = sequence._modules
    names = list(layers)
    for name, following in pairwise(names):
        norm = layers[following]
        if type(norm) not in _NORMS or norm.training or norm.running_mean is None:
            continue
        merged = None if _has_hooks(norm) else _scaled(layers[name], *norm_affine(norm))
        if merged is not None:
            layers[name], layers[following] = merged, nn.Identity().eval()


def _scaled(layer: Any, scale: Tensor, shift: Tensor) -> nn.Module | None:
    """A copy of `layer` whose output is scaled and shifted, if it ends in a convolution."""
    if layer is None or _has_hooks(layer):
        return None
    if type(layer) is nn.Sequential and len(layer):
        last = _scaled(layer[-1], scale, shift)
        if last is None:
            return None
        layer = copy.copy(layer)
        layer._modules = {**layer._modules, next(reversed(layer._modules)): last}
        return layer
    plain = type(layer) in (nn.Conv2d, nn.Conv3d)
    if not plain and (type(layer) is not FoldedConv or layer.residual or any(layer.neighbours)):
        return None
    if layer.weight.dtype.itemsize < 4:
        return None  # rounding again would undo the zero sum of a difference kernel
    layer = copy.deepcopy(layer)
    weight = layer.weight.reshape(len(scale), -1) * scale.unsqueeze(1)
    layer.weight.copy_(weight.view(layer.weight.shape))
    bias = shift if layer.bias is None else layer.bias * scale + shift
    layer.bias = nn.Parameter(bias.to(layer.weight.dtype))
    return layer


def _localise_norms(module: nn.Module) -> None:
    """A synchronised norm that is left becomes PyTorch's, which in eval mode runs anywhere."""
    for name, child in module._modules.items():
        if type(child) is SyncNorm:
            stock = nn.SyncBatchNorm(1)
            vars(stock).update(vars(child))
            module._modules[name] = stock
