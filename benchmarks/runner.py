"""Measures one case: builds its sides, checks them, and only then times them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from pdconv.models.cli.allocator import keep_freed_memory
from torch import Tensor

from . import checking, machine, probes
from .cases import ANY, Case
from .results import Figures, Result
from .sides import BRANCHES, OURS, PLAIN, Batch, Side, build_module, make_inputs, make_sides
from .timing import CLOCKS, Effort, interleave

MIB = 1 << 20
MAX_ROTATION = 64
# Each runtime has a thread pool of its own, which spins for a while after its work.
BESIDE_PEERS = Effort(rounds=5, turn=0.2, pause=0.2)


@dataclass(frozen=True)
class Settings:
    device: torch.device
    compiling: str = "folded"  # or "all", for the forms that cannot fold too, or "none"
    peers: bool = True
    probing: bool = True  # memory, backends and floors
    effort: Effort | None = None


def measure(case: Case, settings: Settings) -> list[Result]:
    """One result for each of the device's clocks. Raises `WrongResult` if it cannot compare."""
    device = settings.device
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    if settings.compiling != "none":
        torch.compiler.reset()
    torch.manual_seed(0)
    module = build_module(case, device)
    inputs = make_inputs(case, module, device)
    sides, absent = make_sides(case, module, inputs[0], settings.compiling, settings.peers)
    with torch.set_grad_enabled(case.mode == "step"):
        batch, truth = _truth(case, sides[1], inputs)
        layouts = {side.layout for side in sides}
        copies = range(_rotation(batch, device))
        batches = {layout: [batch.copy(layout) for _ in copies] for layout in layouts}
        with _precision(case, device):
            wrong, levels = _wrong_sides(case, sides, batches, truth)
            refused = {s.name: wrong[s.name] for s in sides if s.role == OURS and s.name in wrong}
            absent |= {name: why for name, why in wrong.items() if name not in refused}
            sides = [side for side in sides if side.name not in wrong]
            results = []
            for clock in CLOCKS[device.type]:
                figures = _time(sides, batches, clock, settings)
                for side in figures:
                    side.grey_levels = levels.get(side.name)
                digest = machine.source_digest()
                results.append(
                    Result(case.name, clock, figures, absent, source=digest, refused=refused)
                )
            if settings.probing:
                _probe(case, sides, batches, truth[0].numel(), results, device)
    return results


def _precision(case: Case, device: torch.device) -> AbstractContextManager:
    # Without the cache, each call casts its weights, as each step of training must.
    enabled = case.precision == "bf16"
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def _truth(case: Case, branches: Side, inputs: Sequence[Tensor]) -> tuple[Batch, list[Tensor]]:
    """The batch with a gradient for its output, and what the branches make of it in true fp32."""
    exact = Batch([x.float() for x in inputs]).copy(branches.layout)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if case.mode != "step":
            return Batch(inputs), branches(exact)
        with torch.no_grad():
            gradient = torch.randn_like(branches(exact)[0]).to(inputs[0].dtype)
        return Batch(inputs, gradient), branches(Batch(exact.inputs, gradient.float()))


def _rotation(batch: Batch, device: torch.device) -> int:
    """How many copies of the batch it takes to outgrow a GPU's L2 cache."""
    if device.type != "cuda":
        return 1
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(-(-2 * cache // batch.inputs[0].nbytes), MAX_ROTATION)


def _wrong_sides(
    case: Case, sides: Sequence[Side], batches: dict[str, list[Batch]], truth: list[Tensor]
) -> tuple[dict[str, str], dict[str, float]]:
    """By name, why a side is wrong and, in inference, its maps' error in grey levels.

    It also warms each side up, so Inductor compiles.
    """
    exact = truth[0].is_cpu and case.precision == "fp32"  # a GPU's fp32 products are TF32
    # Through a whole network, rounding alone swamps some of the small gradients.
    jointly = not exact and case.layout == ANY
    errors = {}
    levels = {}
    for side in sides:
        found = side(batches[side.layout][0])
        errors[side.name] = checking.errors(found, truth, jointly)
        if case.mode == "inference":
            levels[side.name] = checking.grey_levels(found[0], truth[0])
    allowed = checking.limits(errors[sides[1].name], exact)
    checking.check(OURS, errors[OURS], allowed)
    wrong = {}
    for side in sides[1:]:
        try:
            if side.rounds:
                limit = checking.OUR_GREY_LEVELS if side.role == OURS else checking.PEER_GREY_LEVELS
                checking.check_maps(side.name, levels[side.name], limit)
            elif side.role != PLAIN:
                checking.check(side.name, errors[side.name], allowed)
        except checking.WrongResult as error:
            wrong[side.name] = str(error)
    if all(side.name in wrong for side in sides if side.role == BRANCHES):
        raise checking.WrongResult(wrong[sides[1].name])
    return wrong, levels


def _lap(side: Side, batches: Sequence[Batch]) -> object:
    # Holding the results to the end makes the outputs rotate too.
    return [side(batch) for batch in batches]


def _time(
    sides: Sequence[Side], batches: dict[str, list[Batch]], clock: str, settings: Settings
) -> list[Figures]:
    make = CLOCKS[settings.device.type][clock]
    stopwatches = {side.name: make(partial(_lap, side, batches[side.layout])) for side in sides}
    usual = Effort() if all(side.in_torch for side in sides) else BESIDE_PEERS
    times = interleave(stopwatches, settings.effort or usual)
    to_ms = 1e3 / len(batches[sides[0].layout])
    return [
        Figures(side.name, side.role, to_ms * time.median, to_ms * time.fastest)
        for side, time in zip(sides, times.values(), strict=True)
    ]


def _probe(
    case: Case,
    sides: Sequence[Side],
    batches: dict[str, list[Batch]],
    outputs: int,
    results: Sequence[Result],
    device: torch.device,
) -> None:
    ours = sides[0]
    batch = batches[sides[0].layout][0]
    # The counter's hooks cannot follow autograd.grad to an input that is a leaf.
    views = batch._replace(inputs=[x.view_as(x) for x in batch.inputs])
    flops, native = probes.count_flops(partial(ours, views))
    with torch.autocast(device.type, enabled=False):
        rates = machine.rates(device, case.precision)
    # A forward reads the inputs and writes the output. A backward reads the inputs and the
    # output's gradient, and writes the inputs' gradients.
    read = sum(x.nbytes for x in (*batch.inputs, *ours.parameters))
    written = outputs * batch.inputs[0].element_size()
    moved = 3 * read + 2 * written if case.mode == "step" else read + written
    for result in results:
        result.floor_ms = 1e3 * max(moved / rates.copy, flops / rates.gemm)
        result.copy_gb_s = rates.copy / 1e9
        result.gemm_gflop_s = rates.gemm / 1e9
        result.versions = machine.versions()

    for index, side in enumerate(sides):
        backend = [side.name]
        peak = None
        saved = None
        if side.in_torch:
            batch = batches[side.layout][0]
            traced = probes.trace(partial(side, batch), device)
            own = [machine.kernels_name(device)] if side.role == OURS and native else []
            backend = own + traced.libraries
            peak = traced.peak / MIB
            if case.mode == "step" and case.layout == ANY:
                held = probes.trace(partial(side.function, *batch.inputs), device).held
                saved = held / MIB / case.shape[0]
        for result in results:
            figures = result.sides[index]
            figures.backend = " + ".join(backend)
            figures.peak_mib = peak
            figures.saved_mib = saved
