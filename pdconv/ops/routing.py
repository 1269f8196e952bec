"""Runs calls by the route chosen for them, and remembers the routes."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from ..constant import is_constant
from ..kernels.interface import KernelError, Maybe
from ..torch_private import is_zero_tensor, jit_is_tracing
from ..tracing import PLAIN_TYPES, transformed
from . import journal, native
from .backends import get_backend
from .call import Call, Results
from .chain import ABSENT, Chain
from .choice import choose
from .providers import kernels_for, lookup
from .trials import POSTPONED
from .verdicts import Verdict

# Sizes that change with every step must not fill the memory.
MAX_ROUTES = 1024


class Route(NamedTuple):
    verdict: Verdict
    chain: Chain | None  # None for stock


_routes: dict[tuple[Any, ...], Route] = {}
_STEP_BY_STEP = Route(Verdict.stock("not all of the calls run on our kernels"), None)


def run(call: Call) -> Results:
    """The call's results, from whatever the backend in force picks."""
    # Not `is_compiling`, which also holds while another thread compiles.
    if is_dynamo_compiling():
        call.check()
        if not _runs_natively(call, choose(call, _wanted(call))):
            return call.stock()
        return _results(call, native.REGISTERED[call.name].dispatch_forward(call))
    if _thread.rehearsal is not None:
        return _thread.rehearsal.add(call)
    tensors = call.tensors()
    key = _key((call.name, call.constants()), tensors)
    verdict, chain = _routes.get(key) or _remember(key, _route(call, _wanted(call)))
    results = None if chain is None else _replay(chain, tensors, key)
    if results is not None:
        return results
    _note_stock(call, _routes[key].verdict if chain and key in _routes else verdict)
    return call.stock()


def run_together(name: Hashable, inputs: Sequence[Maybe], calls: Callable[[], Maybe]) -> Maybe:
    """`calls()`, as one chain if all the calls that it makes run on our kernels.

    Where no gradient is due, the last may be PyTorch's.

    It is rehearsed once, on empty tensors, for each `name` and description of the `inputs`. So
    it must depend on those alone, and do nothing to a tensor but give it to `run`.
    """
    if is_dynamo_compiling():
        return calls()
    # A tensor that is given twice cannot be told from itself.
    key = _key((name, len(set(map(id, inputs)))), inputs)
    chain = (_routes.get(key) or _rehearse(key, inputs, calls)).chain if key else None
    # An ending leaves no entry of its own in the journal.
    if chain is None or (chain.ending is not None and journal.thread.entries is not None):
        return calls()
    results = _replay(chain, inputs, key)
    return calls() if results is None else results[0]


def pays(call: Call) -> bool:
    """Whether a call like this one beats stock, for callers that have another way altogether.

    Only the tensors' descriptions are read, and all count as needing gradients.
    """
    tensors = call.tensors()
    wanted = tuple([x is not None for x in tensors]) if torch.is_grad_enabled() else ()
    if is_dynamo_compiling():
        return choose(call, wanted).faster
    key = _key((pays, call.name, call.constants()), tensors)
    verdict = (_routes.get(key) or _remember(key, Route(choose(call, wanted), None))).verdict
    if not verdict.faster and _thread.rehearsal is None:
        _note_stock(call, verdict)
    return verdict.faster


def _key(name: Hashable, tensors: Sequence[Any]) -> tuple[Any, ...]:
    """All that checks and choices depend on. It is empty where they must not be remembered."""
    x = tensors[0]
    if (
        type(x) not in PLAIN_TYPES
        or transformed()
        or x.is_sparse
        or jit_is_tracing()
        or is_exporting()
    ):
        return ()
    kernels = lookup(x)
    switches = None
    if not isinstance(kernels, str) and kernels.on_trial:
        switches = (kernels.switches(), torch.are_deterministic_algorithms_enabled())
    key = [name, get_backend(), kernels, switches, torch.is_grad_enabled()]
    for x in tensors:
        if x is None:
            key.append(None)
        elif type(x) is _Parameter or (type(x) is Tensor and not is_zero_tensor(x)):
            key.append((x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg()))
        else:
            return ()
    return tuple(key)


_Parameter = torch.nn.Parameter


def _remember(key: tuple[Any, ...], route: Route) -> Route:
    if key and route.verdict is not POSTPONED:
        if len(_routes) >= MAX_ROUTES:
            _routes.clear()
        _routes[key] = route
    return route


def _wanted(call: Call) -> tuple[bool, ...]:
    """Which tensors need gradients. It is empty where there are none to be had."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([x is not None and x.requires_grad for x in call.tensors()])


def _runs_natively(call: Call, verdict: Verdict) -> bool:
    return verdict.faster or (verdict.right and call.raced_by_caller)


def _results(call: Call, outputs: Sequence[Tensor]) -> Results:
    if call.passes_input:
        return outputs[0], call.first()
    return tuple(outputs[: call.result_count()])


def _route(call: Call, wanted: tuple[bool, ...]) -> Route:
    outputs = call.check()
    verdict = choose(call, wanted)
    if not _runs_natively(call, verdict):
        return Route(verdict, None)
    observed = any(x is not None and native.needs_dispatcher(x) for x in call.tensors())
    kernels = kernels_for(call.first())
    chain = Chain.of(
        call, outputs, kernels, wanted, observed, get_backend() == "auto", verdict.reason
    )
    return Route(verdict, chain)


def _replay(chain: Chain, inputs: Sequence[Any], key: tuple[Any, ...]) -> Results | None:
    """None if it must be done again, as a kernel failed that had passed in another process."""
    listed = journal.thread.entries
    entries = None
    if listed is not None:
        entries = [journal.Entry(link.operator.name, True, link.reason) for link in chain.links]
    results = None
    try:
        results = native.replay(chain, inputs, entries)
    except KernelError as error:
        if not chain.may_fall_back:
            raise
        chain.failure = str(error)
    if chain.failure:
        journal.warn_once(inputs[0].device.type, chain.failure)
        _remember(key, Route(Verdict.stock(chain.failure), None))
    if listed is not None and entries is not None and results is not None:
        listed += entries
    return results


def _note_stock(call: Call, verdict: Verdict) -> None:
    if journal.thread.entries is not None:
        journal.thread.entries.append(journal.Entry(call.name, False, verdict.reason))


class _BrokenChainError(Exception):
    """A rehearsal met a call that cannot be a link."""


class _Rehearsal:
    """Makes a chain of the calls that it is given, and runs none of them."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.chain = Chain(inputs, kernels_for(inputs[0]), False, get_backend() == "auto")
        # By `id`, each tensor and its slot. Holding the tensor keeps its id its own.
        self._known = {id(x): (x, index + 1) for index, x in enumerate(inputs) if x is not None}
        self.last: Maybe = None  # what stands for the ending's result

    def slot_of(self, x: Maybe) -> int:
        if x is None:
            return ABSENT
        if id(x) not in self._known:
            if not is_constant(x):
                raise _BrokenChainError
            self._known[id(x)] = (x, self.chain.add_constant(x))
        return self._known[id(x)][1]

    def add(self, call: Call) -> Results:
        if self.chain.ending is not None:
            raise _BrokenChainError
        slots = [self.slot_of(x) for x in call.tensors()]
        outputs = call.check()
        wanted = _wanted(call)
        verdict = choose(call, wanted)
        # Within a chain, work on weights costs the host too little to lose.
        if not _runs_natively(call, verdict) and not (call.on_weights and verdict.right):
            has_one_result = call.result_count() == 1 and not call.passes_input
            if wanted or not self.chain.links or not has_one_result or verdict is POSTPONED:
                raise _BrokenChainError
            self.chain.end_in_pytorch(call, slots)
            self.last = call.first().new_empty(outputs[0].shape, dtype=outputs[0].dtype)
            return (self.last,)
        result_slots = self.chain.add(call, outputs, slots, wanted, verdict.reason)
        empty = native.allocate(call.first(), self.chain.links[-1].allocations)
        for result in empty[: call.result_count()]:
            result.requires_grad_(True in wanted)
        results = _results(call, empty)
        self._known |= {id(y): (y, slot) for y, slot in zip(results, result_slots, strict=True)}
        return results

    def finish(self, result: Tensor) -> None:
        if self.chain.ending is None:
            self.chain.results = [self.slot_of(result)]
        elif result is not self.last:
            raise _BrokenChainError


class _Thread(threading.local):
    def __init__(self) -> None:
        self.rehearsal: _Rehearsal | None = None


_thread = _Thread()


def _rehearse(key: tuple[Any, ...], inputs: Sequence[Any], calls: Callable[[], Maybe]) -> Route:
    present = [x for x in inputs if x is not None]
    kernels = lookup(inputs[0])
    is_plain = len(set(map(id, present))) == len(present)
    if isinstance(kernels, str) or not is_plain or any(map(native.needs_dispatcher, present)):
        return _remember(key, _STEP_BY_STEP)
    rehearsal = _Rehearsal(inputs)
    _thread.rehearsal = rehearsal
    try:
        result = calls()
        if result is not None:
            rehearsal.finish(result)
            return _remember(key, Route(Verdict(True, True, ""), rehearsal.chain))
    except _BrokenChainError:
        pass
    finally:
        _thread.rehearsal = None
    # While a graph is captured, a kernel may only be waiting for its trial.
    return _STEP_BY_STEP if kernels.capturing() else _remember(key, _STEP_BY_STEP)
