"""Runs a call on our kernels, with its backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..kernels.interface import KernelError, Kernels, Maybe
from ..torch_private import (
    bare_apply,
    count_dispatch_modes,
    function_mode_is_on,
    has_storage,
    is_zero_tensor,
)
from ..tracing import PLAIN_TYPES, transformed
from .call import Call, Incoming, Output, Results
from .journal import Entry, warn_once
from .layouts import like
from .providers import kernels_for


class Registered(NamedTuple):
    """The ways into an operator, which `registration.register` makes."""

    operator: type[Call]
    apply: Callable[..., Results]  # its `autograd.Function`
    # Through PyTorch's dispatcher, for whoever listens there.
    dispatch_forward: Callable[[Call], Sequence[Tensor]]
    dispatch_backward: Callable[[Call, Sequence[bool], Incoming], Sequence[Tensor]]


REGISTERED: dict[str, Registered] = {}


class Prepared(NamedTuple):
    """What all calls with the same shapes, dtypes and constants share."""

    kernels: Kernels
    outputs: Sequence[Output]
    kinds: list[Any]  # of the saved tensors
    is_empty: bool  # whether there is nothing for a kernel to read or to write
    may_fall_back: bool  # whether PyTorch takes over if a kernel cannot be launched


def prepare(call: Call, may_fall_back: bool = False) -> Prepared:
    outputs = call.check()
    x = first_tensor(call)
    is_empty = x.numel() == 0 or 0 in outputs[0].shape
    return Prepared(kernels_for(x), outputs, _kinds(call.saved()), is_empty, may_fall_back)


def first_tensor(call: Call) -> Tensor:
    x = call.tensors()[0]
    assert x is not None
    return x


def run_natively(
    call: Call,
    tensors: Sequence[Maybe],
    prepared: Prepared,
    training: bool,
    observed: bool = False,
    entry: Entry | None = None,
) -> Results:
    """`tensors` are the call's. The dispatcher costs more than a small kernel, so it is used
    only if the call is `observed`."""
    if training:
        results = REGISTERED[call.name].apply(*tensors, (call, prepared, observed, entry))
        x = tensors[0]
        if call.passes_input and x is not None and not x.requires_grad:
            return results[0], x
        return results
    return results_of(call, _forward(call, tensors[0], prepared, observed, entry))


def results_of(call: Call, outputs: Sequence[Tensor]) -> Results:
    if call.passes_input:
        return outputs[0], first_tensor(call)
    return tuple(outputs[: call.result_count()])


def allocate(outputs: Sequence[Output], device: torch.device) -> list[Tensor]:
    return [
        torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        for shape, dtype, layout in outputs
    ]


def forward(call: Call, prepared: Prepared) -> Sequence[Tensor]:
    return _forward(call, first_tensor(call), prepared, False, None)


def _forward(
    call: Call, x: Any, prepared: Prepared, observed: bool, entry: Entry | None
) -> Sequence[Tensor]:
    if observed:
        return REGISTERED[call.name].dispatch_forward(call)
    outputs = allocate(prepared.outputs, x.device)
    if prepared.is_empty:
        with torch.no_grad():
            outputs[0].copy_(call.reference()[0])
        return outputs
    path = call.forward(prepared.kernels, outputs)
    if entry is not None:
        entry.forward = path
    return outputs


def allocate_grads(wanted: Sequence[bool], tensors: Sequence[Maybe]) -> list[Maybe]:
    return [like(x) if want and x is not None else None for want, x in zip(wanted, tensors)]  # noqa: B905


def backward(call: Call, prepared: Prepared, incoming: Incoming, grads: Sequence[Maybe]) -> str:
    if not prepared.is_empty:
        return call.backward(prepared.kernels, incoming, grads)
    for grad in grads:
        if grad is not None:
            grad.zero_()
    return ""


def make_apply(name: str) -> Callable[..., Results]:
    """Each operator has a Function of its own, so that profiles and errors name it."""
    methods = {"forward": staticmethod(_forward_and_save), "backward": staticmethod(differentiate)}
    return bare_apply(type(f"pdconv_{name}", (torch.autograd.Function,), methods))


def _forward_and_save(ctx: Any, *arguments: Any) -> Results:
    call, prepared, observed, entry = arguments[-1]
    outputs = _forward(call, arguments[0], prepared, observed, entry)
    save(ctx, call, prepared, outputs, entry)
    if call.passes_input:
        ctx.set_materialize_grads(False)
    return results_of(call, outputs)


def save(
    ctx: Any, call: Call, prepared: Prepared, outputs: Sequence[Tensor], entry: Entry | None
) -> None:
    kept = call.kept()
    ctx.save_for_backward(None if kept is None else outputs[kept], *call.saved())
    ctx.rest = (type(call), call.constants(), prepared, call.added(), entry)


def differentiate(ctx: Any, grad: Maybe, second: Maybe = None) -> tuple[Maybe, ...]:
    """A gradient or None for each tensor, and a last None."""
    kept, *tensors = ctx.saved_tensors
    operator, constants, prepared, added, entry = ctx.rest
    if _kinds(tensors) != prepared.kinds:  # the kernels would read and write out of bounds
        raise RuntimeError(
            f"a tensor of {operator.name} changed its shape, dtype or device between the forward "
            f"and the backward: from {prepared.kinds} to {_kinds(tensors)}"
        )
    if grad is None:
        return (second, *[None] * len(tensors))
    call: Call = operator.of(tensors, constants)
    wanted = ctx.needs_input_grad
    incoming = Incoming(grad, second, kept)
    if torch.is_grad_enabled() or transformed() or not has_storage(grad):
        grads = _reference_backward(call, wanted, incoming)
    elif is_observed((grad, second, *tensors)):
        asked = [want and x is not None for want, x in zip(wanted, tensors, strict=False)]
        found = iter(REGISTERED[call.name].dispatch_backward(call, asked, incoming))
        grads = [next(found) if want else None for want in asked]
    else:
        grads = allocate_grads(wanted, tensors)
        try:
            path = backward(call, prepared, incoming, grads)
        except KernelError as error:
            if not prepared.may_fall_back:
                raise
            warn_once(grad.device.type, str(error))
            path = "PyTorch"
            grads = _reference_backward(call, wanted, incoming)
        if entry is not None:
            entry.backward = path
    if added is not None and wanted[added]:
        grads[added] = grad
    return (*grads, None)


def _reference_backward(call: Call, wanted: Sequence[bool], incoming: Incoming) -> list[Maybe]:
    grad, second, kept = incoming
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Aliases keep the partial derivatives apart where one input was computed from another.
        aliases = [None if x is None else x.view_as(x) for x in call.tensors()]
        results = call.of(aliases, call.constants()).reference(kept)
    sources = {i: x for i, x in enumerate(aliases) if x is not None and wanted[i]}
    given = zip(results, (grad, second), strict=False)
    pairs = [(y, dy) for y, dy in given if dy is not None and y.requires_grad]
    found: dict[int, Maybe] = {}
    if sources and pairs:
        ends, seeds = zip(*pairs, strict=True)
        grads = torch.autograd.grad(
            ends, list(sources.values()), seeds, create_graph=create_graph, allow_unused=True
        )
        found = dict(zip(sources, grads, strict=True))
    return [found.get(i) for i in range(len(aliases))]


def _kinds(tensors: Sequence[Maybe]) -> list[Any]:
    """What `module.to()` or an assignment to `.data` can change without autograd's noticing."""
    return [(x.shape, x.dtype, x.device) for x in tensors if x is not None]


def is_observed(tensors: Sequence[Maybe]) -> bool:
    """Whether a mode or a tensor expects the call to pass through the dispatcher."""
    for x in tensors:
        # Lazily negated tensors, and autograd's zeros, do not hold their values in memory.
        if x is not None and (
            x.is_neg()
            or (type(x) is not Parameter and (type(x) not in PLAIN_TYPES or is_zero_tensor(x)))
        ):
            return True
    return count_dispatch_modes() > 0 or function_mode_is_on()
