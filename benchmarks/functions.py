"""pdconv's layers as calls of their functions in `pdconv.functional`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import pdconv
from pdconv import functional


def _convolution(layer: Any, x: Tensor) -> Tensor:
    if hasattr(layer, "plane"):
        geometry: tuple[Any, ...] = (layer.plane, layer.groups)
    else:
        geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    if not hasattr(layer, "weights"):
        function = getattr(functional, type(layer).__name__.lower())
        return function(x, layer.weight, layer.bias, *geometry)
    function = functional.stdc3d if hasattr(layer, "plane") else functional.diff_conv2d
    return function(x, layer.weights, layer.bias, *geometry, **_mixing(layer))


def _block(block: Any, x: Tensor) -> Tensor:
    bias = block.pointwise.bias
    shortcut = None
    if block.shortcut is not None:
        bias = bias + block.shortcut.bias
        shortcut = block.shortcut.weight
    weights = block.depthwise.weights
    options = _mixing(block.depthwise)
    options |= {"downsample": block.downsample, "input_norm": block.input_norm}
    return functional.diff_block2d(x, weights, block.pointwise.weight, bias, shortcut, **options)


def _deformable(layer: Any, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    window = (layer.stride, layer.padding, layer.dilation)
    return functional.deform_conv2d(x, offset, layer.weight, layer.bias, *window, mask)


def _mixing(layer: Any) -> dict[str, Any]:
    return {"branches": layer.branches, "logits": layer.logits, "norms": list(layer.norms)}


# By layer, what calls its function on its tensors.
CALLS: dict[type[nn.Module], Callable[..., Tensor]] = {
    **dict.fromkeys((pdconv.CPDC2d, pdconv.APDC2d, pdconv.RPDC2d, pdconv.DiffConv2d), _convolution),
    **dict.fromkeys((pdconv.CSTDC3d, pdconv.ASTDC3d, pdconv.STDC3d), _convolution),
    pdconv.DiffBlock2d: _block,
    pdconv.DeformConv2d: _deformable,
}
