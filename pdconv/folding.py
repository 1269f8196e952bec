"""Turns a trained model's layers into plain convolutions for inference."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .dcr.norms import SyncNorm, norm_affine
from .held import is_plain, is_plain_norm
from .layers.folded import FoldedBlock, FoldedConv, FoldedStage
from .replacing import folded_form, inherit, private_copy, replace_all
from .synchronisation import without_pdconv
from .torch_private import own_modules, shallow_copy

_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, SyncNorm)
_NORM_STATE = (
    *vars(nn.SyncBatchNorm(1, device="meta")),
    *nn.BatchNorm2d(1, device="meta").state_dict(),
)


def fold(
    model: nn.Module, fused: bool = False, *, merge_norms: bool = True, int8: bool = False
) -> nn.Module:
    """A copy of `model` for inference, in which each of our layers is a plain convolution.

    With `fused`, the weights are folded but our kernels still run them. The norms inside our
    layers fold by their running statistics. With `merge_norms`, so does an eval-mode batch norm
    that follows a convolution in an `nn.Sequential`. Any module with a method `folded(fused)` takes
    part.

    With `int8` too, a CPU multiplies in 8 bits where that pays, and keeps all else wide. Without
    such instructions the copy runs unrounded. Any module with a method `use_int8()` takes part.
    """
    if int8 and not fused:
        raise ValueError("int8=True needs fused=True, as only pdconv's kernels multiply in 8 bits")

    def replacement(module: nn.Module) -> nn.Module:
        new = folded_form(module, fused)
        return new if new is module else inherit(new, module, getattr(module, "_folds_away", None))

    with torch.no_grad():
        model = replace_all(private_copy(model), replacement)
        for module in reversed(list(model.modules())):  # children first
            if merge_norms and type(module).forward is nn.Sequential.forward:
                _merge_norms(module)
            _localise_norms(module)
        for module in model.modules() if int8 else ():
            _use_int8(module)
    # Rounded products have no gradient, so weights that wanted one would keep them from running.
    return model.requires_grad_(False) if int8 else model


def merge_norm(
    weights: Sequence[Tensor], bias: Tensor | None, norm: nn.Module
) -> tuple[list[Tensor], Tensor]:
    """The weights and bias of a sum of convolutions that also does an eval-mode `norm` after it.

    Each weight's outermost axis must be the output channels. The dtype is kept.
    """
    scale, shift = norm_affine(norm)
    dtype = weights[0].dtype
    scaled = [(w.reshape(len(scale), -1) * scale[:, None]).view(w.shape).to(dtype) for w in weights]
    return scaled, (shift if bias is None else bias * scale + shift).to(dtype)


def absorb_norm(conv: Any, norm: nn.Module) -> None:
    """`merge_norm` in place, for a module with a `weight` and a `bias`."""
    (weight,), bias = merge_norm([conv.weight], conv.bias, norm)
    conv.weight = nn.Parameter(torch.empty_like(conv.weight).copy_(weight.detach()))
    conv.bias = nn.Parameter(bias.detach())


def _merge_norms(sequence: nn.Module) -> None:
    layers = own_modules(sequence)
    for name, following in pairwise(list(layers)):
        norm = layers[following]
        if type(norm) not in _NORMS or norm.training or norm.running_mean is None:
            continue
        merged = _with_norm(layers[name], norm) if is_plain_norm(norm) else None
        if merged is not None:
            layers[name] = merged
            layers[following] = inherit(nn.Identity(), norm, _NORM_STATE)


def _with_norm(layer: Any, norm: nn.Module) -> nn.Module | None:
    """A copy of `layer` that also does `norm`, if it ends in a convolution."""
    if layer is None or not is_plain(layer, type(layer).forward):
        return None
    if type(layer) is nn.Sequential and len(layer):
        last = _with_norm(layer[-1], norm)
        if last is None:
            return None
        layer = shallow_copy(layer)
        layer[-1] = last
        return layer
    plain = type(layer) in (nn.Conv2d, nn.Conv3d)
    if not plain and (type(layer) is not FoldedConv or layer.residual or any(layer.neighbours)):
        return None
    if not isinstance(layer.weight, nn.Parameter) or not isinstance(
        layer.bias, nn.Parameter | None
    ):
        return None  # a hook computes it
    if layer.weight.dtype.itemsize < 4:
        return None  # rounding again would undo the zero sum of a difference kernel
    layer = private_copy(layer)
    absorb_norm(layer, norm)
    return layer


def _use_int8(module: Any) -> None:
    if hasattr(type(module), "use_int8"):
        module.use_int8()
    elif type(module) is nn.Sequential and any(isinstance(layer, FoldedBlock) for layer in module):
        module.__class__ = FoldedStage


def _localise_norms(module: nn.Module) -> None:
    """A synchronised norm that is left becomes PyTorch's, which in eval mode runs anywhere."""
    children = own_modules(module)
    for name, child in children.items():
        if child is not None:
            children[name] = without_pdconv(child)
