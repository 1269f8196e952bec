"""Times every layer and function, or every network, against best stock on random shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from random import Random
from typing import Any

import torch
from torch import nn

import pdconv
from pdconv import models

from .cases import ANY, LAYOUTS, RADIAL, Case
from .dcn import Dcn
from .functions import CALLS
from .options import make_parser
from .results import LEAST_SPEEDUP, SLACK_MS, Result
from .runner import Settings
from .suite import attempt
from .timing import Effort

IMAGES = ("CPDC2d", "APDC2d", "RPDC2d", "DiffConv2d")
CLIPS = ("CSTDC3d", "ASTDC3d", "STDC3d")
DEFORMABLE = ("DeformConv2d", "ModulatedDeformConv2d")
AGGREGATING = ("DCNv3", "DCNv4")
LAYERS = (*IMAGES, *CLIPS, "DiffBlock2d", "Fused", *DEFORMABLE, "CPDC3d", *AGGREGATING)
PRECISIONS = ("fp32", "bf16")
# These keep a case near a second. torchvision's operator is that much slower than a convolution.
MAX_ELEMENTS = 2_000_000
MAX_PRODUCTS = 600_000_000
DEFORMABLE_COST = 16
MAX_NETWORK_PIXELS = 200_000
EFFORT = Effort(rounds=5, seconds=0.3, turn=0.01)


def _spread(random: Random, least: int, most: int) -> int:
    """Evenly over the orders of magnitude."""
    return int(least * ((most + 1) / least) ** random.random())


def _draw_arguments(random: Random, layer: str) -> dict[str, Any]:
    inputs = _spread(random, 1, 1024)
    outputs = _spread(random, 1, 1024)
    groups = 1
    grouping = random.choice(["dense", "depthwise", "depthwise", "grouped"])
    if grouping == "depthwise":
        outputs = inputs
        groups = inputs
    elif grouping == "grouped":
        groups = random.choice([2, 4, 8])
        inputs, outputs = (max(count // groups, 1) * groups for count in (inputs, outputs))
    if layer in AGGREGATING:
        groups = _spread(random, 1, 32)
        inputs = groups * _spread(random, 4, 64)
        outputs = inputs
    arguments: dict[str, Any] = {"in_channels": inputs, "out_channels": outputs}
    if layer == "DiffBlock2d":
        arguments["downsample"] = random.random() < 0.25
    else:
        arguments["groups"] = groups
    if layer in (*IMAGES, *DEFORMABLE):
        dilation = random.choice([1, 1, 1, 2, 3, 5])
        arguments |= {"kernel_size": 3, "stride": random.choice([1, 1, 2])}
        arguments |= {"padding": dilation, "dilation": dilation}
    if layer == "CPDC3d":
        arguments |= {"padding": 1, "bias": False}
    if layer in CLIPS:
        arguments["plane"] = random.choice(["wt", "ht"])
    if layer in ("DiffConv2d", "DiffBlock2d", "STDC3d"):
        arguments["norm"] = random.random() < 0.3
    if layer in ("DiffConv2d", "DiffBlock2d") and random.random() < 0.3:
        arguments["branches"] = RADIAL
    if layer == "Fused":
        arguments |= {"relu": random.random() < 0.7, "pool": random.random() < 0.4}
        arguments["residual"] = inputs == outputs and random.random() < 0.5
    return arguments


def _fused(relu: bool, residual: bool, pool: bool, **arguments: Any) -> nn.Module:
    layer = pdconv.DiffConv2d(padding=1, **arguments)
    return pdconv.Fused(layer, relu=relu, residual=residual, pool=pool)


def _aggregating(version: str, in_channels: int, out_channels: int, groups: int) -> nn.Module:
    return Dcn(version, in_channels, groups)


def _draw_layer(random: Random, index: int) -> tuple[Case, list[str]]:
    layer = LAYERS[index % len(LAYERS)]
    cost = DEFORMABLE_COST if layer in (*DEFORMABLE, *AGGREGATING) else 1
    while True:
        arguments = _draw_arguments(random, layer)
        inputs = arguments["in_channels"]
        outputs = arguments["out_channels"]
        frames = [_spread(random, 1, 16)] if layer in (*CLIPS, "CPDC3d") else []
        batch = _spread(random, 1, 64)
        sides = [_spread(random, 7, 1024) for _ in range(2)]
        pixels = batch * prod(frames + sides)
        taps = {"DiffBlock2d": 1, "RPDC2d": 25, "CPDC3d": 27}.get(layer, 9)
        products = pixels * inputs * outputs // arguments.get("groups", 1) * taps
        if pixels * max(inputs, outputs) * cost <= MAX_ELEMENTS and products <= MAX_PRODUCTS:
            break
    make: Callable[..., nn.Module] = _fused if layer == "Fused" else getattr(pdconv, layer)
    if layer in AGGREGATING:
        make = partial(_aggregating, layer)
    mode = random.choice(["forward", "step"])
    layout = random.choice(LAYOUTS)
    notes = [f"{name}={value}" for name, value in arguments.items() if value is not False][1:]
    shape = (batch, inputs, *frames, *sides)
    build = partial(make, **arguments)
    return Case(layer, shape, build, mode, layout), notes


def _draw_network(random: Random, index: int) -> tuple[Case, list[str]]:
    name = models.names()[index % len(models.names())]
    # The ImageNet backbones cost that much more for a pixel.
    most = MAX_NETWORK_PIXELS // (8 if name in ("ddnet", "stdnet-eff") else 1)
    while True:
        frames = [_spread(random, 2, 8)] if name.startswith("stdnet") else []
        batch = _spread(random, 1, 64)
        sides = [_spread(random, 64, 1024) for _ in range(2)]
        if batch * prod(frames + sides) <= most:
            break
    mode = random.choice(["inference", "step"])
    return Case(name, (batch, 3, *frames, *sides), partial(models.create, name), mode, ANY), []


def draw(
    seed: int, index: int, compiling: bool = False, network: bool = False
) -> tuple[Case, bool]:
    """A case, which depends on no other, and whether it runs on one thread."""
    random = Random(f"{seed}/{index}")
    case, notes = (_draw_network if network else _draw_layer)(random, index)
    precision = random.choice(PRECISIONS)
    one_thread = random.random() < 0.5
    compiled = random.random() < 0.5 and compiling
    as_function = random.random() < 0.3 and getattr(pdconv, case.family, None) in CALLS
    notes += ["one thread"] * one_thread + ["pdconv compiled"] * compiled
    notes += ["as a function"] * as_function
    options: Any = {"untuned": True, "compile_ours": compiled, "as_function": as_function}
    names: Any = {
        "family": f"#{index} {case.family}",
        "detail": f" ({', '.join(notes)})" * bool(notes),
    }
    return replace(case, precision=precision, **names, **options), one_thread


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("benchmarks.sweep", __doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, default=110, help="how many cases (default: 110)")
    add("--only", type=int, nargs="+", metavar="N", help="run just the cases with these numbers")
    add("--worst", type=int, default=10, help="how many to list at the end (default: 10)")
    add("--compile", action="store_true", help="compile stock, and pdconv in half of the cases")
    add("--networks", action="store_true", help="draw networks, in place of layers and functions")
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error(f"--count must be positive, not {options.count}")
    compiling = "all" if options.compile else "none"
    settings = Settings(options.device, compiling, peers=False, probing=False, effort=EFFORT)
    measured: list[Result] = []
    failures = []
    threads = torch.get_num_threads()
    for index in options.only or range(options.count):
        case, one_thread = draw(options.seed, index, options.compile, options.networks)
        torch.set_num_threads(1 if one_thread else threads)
        outcome = attempt(case, settings)
        torch.set_num_threads(threads)
        if isinstance(outcome, str):
            failures.append(f"FAILED  {case.name}: {outcome}")
        else:
            measured += outcome

    # The slack ranks a tiny case that is a few microseconds behind as level.
    measured.sort(key=lambda result: (not result.too_slow, _with_slack(result)))
    print(f"\nThe worst of seed {options.seed}:", *measured[: options.worst], *failures, sep="\n")
    slow = sum(result.too_slow for result in measured)
    print(
        f"{slow} of {len(measured)} are under {LEAST_SPEEDUP}x best stock by more than "
        f"{1e3 * SLACK_MS:g} us, and {len(failures)} failed."
    )
    return int(bool(failures))


def _with_slack(result: Result) -> float:
    return result.speedup() + SLACK_MS / result.ours.ms


if __name__ == "__main__":
    raise SystemExit(main())
