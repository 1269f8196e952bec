"""Replays a chain on our kernels, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import KernelError, Kernels, Maybe
from ..torch_private import (
    add_all,
    bare_apply,
    count_dispatch_modes,
    function_mode_is_on,
    has_storage,
    is_zero_tensor,
)
from ..tracing import PLAIN_TYPES, transformed
from .call import Call, Incoming, Results
from .chain import ABSENT, Allocation, Chain, Link
from .journal import Entry, warn_once


class Registered(NamedTuple):
    """The ways into an operator, which `registration.register` makes."""

    operator: type[Call]
    apply: Callable[..., Results]  # the `autograd.Function` of the chains that end in it
    # Through PyTorch's dispatcher, for whoever listens there.
    dispatch_forward: Callable[[Call], Sequence[Tensor]]
    dispatch_backward: Callable[[Call, Sequence[bool], Incoming], Sequence[Tensor]]


REGISTERED: dict[str, Registered] = {}
# What `pdconv.explain` is told of each link.
Entries = Sequence[Entry] | None


def replay(chain: Chain, inputs: Sequence[Maybe], entries: Entries = None) -> Results:
    if not chain.trains:
        slots = _forward(chain, inputs, entries)
        if chain.ending is not None:
            operator, constants, tensors = chain.ending
            return operator.of(tensors(slots), constants).stock()
        return tuple([slots[slot] for slot in chain.results])
    last = chain.links[-1].operator
    results = REGISTERED[last.name].apply(*inputs, (chain, entries))
    x = inputs[0]
    if last.passes_input and x is not None and not x.requires_grad:
        return results[0], x
    return results


def allocate(like: Tensor, allocations: Sequence[Allocation]) -> list[Tensor]:
    new = like.new_empty_strided
    return [new(shape, strides, dtype=dtype) for shape, strides, dtype in allocations]


def forward(call: Call, kernels: Kernels, outputs: Sequence[Tensor], is_empty: bool) -> str:
    if not is_empty:
        return call.forward(kernels, outputs)
    with torch.no_grad():
        outputs[0].copy_(call.reference()[0])
    return ""


def backward(
    call: Call, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe], is_empty: bool
) -> str:
    if not is_empty:
        return call.backward(kernels, incoming, grads)
    for grad in grads:
        if grad is not None:
            grad.zero_()
    return ""


def _forward(chain: Chain, inputs: Sequence[Any], entries: Entries) -> list[Any]:
    """Returns the slots. The dispatcher costs more than a small kernel, so it is mostly skipped."""
    slots = chain.blank.copy()
    slots[chain.inputs] = inputs
    observed = chain.observed or count_dispatch_modes() or function_mode_is_on()
    for index, link in enumerate(chain.links):
        call = link.operator.of(link.tensors(slots), link.constants)
        if observed:
            slots[link.outputs] = REGISTERED[call.name].dispatch_forward(call)
            continue
        outputs = allocate(inputs[0], link.allocations)
        slots[link.outputs] = outputs
        try:
            path = forward(call, chain.kernels, outputs, link.is_empty)
        except KernelError as error:
            # PyTorch finishes the chain, since starting again would move running statistics twice.
            if not chain.may_fall_back or index == 0 or link is not chain.links[-1]:
                raise
            chain.failure = str(error)
            with torch.no_grad():
                outputs[0].copy_(call.reference()[0])
            path = "PyTorch"
        if entries:
            entries[index].forward = path
    return slots


def make_apply(name: str) -> Callable[..., Results]:
    """Each operator has a Function of its own, so that profiles and errors name it."""
    methods = {"forward": staticmethod(_forward_and_save), "backward": staticmethod(differentiate)}
    return bare_apply(type(f"pdconv_{name}", (torch.autograd.Function,), methods))


def _forward_and_save(ctx: Any, *arguments: Any) -> Results:
    chain, entries = arguments[-1]
    slots = _forward(chain, arguments[:-1], entries)
    save(ctx, chain, slots, entries)
    if chain.links[-1].operator.passes_input:
        ctx.set_materialize_grads(False)
    return tuple([slots[slot] for slot in chain.results])


def save(ctx: Any, chain: Chain, slots: Sequence[Maybe], entries: Entries) -> None:
    ctx.save_for_backward(*[slots[slot] for slot in chain.saved])
    ctx.rest = (chain, entries)


def differentiate(ctx: Any, *given: Maybe) -> tuple[Maybe, ...]:
    """From the results' gradients, a gradient or None for each input, and a last None."""
    chain, entries = ctx.rest
    saved = ctx.saved_tensors
    # `module.to()`, or an assignment to `.data`, can change these without autograd's noticing.
    kinds = [(x.shape, x.dtype, x.get_device()) for x in saved]
    if kinds != chain.kinds:  # the kernels would read and write out of bounds
        raise RuntimeError(
            f"a tensor of {chain.links[-1].operator.name} changed its shape, dtype or device "
            f"between the forward and the backward: from {chain.kinds} to {kinds}"
        )
    slots = chain.blank.copy()
    for slot, x in zip(chain.saved, saved):  # noqa: B905
        slots[slot] = x
    in_pytorch = torch.is_grad_enabled() or transformed() or bool(chain.failure)
    observed = chain.observed or count_dispatch_modes() > 0 or function_mode_is_on()
    grads: list[Maybe] = [None] * len(slots)
    for slot, grad in zip(chain.results, given):  # noqa: B905
        if grad is not None:
            grads[slot] = grad
            in_pytorch = in_pytorch or not has_storage(grad)
            observed = observed or needs_dispatcher(grad)
    if not in_pytorch:
        try:
            return (*_backward(chain, slots, grads, observed, entries), None)
        except KernelError as error:
            if not chain.may_fall_back:
                raise
            warn_once(saved[0].device.type, str(error))
    return (*_reference_backward(chain, slots, given, ctx.needs_input_grad), None)


def _backward(
    chain: Chain, slots: list[Maybe], grads: list[Maybe], observed: bool, entries: Entries
) -> list[Maybe]:
    index = len(chain.links)
    for link in reversed(chain.links):
        index -= 1
        grad = grads[link.result]
        if grad is None:
            continue
        grads[link.result] = None
        if link.wanted:
            call = link.operator.of(link.saved(slots), link.constants)
            incoming = Incoming(grad, grads[link.second], slots[link.kept])
            grads[link.second] = None  # a passed input's becomes part of what is found here
            if observed:
                found = _dispatch_backward(call, link, incoming)
            else:
                found = allocate(grad, link.grad_allocations)
                placed = link.placed([None, *found])
                path = backward(call, chain.kernels, incoming, placed, link.is_empty)
                if entries:
                    entries[index].backward = path
            _accumulate(grads, link, found)
        if link.added != ABSENT:
            earlier = grads[link.added]
            grads[link.added] = grad if earlier is None else earlier + grad
    return grads[chain.inputs]


def _dispatch_backward(call: Call, link: Link, incoming: Incoming) -> Sequence[Tensor]:
    wanted = link.placed([False, *[True] * len(link.wanted)])
    return REGISTERED[call.name].dispatch_backward(call, wanted, incoming)


def _accumulate(grads: list[Maybe], link: Link, found: Sequence[Tensor]) -> None:
    """Adds to what was just found, since an earlier gradient may be autograd's own."""
    sums = []
    terms = []
    for slot, fresh in zip(link.wanted, found):  # noqa: B905
        earlier = grads[slot]
        grads[slot] = fresh
        if earlier is not None:
            sums.append(fresh)
            terms.append(earlier)
    if sums:
        add_all(sums, terms)


def _reference_backward(
    chain: Chain, saved: Sequence[Maybe], given: Sequence[Maybe], wanted: Sequence[bool]
) -> list[Maybe]:
    """Repeats the forward in PyTorch, and differentiates that."""
    create_graph = torch.is_grad_enabled()
    device = next(x for x in saved if x is not None).device
    slots: list[Any] = chain.blank.copy()
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        # Aliases keep the partial derivatives apart where one input was computed from another.
        inputs = [None if x is None else x.view_as(x) for x in saved[chain.inputs]]
        slots[chain.inputs] = inputs
        for link in chain.links:
            if link.wanted or link.added != ABSENT:
                call = link.operator.of(link.tensors(slots), link.constants)
                results: Sequence[Maybe] = call.reference(saved[link.kept])
            else:  # it needs no gradient, so it saved nothing but what later links read
                results = (saved[link.result], saved[link.second])
            slots[link.result] = results[0]
            if link.second != ABSENT and not link.operator.passes_input:
                slots[link.second] = results[1]
    ends = [slots[slot] for slot in chain.results]
    pairs = [(y, grad) for y, grad in zip(ends, given, strict=False) if grad is not None]
    pairs = [(y, grad) for y, grad in pairs if y.requires_grad]
    sources = {i: x for i, x in enumerate(inputs) if x is not None and wanted[i]}
    found: dict[int, Maybe] = {}
    if sources and pairs:
        ys, seeds = zip(*pairs, strict=True)
        grads = torch.autograd.grad(
            ys, list(sources.values()), seeds, create_graph=create_graph, allow_unused=True
        )
        found = dict(zip(sources, grads, strict=True))
    added = chain.links[-1].added
    if added != ABSENT and slots[added] is None:
        found[added - chain.inputs.start] = given[0]
    return [found.get(i) for i in range(len(inputs))]


def needs_dispatcher(x: Tensor) -> bool:
    """Subclasses do. So do lazily negated tensors and autograd's zeros, which are not in memory."""
    return type(x) not in PLAIN_TYPES or x.is_neg() or is_zero_tensor(x)
