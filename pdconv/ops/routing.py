"""Chooses between our kernels and stock PyTorch, and runs the choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..kernels import REGISTRY
from ..kernels.interface import KernelError, Kernels, Maybe
from ..torch_private import jit_is_tracing
from ..tracing import PLAIN_TYPES, at_compile_time, exporting, present_shape, transformed
from . import journal, native, trials
from .backends import get_backend
from .call import Call, Results
from .layouts import layout_of
from .providers import lookup
from .registration import decoded, encoded
from .verdicts import Verdict

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Sizes that change with every step must not fill the memory.
MAX_ROUTES = 4096


class Route(NamedTuple):
    verdict: Verdict
    prepared: native.Prepared | None  # None for stock


_routes: dict[tuple[Any, ...], Route] = {}


def run(call: Call) -> Results:
    """The call's results, from whatever the backend in force picks."""
    tensors = call.tensors()
    wanted = _wanted(tensors)
    if is_compiling():
        call.check()
        if not _runs_natively(call, _decide(call, wanted)):
            return call.stock()
        return native.results_of(call, native.REGISTERED[call.name].dispatch_forward(call))
    observed = native.is_observed(tensors)
    key = _key(call, tensors, wanted, observed)
    verdict, prepared = _routes.get(key) or _route(call, wanted, key)
    entry = None
    if journal.thread.entries is not None:
        entry = journal.Entry(call.name, prepared is not None, verdict.reason)
        journal.thread.entries.append(entry)
    if prepared is None:
        return call.stock()
    try:
        return native.run_natively(call, tensors, prepared, True in wanted, observed, entry)
    except KernelError as error:
        # What passed its trial in another process may fail to compile in this one.
        if not prepared.may_fall_back:
            raise
        journal.warn_once(native.first_tensor(call).device.type, str(error))
        if key:
            _routes[key] = Route(Verdict.stock(str(error)), None)
        if entry is not None:
            entry.native = False
            entry.reason = str(error)
        return call.stock()


def pays(call: Call) -> bool:
    """Whether a call like this one beats stock, for callers that have another way altogether.

    Only the tensors' descriptions are read, and all count as needing gradients.
    """
    tensors = call.tensors()
    wanted = tuple([x is not None for x in tensors]) if torch.is_grad_enabled() else ()
    if is_compiling():
        return _decide(call, wanted).faster
    key = _key(call, tensors, wanted, native.is_observed(tensors))
    verdict = (_routes.get(key) or _route(call, wanted, key)).verdict
    if not verdict.faster and journal.thread.entries is not None:
        journal.thread.entries.append(journal.Entry(call.name, False, verdict.reason))
    return verdict.faster


def _wanted(tensors: Sequence[Maybe]) -> tuple[bool, ...]:
    """Which tensors need gradients. It is empty where there are none to be had."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([x is not None and x.requires_grad for x in tensors])


def _key(
    call: Call, tensors: Sequence[Any], wanted: tuple[bool, ...], observed: bool
) -> tuple[Any, ...]:
    """All that the check and the choice depend on. It is empty where they must not be kept."""
    if transformed() or jit_is_tracing():
        return ()
    if observed and any(x is not None and type(x) not in PLAIN_TYPES for x in tensors):
        return ()
    x = tensors[0]
    kernels = lookup(x)
    switches = None
    if not isinstance(kernels, str) and kernels.on_trial:
        switches = (kernels.switches(), torch.are_deterministic_algorithms_enabled())
    kinds = [x if x is None else (x.shape, x.dtype, x.device) for x in tensors]
    settings = (call.name, get_backend(), kernels, switches, call.constants())
    return (settings, wanted, x.stride(), *kinds)


def _route(call: Call, wanted: tuple[bool, ...], key: tuple[Any, ...]) -> Route:
    call.check()
    verdict = _decide(call, wanted)
    may_fall_back = get_backend() == "auto"
    prepared = native.prepare(call, may_fall_back) if _runs_natively(call, verdict) else None
    route = Route(verdict, prepared)
    if key and verdict is not trials.POSTPONED:
        if len(_routes) >= MAX_ROUTES:
            _routes.clear()
        _routes[key] = route
    return route


def _runs_natively(call: Call, verdict: Verdict) -> bool:
    return verdict.faster or (verdict.right and call.raced_by_caller)


def _decide(call: Call, wanted: tuple[bool, ...]) -> Verdict:
    backend = get_backend()
    if backend == "reference":
        return Verdict.stock('the backend is "reference"')
    x = native.first_tensor(call)
    kernels = lookup(x)
    refusal = _refusal(call, kernels, x, True in wanted)
    if refusal and backend == "native" and not call.on_weights:
        raise RuntimeError(f"no native {call.name} kernel applies: {refusal}")
    if refusal or isinstance(kernels, str):
        return Verdict.stock(str(refusal))
    if backend == "native":
        return Verdict(True, True, 'the backend is "native"')
    if kernels.on_trial and x.numel() > 0:
        tensors = [
            x if x is None else (present_shape(x), x.dtype, layout_of(x)) for x in call.tensors()
        ]
        constants = encoded(call.constants())
        return _tried(call.name, tuple(tensors), constants, wanted, x.device)
    if call.beats_vendor(kernels):
        return Verdict(True, True, "ours is the faster by this device's fixed rules")
    return Verdict.stock("PyTorch's is the faster by this device's fixed rules")


def _refusal(call: Call, kernels: Kernels | str, x: Tensor, training: bool) -> str | None:
    if transformed():
        return "torch.func and forward-mode differentiation run on plain PyTorch"
    if exporting() or torch.jit.is_tracing():
        return "exported and traced graphs hold only stock operators"
    lack = kernels if isinstance(kernels, str) else kernels.lack(call.name)
    if lack or isinstance(kernels, str):
        if x.device.type in REGISTRY:
            _warn_once(x.device.type, str(lack))
        return lack
    if x.dtype not in DTYPES:
        return f"the kernels do not take {x.dtype}"
    return call.refusal(kernels) or kernels.refusal(call.name, x, training)


_warn_once = at_compile_time(journal.warn_once)


@at_compile_time
def _tried(
    name: str,
    tensors: Sequence[trials.Description | None],
    constants: Sequence[Any],
    wanted: Sequence[bool],
    device: torch.device,
) -> Verdict:
    operator = native.REGISTERED[name].operator
    constants = decoded(operator, constants)
    return trials.verdict_on(trials.Trial(operator, tensors, constants, wanted, device))
