"""The mix: the sum of stored branches, each through its batch norm."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from ..kernels.interface import FoldGradients, Kernels, Maybe
from .call import Call, Incoming, Output, Results
from .checks import check_activation, check_tensor, real_dtype
from .fold import MUTATED, STENCIL, Fold, identity_matrix
from .layouts import layout_of
from .reference import per_channel
from .registration import register

_SHARED = 2  # the logits and the bias
_ROLES = 5  # tensors of a norm


@register
@dataclass(slots=True)
class Mix(Call):
    """Branch b lies in `stored[owners[b]]`. `Fold` explains the rest.

    The stored tensors are dense. If they are `interleaved`, which is channels-last, the channels of
    one that holds several branches are (branch, output). Otherwise they are (output, branch).
    """

    name = "mix"
    per_sample = False
    trial_values = Fold.trial_values

    stored: Sequence[Maybe]
    logits: Maybe
    bias: Maybe
    gains: Sequence[Maybe]
    shifts: Sequence[Maybe]
    means: Sequence[Maybe] = field(metadata=MUTATED)
    variances: Sequence[Maybe] = field(metadata=MUTATED)
    steps: Sequence[Maybe] = field(metadata=MUTATED)
    owners: Sequence[int]
    interleaved: bool
    frozen: int
    eps: Sequence[float]
    momenta: Sequence[float]

    def tensors(self) -> Sequence[Maybe]:
        return (*self._differentiable(), *self.means, *self.variances, *self.steps)

    def _differentiable(self) -> Sequence[Maybe]:
        return (*self.stored, self.logits, self.bias, *self.gains, *self.shifts)

    def saved(self) -> Sequence[Maybe]:
        return (*self._differentiable(), *[None] * (3 * len(self.owners)))

    def constants(self) -> tuple[Any, ...]:
        return self.owners, self.interleaved, self.frozen, self.eps, self.momenta

    @classmethod
    def of(cls, tensors: Sequence[Maybe], constants: Sequence[Any]) -> Self:
        return cls(*_by_field(tensors, len(constants[0])), *constants)

    def _shape(self) -> tuple[int, ...]:
        batch, channels, *size = self.first().shape
        return (batch, channels // max(self.owners.count(0), 1), *size)

    def _layout(self) -> torch.memory_format:
        return layout_of(self.first(), True) if self.interleaved else torch.contiguous_format

    def _fold(self, statistics: Maybe = None) -> Fold:
        batch, outputs, *size = self._shape()
        x = self.first()
        matrix = identity_matrix(len(self.owners)).like(x, real_dtype(x))
        leading = (matrix, self.logits, self.bias, statistics, None, [None] * len(self.owners))
        held = (self.gains, self.shifts, self.means, self.variances, self.steps)
        count = batch * prod(size)
        return Fold(*leading, *held, STENCIL, outputs, self.frozen, count, self.eps, self.momenta)

    def check(self) -> Sequence[Output]:
        branches = len(self.eps)
        if len(self.owners) != branches or set(self.owners) != set(range(len(self.stored))):
            raise ValueError("owners must name a stored tensor for each norm, and name them all")
        x = self.first()
        check_activation("input", x)
        shape = self._shape()
        for index, z in enumerate(self.stored):
            channels = shape[1] * self.owners.count(index)
            check_tensor("stored", z, (shape[0], channels, *shape[2:]), x, x.dtype)
            if z is None or not z.is_contiguous(memory_format=self._layout()):
                raise ValueError(f"each stored tensor must be dense, in {self._layout()}")
        return Output(shape, x.dtype, self._layout()), self._fold().check()[-1]

    def refusal(self, kernels: Kernels) -> str | None:
        return self._fold().refusal(kernels) if kernels.mixes else "only a CPU has this kernel"

    def _operands(self) -> tuple[Fold, Sequence[int], bool, list[Tensor]]:
        # A hook may bring saved tensors back in another layout.
        layout = self._layout()
        stored = [z.contiguous(memory_format=layout) for z in self.stored if z is not None]
        return self._fold().for_kernels(), self.owners, self.interleaved, stored

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        out, used = outputs
        return kernels.mix_forward(*self._operands(), out, used)

    def kept(self) -> int | None:
        return 1

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        assert incoming.kept is not None
        grad_stored, logits, bias, gains, shifts, *_ = _by_field(grads, len(self.owners))
        wanted = FoldGradients(logits, bias, None, (), gains, shifts)
        given = (incoming.kept.contiguous(), incoming.grad.contiguous(memory_format=self._layout()))
        return kernels.mix_backward(*self._operands(), *given, grad_stored, wanted)

    def _branches(self) -> list[Tensor]:
        """In the parameters' dtype."""
        remaining = []
        for index, z in enumerate(self.stored):
            assert z is not None
            count = self.owners.count(index)
            split = z.to(real_dtype(z)).unflatten(
                1, (count, -1) if self.interleaved else (-1, count)
            )
            remaining.append(list(split.unbind(1 if self.interleaved else 2)))
        return [remaining[owner].pop(0) for owner in self.owners]

    def _in_pytorch(self, moves: bool, kept: Maybe) -> Results:
        branches = self._branches()
        axes = [0, *range(2, branches[0].dim())]
        rows = [torch.stack(torch.var_mean(z, axes, correction=0)[::-1]) for z in branches]
        fold = self._fold(torch.stack(rows, 1))
        scale, shift = fold.stock() if moves else fold.reference(kept)
        terms = [z * per_channel(own, z) for z, own in zip(branches, scale.unbind(1), strict=True)]
        y = sum(terms, per_channel(shift, branches[0]))
        return (y.to(self.first().dtype).contiguous(memory_format=self._layout()),)

    def stock(self) -> Results:
        return self._in_pytorch(True, None)

    def reference(self, kept: Maybe = None) -> Results:
        return self._in_pytorch(False, kept)


def _by_field(tensors: Sequence[Maybe], branches: int) -> list[Any]:
    """`Mix.tensors`, or their gradients, as the fields that they belong to."""
    norms = len(tensors) - _ROLES * branches
    roles = [tensors[start : start + branches] for start in range(norms, len(tensors), branches)]
    return [tensors[: norms - _SHARED], *tensors[norms - _SHARED : norms], *roles]
