"""Makes a kernel earn the default on the user's own machine: it must be right, and it must win.

A kernel whose machine code has a known race refuses to launch, and so fails its trial.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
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
from .verification import Runner, fault_of, step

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
    if not getattr(_thread, "in_trial", False):
        # A trial's stock side may have tried other kernels, of which nobody has yet been told.
        for (_, device, _), verdict in list(_process.verdicts.items()):
            if not verdict.right:
                warn_once(device.type, verdict.reason)
    return _process.verdicts[key]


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

    future: Future[Verdict] = Future()

    def isolated() -> None:
        _thread.in_trial = True
        # Autograd's own thread for the device may be the caller, and so be waiting for us.
        with _process.turn, backend("auto"), torch.autograd.set_multithreading_enabled(False):
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    start = perf_counter()
    # Not an executor's, which takes no work once the main thread has ended.
    threading.Thread(target=isolated, name="pdconv trial").start()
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
                tried = _try_within_memory(trial, kernels)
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


def _try_within_memory(trial: Trial, kernels: Kernels) -> Verdict:
    """A trial needs more memory than the call, so it takes a smaller batch if it must."""
    while True:
        tensors: list[Any] = list(trial.tensors)
        try:
            return _try(trial, kernels)
        except torch.OutOfMemoryError:
            if not trial.operator.activations or tensors[0][0][0] == 1:
                raise
        for index in trial.operator.activations:
            if tensors[index] is not None:
                (batch, *sizes), *rest = tensors[index]
                tensors[index] = ((-(-batch // 4), *sizes), *rest)
        trial = trial._replace(tensors=tensors)


def _try(trial: Trial, kernels: Kernels) -> Verdict:
    make_up = _Inventor(trial)
    call = trial.operator.of(make_up.tensors(), trial.constants)
    ours = _OnKernels(kernels)
    if fault := fault_of(call, ours, make_up.grads):
        return Verdict.stock(
            f"our {call.name} kernel {fault} on this machine: please report it, with the output "
            "of `pdconv check`"
        )
    if torch.are_deterministic_algorithms_enabled():
        winner = "PyTorch's" if call.is_product else "ours"
        reason = f"ours is right, and deterministic mode takes {winner} without a race"
        return Verdict(True, not call.is_product, reason)
    try:
        grads = make_up.grads(call.contestant(None))
        seconds, stock = _race(call, ours, grads, lambda: kernels.synchronize(trial.device))
    except torch.OutOfMemoryError:  # ours has just run in what there is
        return Verdict(True, True, "ours is right, and PyTorch's ran out of memory")
    reason = f"ours is right, and took {seconds * 1e6:.0f} us against {stock * 1e6:.0f} us"
    return Verdict(True, seconds <= _MARGIN * stock, reason)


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
        integers, divisor = self._trial.operator.trial_values
        if x.dtype.itemsize == 2 and divisor > 2:  # which could not hold them
            integers, divisor = Call.trial_values
        x.random_(integers.start, integers.stop, generator=self._generator)
        return x.div_(divisor) if x.is_floating_point() else x


class _OnKernels:
    """Runs calls on our kernels. As in real use, each is worked out only the first time."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._chains: dict[str, Chain] = {}

    def __call__(self, call: Call) -> Results:
        tensors = call.tensors()
        if call.name not in self._chains:
            wanted = [x is not None and x.requires_grad for x in tensors]
            self._chains[call.name] = Chain.of(call, call.check(), self._kernels, wanted)
        return native.replay(self._chains[call.name], tensors)


def _race(
    call: Call, ours: Runner, grads: Sequence[Tensor], synchronize: Callable[[], None]
) -> tuple[float, float]:
    """The seconds that a step takes on our kernels and on stock, the host's time included."""

    def seconds(side: Runner | None, steps: int) -> float:
        synchronize()
        start = perf_counter()
        for _ in range(steps):
            step(call, call.contestant(side), grads)
        synchronize()
        return (perf_counter() - start) / steps

    sides = (ours, None)
    for side in sides:
        seconds(side, 1)  # which compiles, and lets cuDNN choose
    slowest = max(seconds(side, 1) for side in sides)
    steps = int(min(max(_ROUND_SECONDS / slowest, 1), _MOST_STEPS_IN_A_ROUND))
    rounds = [[seconds(side, steps) for side in sides] for _ in range(_ROUNDS)]
    first, second = map(median, zip(*rounds, strict=True))
    return first, second
