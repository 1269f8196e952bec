"""Chooses between our kernels and stock PyTorch for a call."""

from collections.abc import Sequence
from typing import Any

import torch

from ..kernels import REGISTRY
from ..kernels.interface import Kernels
from ..tracing import at_compile_time, exporting, present_shape, transformed
from . import journal, trials
from .backends import get_backend
from .call import Call
from .layouts import layout_of
from .native import REGISTERED
from .providers import lookup
from .registration import decoded, encoded
from .verdicts import Verdict

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def choose(call: Call, wanted: tuple[bool, ...]) -> Verdict:
    """`wanted` says which of the call's tensors need gradients."""
    backend = get_backend()
    if backend == "reference":
        return Verdict.stock('the backend is "reference"')
    x = call.first()
    kernels = lookup(x)
    refusal = _refusal(call, kernels, True in wanted)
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
        return _tried(call.name, tuple(tensors), encoded(call.constants()), wanted, x.device)
    if call.beats_vendor(kernels):
        return Verdict(True, True, "ours is the faster by this device's fixed rules")
    return Verdict.stock("PyTorch's is the faster by this device's fixed rules")


def _refusal(call: Call, kernels: Kernels | str, training: bool) -> str | None:
    x = call.first()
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
    operator = REGISTERED[name].operator
    trial = trials.Trial(operator, tensors, decoded(operator, constants), wanted, device)
    return trials.verdict_on(trial)
