"""Batch norm as a per-channel scale and shift, from statistics that our kernels gather."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from .held import check_held, refresh_weights
from .ops.checks import check_activation, no_autocast, real_dtype, widened
from .ops.depthwise import depthwise
from .ops.moments import moments
from .stencil import POINT

# Any module with a batch norm's attributes will do, such as torchvision's FrozenBatchNorm2d.
Norm = Any


class SyncNorm(_BatchNorm):
    """`nn.SyncBatchNorm` for images and clips on any device."""

    process_group: Any = None

    def forward(self, input: Tensor) -> Tensor:
        return batch_norm(input, self)


_PLAIN_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncNorm.forward)


def uses_batch(norm: Norm) -> bool:
    if isinstance(norm, _BatchNorm):
        return norm.training or norm.running_mean is None
    if getattr(norm, "running_var", None) is None:
        raise TypeError(f"norms must be batch norms, not {type(norm).__name__}")
    return False


def norm_affine(norm: Norm) -> tuple[Tensor, Tensor]:
    """The (scale, shift) that a batch norm applies in eval mode, in at least fp32."""
    scale, shift = scale_and_shift([norm], running_moments([norm]))
    return scale[0], shift[0]


def running_moments(norms: Sequence[Norm]) -> Tensor:
    """(2, B, C), as `moments` gives."""
    if any(norm.running_mean is None for norm in norms):
        raise ValueError("a batch norm with track_running_stats=False cannot be folded")
    rows = [norm.running_mean for norm in norms] + [norm.running_var for norm in norms]
    with no_autocast(rows[0]):
        return widened(torch.stack(rows)).unflatten(0, (2, -1))


def scale_and_shift(norms: Sequence[Norm], statistics: Tensor) -> tuple[Tensor, Tensor]:
    """Each (B, C), for B norms that normalise by `statistics` (2, B, C)."""
    for norm in norms:
        if isinstance(norm, (_BatchNorm, _InstanceNorm)):
            check_held("a norm", norm, *_PLAIN_FORWARDS)
    refresh_weights(*norms)
    mean, variance = statistics.unbind()
    if all(norm.eps == norms[0].eps for norm in norms):
        scale = (variance + norms[0].eps).rsqrt()
    else:
        scale = torch.stack([variance[b] + norm.eps for b, norm in enumerate(norms)]).rsqrt()
    scale = scale * _stacked([norm.weight for norm in norms], 1.0, mean)
    return scale, _stacked([norm.bias for norm in norms], 0.0, mean) - mean * scale


def _stacked(rows: Sequence[Tensor | None], default: float, like: Tensor) -> Tensor:
    with no_autocast(like):
        stacked = torch.stack([torch.full_like(like[0], default) if r is None else r for r in rows])
    _check_fits(stacked, like)
    return stacked.to(like.dtype)


def _check_fits(values: Tensor, statistics: Tensor) -> None:
    if values.shape[-1] != statistics.shape[-1] or values.device != statistics.device:
        raise ValueError(
            f"the norm has {values.shape[-1]} channels on {values.device}, "
            f"but its input has {statistics.shape[-1]} on {statistics.device}"
        )


def track(norms: Sequence[Norm], batch: Tensor, count: int) -> Tensor:
    """The statistics to normalise by, given a batch's (2, B, C) over `count` values a channel.

    Pools them over ranks where the norms are synchronised, and moves the running statistics.
    """
    for norm in norms:
        if norm.running_mean is not None:
            _check_fits(norm.running_mean, batch)
    group = _synchronised_group(norms)
    if group is not None:
        batch, total = _pool_over_ranks(batch, count, group)
        correction: Any = total / (total - 1).clamp_min(1)
    elif count == 1:
        raise ValueError("batch norm needs more than one value per channel of input when training")
    else:
        correction = count / (count - 1)
    with torch.no_grad():
        means, variances = batch[0], batch[1] * correction
        for b, norm in enumerate(norms):
            if uses_batch(norm) and norm.training and norm.track_running_stats:
                norm.num_batches_tracked.add_(1)
                if group is not None or count > 0:
                    _move(norm, norm.running_mean, means[b])
                    _move(norm, norm.running_var, variances[b])
    if all(uses_batch(norm) for norm in norms):
        return batch
    chosen = [
        batch[:, b] if uses_batch(norm) else running_moments([norm])[:, 0].to(batch.dtype)
        for b, norm in enumerate(norms)
    ]
    return torch.stack(chosen, 1)


def _move(norm: Norm, running: Tensor, value: Tensor) -> None:
    momentum = norm.momentum
    if momentum is None:
        momentum = norm.num_batches_tracked.to(running.dtype).reciprocal()
    running.lerp_(value.to(running.dtype), momentum)


def _synchronised_group(norms: Sequence[Norm]) -> Any:
    for norm in norms:
        synchronised = isinstance(norm, (SyncNorm, nn.SyncBatchNorm)) and norm.training
        if synchronised and dist.is_available() and dist.is_initialized():
            group = norm.process_group or dist.group.WORLD
            return group if dist.get_world_size(group) > 1 else None
    return None


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def _pool_over_ranks(batch: Tensor, count: int, group: Any) -> tuple[Tensor, Tensor]:
    # In fp64 a large mean's square leaves the variance its digits.
    mean, variance = batch.double().unbind()
    local = torch.stack((mean, variance + mean.square(), torch.ones_like(mean))) * count
    sums, squares, total = _SumOverRanks.apply(local, group).unbind()
    total = total.detach().clamp_min(1)
    mean = sums / total
    variance = (squares / total - mean.square()).clamp_min(0)
    return torch.stack((mean, variance)).to(batch.dtype), total.to(batch.dtype)


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """`moments` of x itself: (2, 1, C), and the x to go on with."""
    ones = torch.ones(1, x.shape[1], 1, dtype=real_dtype(x), device=x.device)
    return moments(x, ones, None, POINT)


def input_affine(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """The (scale, shift), each (1, C), that `norm` gives x, and the x to go on with."""
    if uses_batch(norm):
        batch, x = channel_moments(x)
        statistics = track([norm], batch, x.numel() // x.shape[1])
    else:
        statistics = running_moments([norm])
    return (*scale_and_shift([norm], statistics), x)


def batch_norm(input: Tensor, norm: nn.Module, *, relu: bool = False) -> Tensor:
    """`norm(input)` for a batch norm module and images or clips, then a ReLU if asked."""
    check_activation("input", input)
    scale, shift, x = input_affine(input, norm)
    y = depthwise(x, scale.view(-1, 1), shift.view(-1), POINT)
    return y.relu_() if relu else y


def synchronize_norms(model: nn.Module, process_group: Any = None) -> nn.Module:
    """Makes every 2D and 3D batch norm in `model` pool its statistics over the group's ranks.

    Like `nn.SyncBatchNorm.convert_sync_batchnorm`, which pdconv's layers also honour, it changes
    the model in place and keeps its parameters. Unlike it, it also works on the CPU.
    """
    if type(model) in (nn.BatchNorm2d, nn.BatchNorm3d, SyncNorm):
        synchronised = SyncNorm(1)
        synchronised.__dict__.update(model.__dict__, process_group=process_group)
        return synchronised
    for name, child in model._modules.items():
        if child is not None:
            setattr(model, name, synchronize_norms(child, process_group))
    return model
