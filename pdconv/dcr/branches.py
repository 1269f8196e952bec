"""The tensors of a difference convolution, and the stencils that they fold to."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..constant import Constant
from ..kernels.interface import Maybe
from ..ops.checks import check_tensor, widened
from ..ops.fold import APART, STENCIL, Fold
from ..ops.moments import moments
from ..ops.routing import run, run_together
from ..plan import Plan
from ..stencil import MAX_CACHED
from ..tracing import at_compile_time
from .norms import Norms, read_norms


class Branches(NamedTuple):
    """The tensors of a difference convolution. Without `logits` the branches are simply added."""

    plan: Plan
    weights: Sequence[Tensor]
    logits: Maybe = None
    bias: Maybe = None
    groups: int = 1
    norms: Sequence[nn.Module] = ()

    def is_depthwise(self) -> bool:
        return self.weights[0].shape[:2] == (self.groups, 1)

    def apart(self) -> Tensor:
        """Each branch's own weight over all the taps, in `ops.fold`'s form."""
        return fold_weights(self.plan.matrix, self.weights, None, APART)

    def merged(
        self, norms: Norms | None, statistics: Maybe = None, count: int = 0
    ) -> tuple[Tensor, Maybe]:
        """One weight, in `ops.fold`'s form, and its bias. `Norms.fold` explains the rest."""
        bias = None if self.bias is None else widened(self.bias)
        if norms is None:
            return fold_weights(self.plan.matrix, self.weights, self.logits), bias
        weights = _widened(self.weights)
        matrix = self.plan.matrix.like(weights[0])
        logits = None if self.logits is None else widened(self.logits)
        weight, bias = norms.fold(STENCIL, matrix, weights, logits, bias, statistics, count)
        return weight, bias

    def merged_for(
        self, x: Tensor, norms: Norms | None, affine: Maybe
    ) -> tuple[Tensor, Maybe, Tensor]:
        """`merged`, with depthwise norms on affine(x)'s statistics, and the x to go on with."""
        if norms is None or not norms.use_batch:
            return (*self.merged(norms), x)
        stencil = self.plan.stencil
        statistics, x = moments(x, self.apart(), affine, stencil)
        count = x.shape[0] * prod(stencil.output_size(x.shape[2:]))
        return (*self.merged(norms, statistics, count), x)

    def run_together(
        self,
        name: Hashable,
        inputs: Sequence[Maybe],
        norms: Sequence[Norms | None],
        calls: Callable[[], Maybe],
    ) -> Maybe:
        """`routing.run_together`, for calls on these branches, the norms and the other inputs."""
        tensors = [*inputs, self.logits, self.bias, *self.weights]
        settings = [name, self.plan, self.groups]
        for each in norms:
            if each is not None and each.group is not None:
                return calls()  # collectives come between the calls
            settings.append(each and (each.frozen, each.eps, each.momenta))
            if each is not None:
                tensors += (*each.gains, *each.shifts, *each.means, *each.variances, *each.steps)
        return run_together(tuple(settings), tensors, calls)

    def folded(self) -> tuple[Tensor, Maybe]:
        """One weight (out * in / groups, taps) and its bias. Norms use running statistics."""
        weight, bias = self.merged(read_norms(self.norms, running=True))
        return weight.flatten(0, -2), bias


def with_identities(plan: Plan, weights: Sequence[Maybe], groups: int) -> list[Tensor]:
    """The weights, with a constant one in place of each identity's None."""
    given = [weight for weight in weights if weight is not None]
    if not plan.identities and len(given) == len(weights):
        return given
    if tuple([b for b, weight in enumerate(weights) if weight is None]) != plan.identities:
        raise ValueError("weights must have None for each identity branch, and for no other")
    outputs, inputs = given[0].shape[:2]
    if outputs != inputs * groups:
        raise ValueError(
            f"an identity branch cannot turn {inputs * groups} channels into {outputs}"
        )
    identity = _identity_weight(outputs, inputs).like(given[0])
    return [identity if weight is None else weight for weight in weights]


@at_compile_time
@lru_cache(MAX_CACHED)
def _identity_weight(outputs: int, inputs: int) -> Constant:
    def make(dtype: torch.dtype, device: torch.device) -> Tensor:
        each_group = torch.eye(inputs, dtype=dtype, device=device)
        return each_group.repeat(outputs // inputs, 1).view(outputs, inputs, 1, 1)

    return Constant(make)


def fold_weights(
    matrix: Constant, weights: Sequence[Tensor], logits: Maybe, form: str = STENCIL
) -> Tensor:
    """The fold of branches that have no norms."""
    weights = _widened(weights)
    first = weights[0]
    leading = (matrix.like(first), None if logits is None else widened(logits), None, None, None)
    return run(Fold(*leading, weights, (), (), (), (), (), form, first.shape[0], 0, 0, (), ()))[0]


def _widened(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return weights if weights[0].dtype.itemsize >= 4 else [weight.float() for weight in weights]


def checked_branches(
    plan: Plan,
    given: Sequence[Maybe],
    logits: Maybe,
    bias: Maybe,
    groups: int,
    norms: Sequence[nn.Module],
) -> Branches:
    """For tensors that come straight from a user, and not from one of our layers."""
    count = len(plan.shapes)
    if len(given) != count or len(norms) not in (0, count):
        raise ValueError(
            f"weights, and norms if any, must have one entry for each of {count} branches"
        )
    weights = with_identities(plan, list(given), groups)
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
    return Branches(plan, weights, logits, bias, groups, norms)
