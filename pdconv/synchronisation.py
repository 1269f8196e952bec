"""Makes a model's batch norms pool their statistics over several ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .dcr.norms import Norms, SyncNorm, normalise
from .dcr.ranks import several_ranks
from .torch_private import BatchNorm, own_modules


def synchronize_norms(model: nn.Module, process_group: Any = None) -> nn.Module:
    """Makes every batch norm in `model` pool its statistics over the group's ranks.

    Like `nn.SyncBatchNorm.convert_sync_batchnorm`, which pdconv's layers also honour, it changes
    the model in place and keeps its parameters. Unlike it, it also works on the CPU, and a subclass
    keeps whatever else its `forward` does.
    """
    if type(model) in (nn.BatchNorm2d, nn.BatchNorm3d, SyncNorm):
        synchronised = SyncNorm(1)
        synchronised.__dict__.update(model.__dict__, process_group=process_group)
        return synchronised
    if isinstance(model, BatchNorm) and not isinstance(model, nn.SyncBatchNorm):
        model.forward = partial(_pooled_forward, model)
        model.process_group = process_group
    for name, child in own_modules(model).items():
        if child is not None:
            setattr(model, name, synchronize_norms(child, process_group))
    return model


def without_pdconv(norm: nn.Module) -> nn.Module:
    """A synchronised norm as one that needs no pdconv, and in eval mode does the same."""
    if type(norm) is SyncNorm:
        stock = nn.SyncBatchNorm(1)
        vars(stock).update(vars(norm))
        return stock
    if getattr(vars(norm).get("forward"), "func", None) is _pooled_forward:
        del norm.forward, norm.process_group
    return norm


def _pooled_forward(norm: Any, *args: Any, **kwargs: Any) -> Any:
    group = several_ranks(norm.process_group) if norm.training else None
    if group is None:
        return type(norm).forward(norm, *args, **kwargs)
    with _Pooling(group) as pooling:
        result = type(norm).forward(norm, *args, **kwargs)
    if not pooling.seen:
        raise TypeError(
            f"a {type(norm).__name__} cannot be synchronised, as its forward does not call "
            "torch.nn.functional.batch_norm. If it is frozen, call eval() on it"
        )
    return result


class _Pooling(TorchFunctionMode):
    """Within it, `F.batch_norm` pools a batch's statistics."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group = group
        self.seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        self.seen = True
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        # The module has counted this batch already.
        steps = None if running_mean is None else input.new_zeros((), dtype=torch.int64)
        held = ([weight], [bias], [running_mean], [running_var], [steps])
        norm = Norms(*held, 0, (eps,), (momentum,), True, self.group)
        missing_axes = (1,) * max(4 - input.dim(), 0)
        return normalise(input.reshape(*input.shape, *missing_axes), norm).view_as(input)
