"""Difference convolution reparameterisation: from the branches' weights to one stencil."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import norms as batch_norms
from .norms import Norm
from .ops.block import block
from .ops.checks import autocast, autocasting, check_activation, check_tensor, no_autocast, widened
from .ops.dense import NONE, Neighbours, dense, times_matrix
from .ops.depthwise import depthwise
from .ops.moments import moments
from .ops.operator import Maybe, is_channels_last, layout_of
from .ops.pool import max_pool
from .plan import Plan
from .stencil import Stencil
from .tracing import at_compile_time


class Branches(NamedTuple):
    """The tensors of a difference convolution. Without `logits` the branches are simply added."""

    plan: Plan
    weights: Sequence[Tensor]
    logits: Maybe = None
    bias: Maybe = None
    groups: int = 1
    norms: Sequence[Norm] = ()

    def _flat_weights(self) -> Tensor:
        """(out * in / groups, the weights of all branches), in at least fp32."""
        weights = list(self.weights)
        if len(weights) > 1:
            with no_autocast(weights[0]):  # which would refuse the other 16-bit dtype
                weights = [torch.cat(weights if self.plan.stackable else _flattened(weights), 2)]
        shape = weights[0].shape
        return widened(weights[0].reshape(shape[0] * shape[1], -1))

    def _shares(self) -> Maybe:
        return None if self.logits is None else widened(self.logits).softmax(0)

    def _bias(self) -> Maybe:
        return None if self.bias is None else widened(self.bias)

    def kernels(self) -> Tensor:
        """Each branch's own stencil: (B, out * in / groups, taps)."""
        flat = self._flat_weights()
        kernels = times_matrix(flat, self.plan.branch_matrix.like(flat))
        return kernels.view(flat.shape[0], len(self.weights), -1).transpose(0, 1).contiguous()

    def mix(self, statistics: Tensor) -> tuple[Tensor, Tensor]:
        """The scale (B, out) of each branch's output, and the one bias that is left."""
        scale, shift = batch_norms.scale_and_shift(self.norms, statistics)
        shares, bias = self._shares(), self._bias()
        if shares is not None:
            shares = shares.unsqueeze(1)
            scale, shift = scale * shares, shift * shares
        return scale, shift.sum(0) if bias is None else shift.sum(0) + bias

    def merged(self, kernels: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor]:
        scale, bias = self.mix(statistics)
        scaled = kernels.view(*scale.shape, -1) * scale.unsqueeze(2)
        return scaled.sum(0).view(kernels.shape[1:]), bias

    def folded(self) -> tuple[Tensor, Maybe]:
        """One stencil (out * in / groups, taps) and its bias. Norms use running statistics."""
        if self.norms:
            return self.merged(self.kernels(), batch_norms.running_moments(self.norms))
        flat, shares = self._flat_weights(), self._shares()
        if shares is None:
            return times_matrix(flat, self.plan.matrix.like(flat)), self._bias()
        with no_autocast(flat):
            matrix = self.plan.mixing.like(flat).mv(shares).view(flat.shape[1], -1)
        return times_matrix(flat, matrix), self._bias()

    def needs_batch_statistics(self) -> bool:
        return True in [batch_norms.uses_batch(norm) for norm in self.norms]  # checks them all

    def folded_for(self, x: Tensor, affine: Maybe = None) -> tuple[Tensor, Maybe, Tensor]:
        """`folded` with depthwise norms on x's statistics, and the x to go on with."""
        if not self.needs_batch_statistics():
            return (*self.folded(), x)
        kernels, stencil = self.kernels(), self.plan.stencil
        batch, x = moments(x, kernels, affine, stencil)
        count = x.shape[0] * prod(stencil.output_size(x.shape[2:]))
        return (*self.merged(kernels, batch_norms.track(self.norms, batch, count)), x)


def _flattened(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.flatten(2) for weight in weights]


def prepared_input(
    input: Tensor, rank: int, channels: int, weight: Tensor, any_precision: bool = False
) -> Tensor:
    """Checks a user's input against its layer. Returns it batched and, under autocast, cast."""
    check_activation("input", input, (rank - 1, rank))
    x = input if input.dim() == rank else input.unsqueeze(0)
    if x.shape[1] != channels:
        raise ValueError(f"input must have {channels} channels, but has shape {tuple(input.shape)}")
    if x.device != weight.device:
        raise ValueError(f"input is on {x.device} but the weight is on {weight.device}")
    if x.dtype != weight.dtype:
        mixable = any_precision or autocasting(x)
        if not mixable or torch.float64 in (x.dtype, weight.dtype):
            raise TypeError(f"input is {x.dtype} but the weight is {weight.dtype}")
    return autocast(x)


def ranked_like(y: Tensor, input: Tensor) -> Tensor:
    """Drops the batch that `prepared_input` may have added."""
    return y if y.dim() == input.dim() else y.squeeze(0)


def check_branches(branches: Branches) -> Branches:
    """For tensors that come straight from a user, and not from one of our layers."""
    plan, weights, logits, bias, groups, norms = branches
    count = len(plan.shapes)
    if len(weights) != count or len(norms) not in (0, count):
        raise ValueError(
            f"weights, and norms if any, must have one entry for each of {count} branches"
        )
    first = weights[0]
    for weight, shape in zip(weights, plan.shapes, strict=True):
        if weight.shape != (*first.shape[:2], *shape):
            raise ValueError(
                f"weight must have shape (out, in / groups, *{shape}), the first two alike in "
                f"all branches, but has {tuple(weight.shape)}"
            )
        if weight.dtype != first.dtype or weight.device != first.device:
            raise TypeError("weights must all have the same dtype and device")
    if groups < 1 or first.shape[0] % groups:
        raise ValueError(
            f"groups must divide the weight's {first.shape[0]} outputs, not be {groups}"
        )
    for name, tensor, size in (("bias", bias, first.shape[0]), ("logits", logits, count)):
        if tensor is not None:
            if tensor.shape != (size,):
                raise ValueError(f"{name} must have shape ({size},), not {tuple(tensor.shape)}")
            check_tensor(name, widened(tensor), (size,), first, widened(first).dtype)
    return branches


def pad_first(x: Tensor, plan: Plan) -> Tensor:
    if not plan.pads_first:
        return x
    rows, columns = plan.padding
    padded = F.pad(x, (columns, columns, rows, rows), mode=plan.padding_mode)
    return padded.contiguous(memory_format=layout_of(x))


def apply_stencil(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    stencil: Stencil,
    groups: int,
    residual: Maybe,
    neighbours: Neighbours,
) -> Tensor:
    """Applies a folded `weight` (out * in / groups, taps) with the operator that suits it."""
    inputs = x.shape[1] // groups
    if inputs == 1 and weight.shape[0] == groups:
        return _finish(depthwise(x, weight, bias, stencil), residual, neighbours)
    return dense(x, weight.view(-1, inputs, weight.shape[1]), bias, stencil, residual, neighbours)


def _finish(y: Tensor, residual: Maybe, neighbours: Neighbours) -> Tensor:
    y = y.relu_() if neighbours.relu else y
    if residual is not None:
        check_tensor("residual", residual, y.shape, y, y.dtype)
        y = y + residual
    y = max_pool(y) if neighbours.pool else y
    return y.contiguous(memory_format=layout_of(y, True)) if neighbours.channels_last else y


def convolve(
    input: Tensor, branches: Branches, residual: bool = False, neighbours: Neighbours = NONE
) -> Tensor:
    """The difference convolution of `input`, which with `residual` is also added."""
    plan, groups, first = branches.plan, branches.groups, branches.weights[0]
    batch = prepared_input(input, plan.rank, first.shape[1] * groups, first)
    x, skip = pad_first(batch, plan), batch if residual else None
    is_depthwise = first.shape[1] == 1 and first.shape[0] == groups
    if not is_depthwise and branches.needs_batch_statistics():
        y = _finish(_normalised_dense(x, branches), skip, neighbours)
    else:
        weight, bias, x = branches.folded_for(x)
        y = apply_stencil(x, weight, bias, plan.stencil, groups, skip, neighbours)
    return ranked_like(y, input)


def _normalised_dense(x: Tensor, branches: Branches) -> Tensor:
    """All branches as one wide convolution, then one pass for statistics and one to mix.

    The mix is a depthwise stencil over a view that lays the branches along a spatial axis. Their
    channels are ordered to make the view dense in x's layout, which with groups must be planar.
    """
    count, (outputs, inputs) = len(branches.weights), branches.weights[0].shape[:2]
    kernels = branches.kernels().view(count, outputs, inputs, -1)
    layout, side_by_side = layout_of(x), is_channels_last(x) and branches.groups == 1
    if not side_by_side:
        x, kernels = x.contiguous(), kernels.transpose(0, 1)
    z = dense(x, kernels.flatten(0, 1), None, branches.plan.stencil)
    batch, z = batch_norms.channel_moments(z)
    batch = batch.view(2, count, -1) if side_by_side else batch.view(2, -1, count).transpose(1, 2)
    statistics = batch_norms.track(branches.norms, batch, z.numel() // z.shape[1])
    scale, bias = branches.mix(statistics)
    if side_by_side:
        spread = z.unflatten(1, (count, outputs)).movedim(1, -1).flatten(-2)
        return depthwise(spread, scale.T, bias, _mixing_stencil(count, True))
    spread = z.flatten(2, -2).unflatten(1, (outputs, count))
    y = depthwise(spread, scale.T, bias, _mixing_stencil(count, False))
    return y.view(z.shape[0], outputs, *z.shape[2:]).contiguous(memory_format=layout)


@at_compile_time
@cache
def _mixing_stencil(count: int, along_columns: bool) -> Stencil:
    if along_columns:
        return Stencil([(0, 0, b) for b in range(count)], (1, count), (0, 0, count - 1))
    return Stencil([(b, 0, 0) for b in range(count)], shrink=(count - 1, 0, 0))


def residual_block(
    input: Tensor,
    branches: Branches,
    pointwise: Tensor,
    bias: Maybe,
    shortcut: Maybe,
    shortcut_bias: Maybe,
    downsample: bool,
    input_norm: Norm,
) -> Tensor:
    """skip(x) + pointwise(relu(branches(input_norm?(x)))), with x the input, pooled or not."""
    x = prepared_input(input, 4, branches.groups, pointwise)
    x, affine = max_pool(x) if downsample else x, None
    if input_norm is not None:
        scale, shift, x = batch_norms.input_affine(x, input_norm)
        affine = torch.cat((scale, shift))
    weight, hidden_bias, x = branches.folded_for(x, affine)
    products = block_products(pointwise, bias, shortcut, shortcut_bias)
    y = block(x, weight, hidden_bias, affine, *products, branches.plan.stencil)
    return ranked_like(y, input)


def block_products(
    pointwise: Tensor, bias: Maybe, shortcut: Maybe, shortcut_bias: Maybe
) -> tuple[Tensor, Maybe, Maybe]:
    """A block's two 1x1s as matrices, and their one bias."""
    bias = None if bias is None else widened(bias)
    if shortcut_bias is not None:
        bias = widened(shortcut_bias) if bias is None else bias + shortcut_bias
    shortcut = None if shortcut is None else widened(shortcut.flatten(1))
    return widened(pointwise.flatten(1)), shortcut, bias
