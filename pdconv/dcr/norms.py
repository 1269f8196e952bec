"""Batch norm as a per-channel scale and shift, from statistics that our kernels gather."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..constant import Constant
from ..held import is_plain_norm
from ..kernels.interface import Maybe
from ..ops.call import Results
from ..ops.checks import check_activation, check_norm_fits, checked_output_size, real_dtype, widened
from ..ops.depthwise import depthwise
from ..ops.fold import AFFINE, EVEN, STENCIL, Fold, identity_matrix
from ..ops.moments import moments, moments_pay
from ..ops.routing import run
from ..stencil import MAX_CACHED, POINT, Stencil
from ..torch_private import BatchNorm, buffer_of, parameter_of
from ..tracing import at_compile_time
from .ranks import pool_over_ranks, several_ranks


class SyncNorm(BatchNorm):
    """`nn.SyncBatchNorm` for images and clips on any device."""

    process_group: Any = None

    def forward(self, input: Tensor) -> Tensor:
        return normalise(input, read_norms([self]))


class Norms(NamedTuple):
    """What some batch norms hold, and would do with it now. `Fold` explains the fields."""

    gains: list[Maybe]
    shifts: list[Maybe]
    means: list[Maybe]
    variances: list[Maybe]
    steps: list[Maybe]
    frozen: int
    eps: tuple[float, ...]
    momenta: tuple[float, ...]
    use_batch: bool  # whether any does
    group: Any  # the ranks that they pool their statistics over, if there are several

    def fold(
        self,
        form: str,
        matrix: Tensor,
        weights: Sequence[Maybe],
        logits: Maybe,
        bias: Maybe,
        statistics: Maybe,
        count: int,
        channels: int | None = None,
    ) -> Results:
        """Folds the norms into `weights`, and moves their running statistics.

        `statistics` are this rank's, over `count` values a channel, where a norm uses the batch.
        """
        pooled_count = None
        if statistics is not None and self.group is not None:
            statistics, pooled_count = pool_over_ranks(statistics, count, self.group)
        first = weights[0]
        outputs = first.shape[0] if first is not None else channels
        assert outputs is not None
        leading = (matrix, logits, bias, statistics, pooled_count)
        held = (self.gains, self.shifts, self.means, self.variances, self.steps)
        return run(
            Fold(
                *leading, weights, *held, form, outputs, self.frozen, count, self.eps, self.momenta
            )
        )

    def mix(
        self,
        form: str,
        like: Tensor,
        channels: int,
        logits: Maybe = None,
        bias: Maybe = None,
        statistics: Maybe = None,
        count: int = 0,
    ) -> Results:
        """`fold` with no weights: the scale (C, B) of each norm's input, and one bias."""
        branches = len(self.eps)
        matrix = identity_matrix(branches).like(like, real_dtype(like))
        return self.fold(form, matrix, [None] * branches, logits, bias, statistics, count, channels)

    def suit_kernels(self, x: Tensor, stencil: Stencil) -> bool:
        """Whether to gather the statistics of x's branches, rather than run PyTorch's norms.

        Synchronised norms always do, so that ranks whose verdicts differ make the same collectives.
        """
        if not self.use_batch or self.group is not None:
            return True
        size = checked_output_size(x, stencil)
        if x.shape[0] * prod(size) == 1:
            raise ValueError(
                "batch norm needs more than one value per channel of input when training"
            )
        return moments_pay(x, stencil)

    def in_pytorch(self, b: int, x: Tensor, share: Maybe = None) -> Tensor:
        """What norm b makes of x, times `share`, which costs no pass of its own."""
        real = real_dtype(x)
        held = (self.gains[b], self.shifts[b], self.means[b], self.variances[b])
        check_norm_fits(held, x.shape[1], x.device)
        gain, shift, mean, variance = [None if v is None else v.to(real) for v in held]
        if share is not None:
            gain = share.expand(x.shape[1]).contiguous() if gain is None else gain * share
            shift = None if shift is None else shift * share
        if self.frozen >> b & 1:
            return F.batch_norm(x, mean, variance, gain, shift, False, 0.0, self.eps[b])
        steps = self.steps[b]
        if steps is None:
            return F.batch_norm(x, None, None, gain, shift, True, 0.0, self.eps[b])
        steps.add_(1)
        momentum = 1 / float(steps) if self.momenta[b] == EVEN else self.momenta[b]
        y = F.batch_norm(x, mean, variance, gain, shift, True, momentum, self.eps[b])
        for running, moved in zip(held[2:], (mean, variance), strict=True):
            if running is not None and moved is not None and running.dtype != real:
                running.copy_(moved)
        return y


def read_norms(modules: Sequence[Any], running: bool = False) -> Norms | None:
    """None if there are none. With `running`, all use their running statistics.

    They must be plain, as `are_plain` tells, and may be frozen as FrozenBatchNorm2d is.
    """
    if not modules:
        return None
    columns: tuple[list[Any], ...] = ([], [], [], [], [], [], [])
    gains, shifts, means, variances, steps, eps, momenta = columns
    frozen = 0
    group = None
    for b, norm in enumerate(modules):
        is_batch_norm = isinstance(norm, BatchNorm)
        gains.append(parameter_of(norm, "weight"))
        shifts.append(parameter_of(norm, "bias"))
        mean = buffer_of(norm, "running_mean")
        variance = buffer_of(norm, "running_var")
        means.append(mean)
        variances.append(variance)
        eps.append(norm.eps)
        has_running = mean is not None and variance is not None
        if running and not has_running:
            raise ValueError("a batch norm with track_running_stats=False cannot be folded")
        trains = is_batch_norm and norm.training and not running
        moves = trains and has_running and norm.track_running_stats
        counter = buffer_of(norm, "num_batches_tracked") if moves else None
        even = 0.0 if counter is None else EVEN
        momenta.append(0.0 if not moves else even if norm.momentum is None else norm.momentum)
        if moves and counter is None:  # its statistics move all the same
            counter = mean.new_zeros((), dtype=torch.int64)
        steps.append(counter)
        if has_running and not trains:
            frozen |= 1 << b
        if trains and group is None and isinstance(norm, _SYNCHRONISED):
            group = several_ranks(norm.process_group)
    use_batch = frozen != (1 << len(modules)) - 1
    return Norms(
        gains, shifts, means, variances, steps, frozen, tuple(eps), tuple(momenta), use_batch, group
    )


_SYNCHRONISED = (SyncNorm, nn.SyncBatchNorm)


def are_plain(modules: Sequence[nn.Module]) -> bool:
    """Whether the norms may be read in place of being called."""
    return False not in [is_plain_norm(norm) for norm in modules]


@at_compile_time
@lru_cache(MAX_CACHED)
def _ones(channels: int) -> Constant:
    return Constant([[[1.0]] * channels])


def channel_moments(x: Tensor, tap: Stencil | None = None) -> tuple[Tensor, int, Tensor]:
    """`moments` of x itself, (2, 1, C), how many values each is over, and the x to go on with.

    With `tap`, a stencil of one tap, they are of what that reads.
    """
    tap = POINT if tap is None else tap
    statistics, x = moments(x, _ones(x.shape[1]).like(x, real_dtype(x)), None, tap)
    return statistics, x.shape[0] * prod(tap.output_size(x.shape[2:])), x


def fold_for(x: Tensor, norm: Norms, form: str) -> tuple[Results, Tensor]:
    """The scale and shift that one norm gives x, in a fold's form, and the x to go on with."""
    statistics, count, x = channel_moments(x) if norm.use_batch else (None, 0, x)
    return norm.mix(form, x, x.shape[1], None, None, statistics, count), x


def norm_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The (scale, shift) that a batch norm applies in eval mode, in at least fp32."""
    if not are_plain([norm]):
        raise TypeError(
            f"a {type(norm).__name__} with hooks or a forward of its own cannot be folded"
        )
    state = read_norms([norm], running=True)
    assert state is not None
    like = widened(norm.running_mean)
    scale, shift = state.mix(AFFINE, like, like.shape[0])[0].unbind()
    return scale, shift


def normalise(x: Tensor, norm: Norms | None) -> Tensor:
    assert norm is not None
    check_activation("input", x)
    if not norm.suit_kernels(x, POINT):
        return norm.in_pytorch(0, x)
    (scale, shift), x = fold_for(x, norm, STENCIL)
    return depthwise(x, scale, shift, POINT)


def batch_norm(input: Tensor, norm: nn.Module, *, relu: bool = False) -> Tensor:
    """`norm(input)` for a batch norm module and images or clips, then a ReLU if asked."""
    if not are_plain([norm]):
        if not any(hasattr(module, "running_var") for module in norm.modules()):
            raise TypeError(f"norms must be batch norms, not {type(norm).__name__}")
        return norm(input).relu() if relu else norm(input)
    y = normalise(input, read_norms([norm]))
    return y.relu_() if relu else y
