"""Builds the `torch.nn` forms of our layers. Where a sum is needed, `torch.fx` holds it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import max_pool2d  # by name, as ptflops swaps it while it counts

from ..ops.dense import Neighbours
from ..ops.rounding import round_keeping_sum
from ..plan import Plan


def stock_convolution(
    plan: Plan,
    weight: Tensor,
    bias: Tensor | None,
    in_channels: int,
    groups: int,
    dtype: torch.dtype,
) -> nn.Module:
    """From a folded `weight` (out * in / groups, taps)."""
    size = [2 * radius + 1 for radius in plan.radius]
    kernel = weight.new_zeros(weight.shape[0], *size, dtype=dtype)
    rounded = round_keeping_sum(weight.detach()[None], dtype)[0]
    for tap, offset in enumerate(plan.offsets):
        kernel[:, *map(operator.add, offset, plan.radius)] = rounded[:, tap]
    channels = (in_channels, weight.shape[0] * groups // in_channels)
    replicate = plan.stencil.replicate_time
    padding = (0, *plan.padding[1:]) if replicate else plan.padding
    mode = plan.padding_mode if plan.plane is None else "zeros"
    kind: Any = nn.Conv2d if plan.rank == 4 else nn.Conv3d
    geometry = [
        tuple(each[2 - plan.rank :]) for each in (size, plan.stride, padding, plan.dilation)
    ]
    conv = kind(*channels, *geometry, groups, False, mode, "meta")
    conv.weight = nn.Parameter(kernel.view(conv.weight.shape))
    conv.bias = None if bias is None else nn.Parameter(bias.detach().to(dtype, copy=True))
    if replicate:
        frames = plan.padding[0]
        return nn.Sequential(nn.ReplicationPad3d((0, 0, 0, 0, frames, frames)), conv)
    return conv


def stock_epilogue(conv: nn.Module, residual: bool, neighbours: Neighbours) -> nn.Module:
    """`conv` with what `Fused` puts around it."""
    if neighbours.channels_last:  # a convolution's output follows its weight's layout
        layout = torch.channels_last if isinstance(conv, nn.Conv2d) else torch.channels_last_3d
        conv = conv.to(memory_format=layout)  # type: ignore[call-overload]
    if not (residual or neighbours.relu or neighbours.pool):
        return conv
    graph = fx.Graph()
    x = graph.placeholder("input")
    y = graph.call_module("conv", (x,))
    y = graph.call_function(torch.relu, (y,)) if neighbours.relu else y
    y = graph.call_function(operator.add, (y, x)) if residual else y
    graph.output(graph.call_function(max_pool2d, (y, 2)) if neighbours.pool else y)
    return fx.GraphModule({"conv": conv}, graph)


def stock_block(
    downsample: bool,
    affine: Tensor | None,
    depthwise: nn.Module,
    pointwise: nn.Module,
    shortcut: nn.Module | None,
) -> nn.Module:
    """`affine` stays a step of its own: as a bias, its shift would reach the padding."""
    parts: dict[str, object] = {"depthwise": depthwise, "pointwise": pointwise}
    graph = fx.Graph()
    x = graph.placeholder("input")
    x = graph.call_function(max_pool2d, (x, 2)) if downsample else x
    hidden = x
    if affine is not None:
        # As buffers: DataParallel cannot replicate a GraphModule's own parameters.
        for name, values in zip(("scale", "shift"), affine.detach(), strict=True):
            parts[name] = values.clone().view(-1, 1, 1)
        hidden = graph.call_function(operator.mul, (x, graph.get_attr("scale")))
        hidden = graph.call_function(operator.add, (hidden, graph.get_attr("shift")))
    hidden = graph.call_function(torch.relu, (graph.call_module("depthwise", (hidden,)),))
    if shortcut is not None:
        parts["shortcut"] = shortcut
        x = graph.call_module("shortcut", (x,))
    graph.output(graph.call_function(operator.add, (graph.call_module("pointwise", (hidden,)), x)))
    return fx.GraphModule(parts, graph)
