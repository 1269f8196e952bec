"""A dense or grouped layer whose branches have batch norms.

Recomputing such a branch would cost more than storing it. So each family of branches runs as one
wide convolution, and `mix` normalises and sums them all. Where that operator cannot run, each
family takes one pass for its statistics and one to be scaled and added.
"""

from functools import cache

import torch
from torch import Tensor

from ..kernels.interface import Maybe
from ..ops.checks import widened
from ..ops.dense import dense
from ..ops.depthwise import depthwise
from ..ops.fold import APART, STENCIL
from ..ops.layouts import is_channels_last, layout_of
from ..ops.mix import Mix
from ..ops.providers import lookup
from ..ops.routing import run
from ..plan import Family
from ..stencil import POINT, Stencil
from ..tracing import at_compile_time
from .branches import Branches, fold_weights
from .norms import Norms, channel_moments


def normalised_dense(x: Tensor, branches: Branches, norms: Norms) -> Tensor:
    layout = layout_of(x)
    # Channels are ordered so that a family's branches can be viewed along a spatial axis. With
    # groups that view must be planar.
    interleaved = is_channels_last(x)
    if branches.groups > 1 and len(branches.plan.families) < len(branches.weights):
        x = x.contiguous()
        interleaved = False
    y = _at_once(x, branches, norms, interleaved)
    y = _family_by_family(x, branches, norms, interleaved) if y is None else y
    return y.contiguous(memory_format=layout)


def _at_once(x: Tensor, branches: Branches, norms: Norms, interleaved: bool) -> Maybe:
    """None if `mix` cannot take the layer."""
    plan = branches.plan
    kernels = lookup(x)
    if torch.compiler.is_dynamo_compiling() or isinstance(kernels, str) or not kernels.mixes:
        return None
    # Ranks pool their statistics midway, and an identity that crops or pads is stored nowhere.
    identities = plan.families[: len(plan.identities)]
    if norms.group is not None or any(own.stencil.text != POINT.text for own in identities):
        return None
    if x.numel() == 0:  # no kernel would run, and so none would count the batch
        return None
    layout = layout_of(x)
    x = x.contiguous(memory_format=layout) if identities else x

    def calls() -> Maybe:
        owners = {b: index for index, own in enumerate(plan.families) for b in own.branches}
        held = (norms.gains, norms.shifts, norms.means, norms.variances, norms.steps)
        in_order = tuple([owners[b] for b in sorted(owners)])
        logits, bias = _logits_and_bias(branches)
        call = Mix(
            [x], logits, bias, *held, in_order, interleaved, norms.frozen, norms.eps, norms.momenta
        )
        if call.refusal(kernels):
            return None
        convolved = [
            _convolve(x, branches, family, interleaved).contiguous(memory_format=layout)
            for family in plan.families[len(identities) :]
        ]
        call.stored = [x] * len(identities) + convolved
        return run(call)[0]

    return branches.run_together(Mix.name, (x,), (norms,), calls)


def _logits_and_bias(branches: Branches) -> tuple[Maybe, Maybe]:
    logits, bias = [None if v is None else widened(v) for v in (branches.logits, branches.bias)]
    return logits, bias


def _family_by_family(x: Tensor, branches: Branches, norms: Norms, interleaved: bool) -> Tensor:
    plan = branches.plan
    stored = []
    statistics = []
    for family in plan.families:
        if family.branches[0] in plan.identities:  # which come first, and pass x on
            batch, count, x = channel_moments(x, family.stencil)
            stored.append(x)
        else:
            batch, count, z = channel_moments(_convolve(x, branches, family, interleaved))
            stored.append(z)
        size = len(family.branches)
        statistics.append(batch.view(2, size, -1) if interleaved else batch.view(2, -1, size).mT)
    logits, bias = _logits_and_bias(branches)
    order = [b for family in plan.families for b in family.branches]
    in_order = statistics[0]
    if len(statistics) > 1:
        rows = [row for each in statistics for row in each.unbind(1)]
        in_order = torch.stack([rows[order.index(b)] for b in range(len(order))], 1)
    scale, shift = norms.mix(STENCIL, x, in_order.shape[2], logits, bias, in_order, count)
    columns = scale.unbind(1) if len(statistics) > 1 else ()
    total = None
    for family, z in zip(plan.families, stored, strict=True):
        own = torch.stack([columns[b] for b in family.branches], 1) if columns else scale
        stencil = family.stencil if family.branches[0] in plan.identities else POINT
        y = _scaled_sum(z, own, shift if total is None else None, stencil, interleaved)
        total = y if total is None else total.add_(y)
    assert total is not None
    return total


def _convolve(x: Tensor, branches: Branches, family: Family, interleaved: bool) -> Tensor:
    weights = [branches.weights[b] for b in family.branches]
    if len(weights) == 1 and weights[0].shape[1] > 1:  # with no view, which would break a chain
        return dense(x, fold_weights(family.matrix, weights, None), None, family.stencil)
    kernels = fold_weights(family.matrix, weights, None, APART)
    kernels = kernels.view(len(weights), *weights[0].shape[:2], -1)
    kernels = kernels if interleaved else kernels.transpose(0, 1)
    return dense(x, kernels.flatten(0, 1), None, family.stencil)


def _scaled_sum(
    z: Tensor, scale: Tensor, bias: Maybe, stencil: Stencil, interleaved: bool
) -> Tensor:
    """Sums a family's branches by `scale` (out, branches): a depthwise stencil across them."""
    outputs, count = scale.shape
    if count == 1:
        return depthwise(z, scale, bias, stencil)
    if interleaved:
        spread = z.unflatten(1, (count, outputs)).movedim(1, -1).flatten(-2)
        return depthwise(spread, scale, bias, _mixing_stencil(count, True))
    spread = z.flatten(2, -2).unflatten(1, (outputs, count))
    y = depthwise(spread, scale, bias, _mixing_stencil(count, False))
    return y.view(z.shape[0], outputs, *z.shape[2:])


@at_compile_time
@cache
def _mixing_stencil(count: int, along_columns: bool) -> Stencil:
    if along_columns:
        return Stencil([(0, 0, b) for b in range(count)], (1, count), (0, 0, count - 1))
    return Stencil([(b, 0, 0) for b in range(count)], shrink=(count - 1, 0, 0))
