"""Tells whether our kernels give a call's right results and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .call import Call, Results

Runner = Callable[[Call], Results]

# The reference takes this many input values at a time, or one sample, as fp64 is bulky.
_REFERENCE_VALUES = 1 << 21


def fault_of(call: Call, ours: Runner, make_grads: Callable[[Results], list[Tensor]]) -> str | None:
    """What is wrong with the kernels on this made-up call, if anything."""
    if call.on_weights and not _does_as_stock(call, ours):
        return "gave a result that differs from PyTorch's"
    results = ours(call)
    grads = call.trial_grads(make_grads(results))
    found = step(call, results, grads)
    if not all(x.isfinite().all() for x in found):
        return "gave a result that is not finite"
    if not all(map(torch.equal, found, step(call, ours(call), grads))):
        return "gave two results for one input"
    dtype = call.first().dtype
    dtype = results[0].dtype if results[0].dtype.itemsize < dtype.itemsize else dtype
    # Whether or not fp32 products use TF32, they are allowed its precision.
    tolerance = 4 * torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps + 1e-9
    with _ExactConvolutions():
        error = _largest_error(call, grads, found)
    return None if error <= tolerance else f"gave a result that is wrong by {error:.2%}"


def _does_as_stock(call: Call, ours: Runner) -> bool:
    """In what no tolerance would show: the bits of a rounding, and the tensors that it changes."""
    copies = [x if x is None else x.detach().clone() for x in call.tensors()]
    expected = call.of(copies, call.constants()).stock()[0]
    result = ours(call)[0]
    if result.dtype.itemsize == 2 and not torch.equal(result, expected):
        return False
    pairs = zip(call.tensors(), copies, strict=True)
    return all(x is None or y is None or torch.allclose(x, y, atol=1e-5) for x, y in pairs)


class _ExactConvolutions(TorchFunctionMode):
    """The made-up values' sums are exact, but an FFT's noise would tip a ReLU at zero, or a tie."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        y = func(*args, **(kwargs or {}))
        if func is F.conv2d or func is F.conv3d:
            return y + ((y * 2**24).round() / 2**24 - y).detach()
        return y


def step(call: Call, results: Results, grads: Sequence[Tensor]) -> list[Tensor]:
    """The results, and then the gradients."""
    sources = [x for x in call.tensors() if x is not None and x.requires_grad]
    pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
    found: Sequence[Tensor] = ()
    if pairs:
        ends, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
    return [*[y.detach() for y in results], *found]


def _largest_error(call: Call, grads: Sequence[Tensor], ours: Sequence[Tensor]) -> float:
    """Against the reference in fp64, as a share of each tensor's largest value."""
    tensors = call.tensors()
    x = call.first()
    batched = call.activations if call.per_sample else ()
    length = max(1, _REFERENCE_VALUES * len(x) // x.numel())
    batches = [slice(start, start + length) for start in range(0, len(x), length)]
    sources = [index for index, x in enumerate(tensors) if x is not None and x.requires_grad]
    by_sample = [bool(batched)] * len(grads) + [index in batched for index in sources]
    # A parameter's gradient is a sum over the batches, so each batch's share is taken off it.
    left = [None if split else x.double().clone() for x, split in zip(ours, by_sample, strict=True)]
    errors = [0.0] * len(ours)
    for batch in batches if batched else [slice(None)]:
        wide = [
            x if x is None else _in_fp64(x[batch] if index in batched else x)
            for index, x in enumerate(tensors)
        ]
        exact = call.of(wide, call.constants())
        expected = step(exact, exact.reference(), [grad[batch].double() for grad in grads])
        for index, (value, rest) in enumerate(zip(expected, left, strict=True)):
            if rest is None:
                errors[index] = max(errors[index], _largest(ours[index][batch] - value))
            else:
                errors[index] = _largest(rest.sub_(value))
    return max(error / max(_largest(x), 1) for error, x in zip(errors, ours, strict=True))


def _in_fp64(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _largest(x: Tensor) -> float:
    return x.abs().max().nan_to_num(torch.inf).item()
