"""Pools batch statistics over the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def several_ranks(process_group: Any) -> Any:
    """The group, or the default one for None, if it has other ranks to pool with."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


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


def pool_over_ranks(batch: Tensor, count: int, group: Any) -> tuple[Tensor, Tensor]:
    """The statistics (2, B, C) of all ranks' batches together, and their count of values (1)."""
    # In fp64 a large mean's square leaves the variance its digits.
    mean, variance = batch.double().unbind()
    local = torch.stack((mean, variance + mean.square(), torch.ones_like(mean))) * count
    sums, squares, counts = _SumOverRanks.apply(local, group).unbind()
    total = counts.detach().clamp_min(1)
    mean = sums / total
    variance = (squares / total - mean.square()).clamp_min(0)
    return torch.stack((mean, variance)).to(batch.dtype), counts.detach()[0, :1].to(batch.dtype)
