"""Makes a kernel earn the default on the user's own machine: it must be right, and it must win.

A kernel whose machine code has a known race refuses to launch, and so fails its trial.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from math import prod
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import KernelError, Kernels, Maybe
from . import native, verdicts
from .backends import backend
from .call import Call, Results
from .chain import Chain
from .journal import warn_once
from .providers import kernels_for
from .verdicts import Verdict

# A tensor's shape, dtype and layout.
Description = tuple[Sequence[int], torch.dtype, torch.memory_format]

POSTPONED = Verdict.stock("a kernel cannot be tried while a graph is captured: warm up first")
# Ours must take no more than this share of stock's time, which is beyond the timings' noise.
_MARGIN = 0.95
_ROUNDS = 5
_ROUND_SECONDS = 0.002
_MOST_STEPS_IN_A_ROUND = 10
# How much waiting for trials goes unexplained.
_PATIENCE_SECONDS = 2.0
# The reference takes this many input values at a time, or one sample, as fp64 is bulky.
_REFERENCE_VALUES = 1 << 21


class Trial(NamedTuple):
    operator: type[Call]
    tensors: Sequence[Description | None]
    constants: Sequence[Any]
    wanted: Sequence[bool]  # which tensors need gradients; empty for none
    device: torch.device


class _Process:
    def __init__(self) -> None:
        # They never change, or a checkpoint's recomputation could save other tensors.
        self.verdicts: dict[tuple[Kernels, torch.device, str], Verdict] = {}
        self.patience = _PATIENCE_SECONDS
        self.turn = threading.Lock()  # trials that ran together would spoil each other's timings


_process = _Process()
_thread = threading.local()


def verdict_on(trial: Trial) -> Verdict:
    """The verdict on the class of call that `trial` belongs to, which is tried if it is new."""
    kernels = kernels_for(torch.empty(0, device=trial.device))
    call_class = _class_of(trial, kernels)
    key = (kernels, trial.device, call_class)
    if key not in _process.verdicts:
        may_try = not kernels.capturing()
        found = _apart(lambda: _stored_or_tried(trial, kernels, call_class, may_try))
        if found is POSTPONED:
            return found
        _process.verdicts.setdefault(key, found)
    verdict = _process.verdicts[key]
    if not verdict.right and not getattr(_thread, "in_trial", False):
        warn_once(trial.device.type, verdict.reason)
    return verdict


def _class_of(trial: Trial, kernels: Kernels) -> str:
    """Activations count by their channels, and by their size to within a factor of four."""
    tensors: list[Any] = list(trial.tensors)
    for index in trial.operator.activations:
        if tensors[index] is not None:
            shape, *rest = tensors[index]
            size = (prod(shape) // shape[1]).bit_length() // 2
            tensors[index] = (f"{len(shape)} axes, {shape[1]} channels, size {size}", *rest)
    settings = trial.operator.settings(trial.constants)
    wanted = [index for index, want in enumerate(trial.wanted) if want]
    switches = (kernels.switches(), torch.are_deterministic_algorithms_enabled())
    return repr((trial.operator.name, tensors, settings, wanted, switches))


def _apart(work: Callable[[], Verdict]) -> Verdict:
    """Runs `work` on a new thread, out of reach of the caller's autocast, modes and hooks."""
    if getattr(_thread, "in_trial", False):  # stock's form of a block tries its parts
        return work()

    def isolated() -> Verdict:
        _thread.in_trial = True
        # Autograd's own thread for the device may be the caller, and so be waiting for us.
        with _process.turn, backend("auto"), torch.autograd.set_multithreading_enabled(False):
            return work()

    start = perf_counter()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(isolated)
        if _process.patience > 0 and wait([future], _process.patience).not_done:
            _process.patience = 0
            logging.getLogger("pdconv").warning(
                "pdconv is compiling its GPU kernels, verifying them and racing them against "
                "PyTorch's. This machine does so once for each kind of layer."
            )
        verdict = future.result()
    if _process.patience > 0:
        _process.patience = max(_process.patience - (perf_counter() - start), 1e-9)
    return verdict


def _stored_or_tried(trial: Trial, kernels: Kernels, call_class: str, may_try: bool) -> Verdict:
    try:
        machine = kernels.identity(trial.device)
        verdict = verdicts.load(machine, call_class)
        if verdict is None and may_try:
            with torch.cuda.device(trial.device) if trial.device.type == "cuda" else nullcontext():
                tried = _try(trial, kernels)
            # Another rank may have finished first, and later runs will follow its verdict.
            verdict = verdicts.load(machine, call_class) or tried
            verdicts.store(machine, call_class, verdict)
    # A failure is not stored, so that its cure takes effect at once.
    except KernelError as error:
        return Verdict.stock(str(error))
    except torch.OutOfMemoryError:
        return Verdict.stock("a kernel's trial ran out of memory: run once with more of it free")
    except Exception as error:
        return Verdict.stock(f"the trial of our {trial.operator.name} kernel raised {error!r}")
    return POSTPONED if verdict is None else verdict


def _try(trial: Trial, kernels: Kernels) -> Verdict:
    make_up = _Inventor(trial)
    call = trial.operator.of(make_up.tensors(), trial.constants)
    if fault := _fault(call, make_up):
        return Verdict.stock(
            f"our {call.name} kernel {fault} on this machine: please report it, with the output "
            "of `pdconv check`"
        )
    if torch.are_deterministic_algorithms_enabled():
        winner = "PyTorch's" if call.is_product else "ours"
        reason = f"ours is right, and deterministic mode takes {winner} without a race"
        return Verdict(True, not call.is_product, reason)
    ours, stock = _race(call, make_up, lambda: kernels.synchronize(trial.device))
    reason = f"ours is right, and took {ours * 1e6:.0f} us against {stock * 1e6:.0f} us"
    return Verdict(True, ours <= _MARGIN * stock, reason)


class _Inventor:
    """Makes up tensors, from a generator of its own."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._generator = torch.Generator(trial.device).manual_seed(0)

    def tensors(self) -> list[Maybe]:
        made = [None if x is None else self._made_up(*x) for x in self._trial.tensors]
        for x, want in zip(made, self._trial.wanted, strict=False):
            if x is not None:
                x.requires_grad_(want)
        return made

    def grads(self, results: Results) -> list[Tensor]:
        return [self._filled(torch.empty_like(y)) for y in results]

    def _made_up(
        self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format
    ) -> Tensor:
        device = self._trial.device
        return self._filled(torch.empty(shape, dtype=dtype, device=device, memory_format=layout))

    def _filled(self, x: Tensor) -> Tensor:
        x.random_(*self._trial.operator.trial_halves, generator=self._generator)
        return x.div_(2) if x.is_floating_point() else x


def _on_kernels(call: Call) -> Results:
    tensors = call.tensors()
    wanted = [x is not None and x.requires_grad for x in tensors]
    return native.replay(Chain.of(call, kernels_for(call.first()), wanted), tensors)


def _step(call: Call, results: Results, grads: Sequence[Tensor]) -> list[Tensor]:
    """The results, and then the gradients."""
    sources = [x for x in call.tensors() if x is not None and x.requires_grad]
    pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
    found: Sequence[Tensor] = ()
    if pairs:
        ends, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
    return [*[y.detach() for y in results], *found]


def _fault(call: Call, make_up: _Inventor) -> str | None:
    """What is wrong with the kernel's results and gradients, if anything."""
    results = _on_kernels(call)
    grads = make_up.grads(results)
    ours = _step(call, results, grads)
    if not all(x.isfinite().all() for x in ours):
        return "gave a result that is not finite"
    if not all(map(torch.equal, ours, _step(call, _on_kernels(call), grads))):
        return "gave two results for one input"
    dtype = call.first().dtype
    # Whether or not fp32 products use TF32, they are allowed its precision.
    tolerance = 4 * torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps + 1e-9
    error = _largest_error(call, grads, ours)
    return None if error <= tolerance else f"gave a result that is wrong by {error:.2%}"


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
        expected = _step(exact, exact.reference(), [grad[batch].double() for grad in grads])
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


def _race(call: Call, make_up: _Inventor, synchronize: Callable[[], None]) -> tuple[float, float]:
    """The seconds that a step takes on our kernels and on stock, the host's time included."""
    grads = make_up.grads(call.contestant(None))

    def seconds(ours: Callable[[Call], Results] | None, steps: int) -> float:
        synchronize()
        start = perf_counter()
        for _ in range(steps):
            _step(call, call.contestant(ours), grads)
        synchronize()
        return (perf_counter() - start) / steps

    sides = (_on_kernels, None)
    for side in sides:
        seconds(side, 1)  # which compiles, and lets cuDNN choose
    slowest = max(seconds(side, 1) for side in sides)
    steps = int(min(max(_ROUND_SECONDS / slowest, 1), _MOST_STEPS_IN_A_ROUND))
    rounds = [[seconds(side, steps) for side in sides] for _ in range(_ROUNDS)]
    ours, stock = map(median, zip(*rounds, strict=True))
    return ours, stock
