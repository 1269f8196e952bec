"""The fold: from branches' weights, their logits and their batch norms to one stencil."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from ..constant import Constant
from ..kernels.interface import FoldGradients, Kernels, Maybe
from ..stencil import MAX_BRANCHES, MAX_TAPS
from ..tracing import PLAIN_TYPES, at_compile_time
from .call import Call, Incoming, Output, Results
from .checks import check_norm_fits, contiguous, no_autocast
from .layouts import densely
from .registration import register

# The forms of the result, for O outputs, I inputs to each, and K taps. An I of 1 is left out.
STENCIL = "stencil"  # the weight (O, I, K) and, with norms, the bias (O)
APART = "apart"  # each branch's own weight, (B, O, I, K)
AFFINE = "affine"  # for one norm and no weights, its scale over its shift, (2, O)
# In place of a momentum, for a norm that averages all batches evenly.
EVEN = -1.0

MUTATED = {"mutated": True}
_LEADING = 5  # tensors before the branches'


@at_compile_time
@cache
def identity_matrix(size: int) -> Constant:
    """The matrix of a fold that has norms and no weights."""
    return Constant([[row == column for column in range(size)] for row in range(size)])


@register
@dataclass(slots=True)
class Fold(Call):
    """The sum over branches b of softmax(logits)[b] * norm_b(weights[b] @ b's rows of `matrix`).

    A weight is (O, I, ...). None stands for a single weight of one. The norms' sequences are empty,
    or have an entry for each branch. A norm uses the batch's `statistics` (2, B, O), over `count`
    values or `pooled_count` (1), unless its bit of `frozen` is set. Its running statistics move if
    it has `steps`, its count of batches. `bias` goes with norms, as it joins their shifts.
    """

    name = "fold"
    activations = ()
    on_weights = True
    trial_values = (range(1, 5), 2)  # variances must be positive

    matrix: Tensor
    logits: Maybe
    bias: Maybe
    statistics: Maybe
    pooled_count: Maybe
    weights: Sequence[Maybe]
    gains: Sequence[Maybe]
    shifts: Sequence[Maybe]
    means: Sequence[Maybe] = field(metadata=MUTATED)
    variances: Sequence[Maybe] = field(metadata=MUTATED)
    steps: Sequence[Maybe] = field(metadata=MUTATED)
    form: str
    outputs: int
    frozen: int
    count: int
    eps: Sequence[float]
    momenta: Sequence[float]

    def tensors(self) -> Sequence[Maybe]:
        return (
            *(self.matrix, self.logits, self.bias, self.statistics, self.pooled_count),
            *self.weights,
            *self.gains,
            *self.shifts,
            *self.means,
            *self.variances,
            *self.steps,
        )

    def constants(self) -> tuple[Any, ...]:
        return self.form, self.outputs, self.frozen, self.count, self.eps, self.momenta

    @staticmethod
    def settings(constants: Sequence[Any]) -> Sequence[Any]:
        return constants[:3]

    @classmethod
    def of(cls, tensors: Sequence[Maybe], constants: Sequence[Any]) -> Self:
        arguments: list[Any] = [*tensors[:_LEADING], *_by_role(tensors, len(constants[-1]))]
        return cls(*arguments, *constants)

    def _inputs(self) -> int:
        first = self.weights[0]
        return 1 if first is None else first.shape[1]

    def _rows(self) -> list[int]:
        return [1 if weight is None else prod(weight.shape[2:]) for weight in self.weights]

    def check(self) -> Sequence[Output]:
        branches = len(self.weights)
        self._check_weights()
        self._check_fits("logits", self.logits, (branches,))
        self._check_fits("bias", self.bias, (self.outputs,))
        if self.eps:
            self._check_norms()
        elif self.form == AFFINE or self.bias is not None or self.statistics is not None:
            raise ValueError("an affine form, a bias and statistics all need norms")
        dtype = self.matrix.dtype
        inputs = self._inputs()
        taps = self.matrix.shape[1]
        shape = (self.outputs, taps) if inputs == 1 else (self.outputs, inputs, taps)
        used = Output((2, branches, self.outputs), dtype)
        if self.form == APART and self.logits is None and not self.eps:
            return (Output((branches, *shape), dtype),)
        if self.form == AFFINE and self.matrix.shape == (1, 1) and inputs == 1:
            return Output((2, self.outputs), dtype), used
        if self.form != STENCIL:
            raise ValueError(f"these tensors have no fold of the form {self.form!r}")
        weight = Output(shape, dtype)
        return (weight, Output((self.outputs,), dtype), used) if self.eps else (weight,)

    def _check_weights(self) -> None:
        leading = (self.outputs, self._inputs())
        for weight in self.weights:
            if weight is not None:
                self._check_fits("weight", weight, (*leading, *weight.shape[2:]))
            elif leading[1] != 1:
                raise ValueError("a branch without weights must have one input for each output")
        if self.matrix.dim() != 2 or self.matrix.shape[0] != sum(self._rows()):
            raise ValueError(f"matrix must have shape ({sum(self._rows())}, taps)")

    def _check_norms(self) -> None:
        branches = len(self.weights)
        vectors = (self.gains, self.shifts, self.means, self.variances)
        if any(len(each) != branches for each in (*vectors, self.steps, self.eps, self.momenta)):
            raise ValueError(f"there must be a norm for each of the {branches} branches, or none")
        for each in vectors:
            check_norm_fits(each, self.outputs, self.matrix.device)
        self._check_fits("statistics", self.statistics, (2, branches, self.outputs))
        self._check_fits("pooled_count", self.pooled_count, (1,))
        for steps in self.steps:
            self._check_fits("num_batches_tracked", steps, ())

    def _check_fits(self, name: str, tensor: Maybe, shape: tuple[int, ...]) -> None:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
        if tensor is not None and tensor.device != self.matrix.device:
            raise ValueError(f"{name} is on {tensor.device}, and not on {self.matrix.device}")

    def refusal(self, kernels: Kernels) -> str | None:
        if torch.compiler.is_dynamo_compiling() or type(self.matrix) not in PLAIN_TYPES:
            return "a compiler fuses the fold's steps by itself"
        if len(self.weights) > MAX_BRANCHES or max(self.matrix.shape[1], *self._rows()) > MAX_TAPS:
            return f"the kernels fold {MAX_BRANCHES} branches of {MAX_TAPS} weights and taps"
        if any(weight is not None and weight.dim() > 5 for weight in self.weights):
            return "the kernels fold weights of at most five axes"
        numbers = self.tensors()[: _LEADING + len(self.weights) + 4 * len(self.eps)]
        dtypes = {x.dtype for x in numbers if x is not None}
        counts_in_int64 = all(x is None or x.dtype == torch.int64 for x in self.steps)
        if dtypes not in ({torch.float32}, {torch.float64}) or not counts_in_int64:
            return "the kernels fold tensors that are all fp32 or all fp64"
        return "the kernels need a momentum" if EVEN in self.momenta else None

    def for_kernels(self) -> Self:
        self.matrix = self.matrix.contiguous()
        self.weights = [weight if weight is None else densely(weight) for weight in self.weights]
        return self

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        fold = self.for_kernels()
        if not self.eps:
            return kernels.fold_forward(fold, self.form == APART, outputs[0], None, None)
        weight, bias = outputs[0].unbind() if self.form == AFFINE else outputs[:2]
        return kernels.fold_forward(fold, False, weight, bias, outputs[-1])

    def result_count(self) -> int:
        return 2 if self.eps and self.form == STENCIL else 1

    def kept(self) -> int | None:
        """The statistics that were used, as the running ones may move before the backward."""
        return -1 if self.eps else None

    def saved(self) -> Sequence[Maybe]:
        leading = (self.matrix, self.logits, self.bias, self.statistics, None)
        return (*leading, *self.weights, *self.gains, *self.shifts, *[None] * (3 * len(self.eps)))

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad: Tensor = incoming.grad.contiguous()
        grad_bias = incoming.second
        if self.form == AFFINE:
            grad, grad_bias = grad.unbind()
        weights, gains, shifts = _by_role(grads, len(self.eps))[:3]
        wanted = FoldGradients(grads[1], grads[2], grads[3], weights, gains, shifts)
        fold = self.for_kernels()
        return kernels.fold_backward(
            fold, self.form == APART, contiguous(incoming.kept), grad, grad_bias, wanted
        )

    def stock(self) -> Results:
        with torch.no_grad():
            self._move_running_statistics()
        return self.reference()

    def _move_running_statistics(self) -> None:
        if self.statistics is None:
            return
        means, variances = self.statistics.unbind()
        count = self.count if self.pooled_count is None else self.pooled_count
        degrees = (count - 1).clamp_min(1) if isinstance(count, Tensor) else max(count - 1, 1)
        variances = variances * (count / degrees)
        for b, steps in enumerate(self.steps):
            if steps is None:
                continue
            steps.add_(1)
            for running, value in ((self.means[b], means[b]), (self.variances[b], variances[b])):
                assert running is not None
                momentum: Any = self.momenta[b]
                if momentum == EVEN:
                    momentum = steps.to(running.dtype).reciprocal()
                if isinstance(count, Tensor):
                    momentum = (momentum * (count > 0)).to(running.dtype)
                if isinstance(count, Tensor) or count > 0:
                    running.lerp_(value.to(running.dtype), momentum)

    def reference(self, kept: Maybe = None) -> Results:
        with no_autocast(self.matrix):
            shares = None if self.logits is None else self.logits.to(self.matrix.dtype).softmax(0)
            if self.form == APART:
                return (self._shaped(self._apart()),)
            if not self.eps:
                return (self._shaped(self._mixed(shares)),)
            scale, shift = self._scale_and_shift(kept)
            if self.form == AFFINE:
                return (torch.cat((scale * self.matrix, shift)),)
            if shares is not None:
                scale = scale * shares.unsqueeze(1)
                shift = shift * shares.unsqueeze(1)
            weight = (self._apart() * scale[:, :, None, None]).sum(0)
            bias = shift.sum(0) if self.bias is None else shift.sum(0) + self.bias
            return self._shaped(weight), bias

    def _shaped(self, weight: Tensor) -> Tensor:
        return weight.squeeze(-2) if self._inputs() == 1 else weight

    def _flat_weights(self) -> list[Tensor]:
        """Each as (O, I, its weights)."""
        return [
            self.matrix.new_ones(self.outputs, 1, 1)
            if weight is None
            else weight.flatten(2).to(self.matrix.dtype)
            for weight in self.weights
        ]

    def _apart(self) -> Tensor:
        pairs = zip(self._flat_weights(), self.matrix.split(self._rows()), strict=True)
        return torch.stack([weight @ rows for weight, rows in pairs])

    def _mixed(self, shares: Maybe) -> Tensor:
        """The shares scale the small matrix, so the weights are multiplied just once."""
        weights = self._flat_weights()
        matrix = self.matrix
        rows = self._rows()
        if shares is not None and len(set(rows)) == 1:
            matrix = (matrix.view(len(rows), -1) * shares.unsqueeze(1)).view(matrix.shape)
        elif shares is not None:
            matrix = torch.cat([part * shares[b] for b, part in enumerate(matrix.split(rows))])
        return (weights[0] if len(weights) == 1 else torch.cat(weights, 2)) @ matrix

    def _scale_and_shift(self, kept: Maybe) -> tuple[Tensor, Tensor]:
        """Each (B, O)."""
        mean, variance = self._used_statistics(kept).unbind()
        if len(set(self.eps)) == 1:
            variance = variance + self.eps[0]
        else:
            variance = torch.stack([variance[b] + eps for b, eps in enumerate(self.eps)])
        scale = variance.rsqrt() * self._stacked(self.gains, 1.0)
        return scale, self._stacked(self.shifts, 0.0) - mean * scale

    def _used_statistics(self, kept: Maybe) -> Tensor:
        if self.statistics is not None and not self.frozen:
            return self.statistics
        if kept is None:
            kept = self._stacked([*self.means, *self.variances], 0.0).view(2, -1, self.outputs)
        if self.statistics is None:
            return kept
        sources = [kept if self.frozen >> b & 1 else self.statistics for b in range(len(self.eps))]
        return torch.stack([source[:, b] for b, source in enumerate(sources)], 1)

    def _stacked(self, vectors: Sequence[Maybe], default: float) -> Tensor:
        rows = [self.matrix.new_full((self.outputs,), default) if x is None else x for x in vectors]
        return torch.stack(rows).to(self.matrix.dtype)


def _by_role(tensors: Sequence[Maybe], norms: int) -> list[Sequence[Maybe]]:
    """The weights, gains, shifts, means, variances and steps among `Fold.tensors`."""
    if not norms:
        return [tensors[_LEADING:], (), (), (), (), ()]
    return [tensors[start : start + norms] for start in range(_LEADING, len(tensors), norms)]
