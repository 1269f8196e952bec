"""Every launch that the layers and networks plan for an H100, compiled and checked for races.

`python -m tests.support.plans` compiles one plan of each kind, as the tests do, and with `--all`
every plan, which takes about ten times as long.
"""

import sys
from collections import Counter
from itertools import product
from math import gcd
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.runtime import JITFunction

import pdconv
from pdconv import models
from pdconv.kernels.triton.launches import Launch
from pdconv.kernels.triton.races import find_race

from .launches import MULTIPROCESSORS, recorded
from .machine_code import compiling
from .networks import VARIANTS, tiny_input
from .triton_driver import stand_in_driver

WIDTHS = [(3, 60), (24, 24), (48, 48), (64, 64), (60, 120), (65, 33), (256, 512)]
LAYERS = [
    lambda *widths: pdconv.CPDC2d(*widths, padding=1),
    lambda *widths: pdconv.RPDC2d(*widths, bias=False),
    lambda *widths: pdconv.Fused(pdconv.DiffConv2d(*widths, padding=1), relu=True),
    lambda *widths: pdconv.STDC3d(*widths),
    lambda *widths: pdconv.DiffBlock2d(*widths),
    lambda *widths: pdconv.DiffBlock2d(*widths, ["radial"], norm=True, bias=False),
]
# The constant that is the number of rows in a kernel's products.
ROWS = {
    "_convolve": "PIXELS",
    "_weight_gradient": "OUTPUTS",
    "_block_forward": "STRIPS",
    "_block_backward": "CHANNELS",
    "_sample_and_multiply": "PIXELS",
    "_gather_and_multiply": "PIXELS",
    "_field_gradients": "PIXELS",
    "_sampled_weight_gradient": "OUTPUTS",
}
# Hopper multiplies in the background only in tiles of so many rows.
BACKGROUND_ROWS = 64


def step(module, x, dtype):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        y = module(x)
    if torch.is_grad_enabled():
        outputs = [y] if isinstance(y, torch.Tensor) else list(y)
        torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def run_layers():
    for make, widths in product(LAYERS, WIDTHS):
        layer = make(*widths)
        size = (3, 8, 8) if isinstance(layer, pdconv.STDC3d) else (8, 8)
        planar = torch.zeros(2, widths[0], *size)
        for x in (planar, planar.movedim(1, -1).contiguous().movedim(-1, 1)):
            for dtype in (None, torch.bfloat16, torch.float16):
                step(layer, x.requires_grad_(), dtype)
    layer = pdconv.ModulatedDeformConv2d(64, 64, 3, padding=1)
    for dtype in (None, torch.bfloat16):
        step(layer, torch.zeros(2, 64, 8, 8, requires_grad=True), dtype)


def run_networks():
    for name, options in [*VARIANTS, ("pidinet", {}), ("pidinet-small", {})]:
        network = models.create(name, **options)
        for dtype in (None, torch.bfloat16):
            step(network.train(), tiny_input(network), dtype)
            with torch.no_grad():
                step(network.eval(), tiny_input(network, 1, size=(32, 32)), dtype)


def variants(run, multiprocessors=MULTIPROCESSORS):
    """A launch and its tensors for each kernel that Triton would compile in `run()`."""
    found = {}

    def ask_triton(launch, *tensors):
        def keep(kernel, key, *_):
            found.setdefault((kernel.__name__, key), (launch, tensors))

        with mock.patch.object(JITFunction, "_do_compile", keep):
            launch.compile(*tensors)

    with recorded(multiprocessors), mock.patch.object(Launch, "__call__", ask_triton):
        run()
    return found


def named(launch, tensors):
    return dict(zip(launch.kernel.arg_names, (*tensors, *launch.arguments), strict=True))


def in_background(launch, tensors):
    rows = ROWS.get(launch.kernel.__name__)
    return rows is not None and named(launch, tensors)[rows] >= BACKGROUND_ROWS


def kind(launch, tensors):
    """What shapes a kernel's loop of products: its tiles, and the operands' way to them.

    It leaves out the taps' offsets, the exact widths, and all that comes after the loop.
    """
    name = launch.kernel.__name__
    arguments = named(launch, tensors)
    if not in_background(launch, tensors):
        return name, arguments.get("PRECISION")
    if "lattice" in arguments:  # the deformable kernels, whose loops are never pipelined
        return (
            name,
            arguments["PRECISION"],
            launch.options["num_stages"],
            arguments.get("matrix") is None,
        )
    x = arguments["x"]

    def loaded(key):
        """Triton copies in the background what comes in pieces of four bytes or more."""
        source = arguments.get(key)
        if not isinstance(source, tuple):
            return source is not None
        run = gcd(source.grain.value, source.channels.value if source.interleaved.value else 0)
        return source.interleaved.value, run * source.data.element_size() >= 4

    sources = ("x", "input_gate", "grad", "gate", "weight_sums", "pointwise_sums", "bias_sums")
    constants = ("RELU_INPUT", "PIXELS", "STRIPS", "OUTPUTS", "TERMS", "PRECISION")
    loop = None
    if name == "_convolve":
        taps = arguments["taps"]
        steps = triton.cdiv(taps.count.value * x.channels.value, arguments["TERMS"])
        loop = (steps > 1, taps.regular.value == 1)
    return name, loop, *map(loaded, sources), *map(arguments.get, constants), str(launch.options)


class Inspected(NamedTuple):
    kind: tuple
    race: str
    planned_in_background: bool
    compiled_in_background: bool
    runs_into_next_step: bool


def inspect_plan(launch, tensors):
    compiled = launch.compile(*tensors)  # and not `compile_checked`, which would hide a race
    return Inspected(
        kind(launch, tensors),
        find_race(compiled).name,
        in_background(launch, tensors),
        "wgmma" in compiled.asm["ptx"],
        "pendings = 1" in compiled.asm["ttgir"],
    )


def inspect_plans(every_plan=False):
    with stand_in_driver(90):
        plans = {}
        # With one multiprocessor, small inputs get the tiles of large ones.
        for run, multiprocessors in product((run_layers, run_networks), (1, MULTIPROCESSORS)):
            plans |= variants(run, multiprocessors)
        if not every_plan:
            plans = {kind(*plan): plan for plan in plans.values()}
        return [inspect_plan(*plan) for plan in plans.values()]


if __name__ == "__main__":
    from . import plans  # whose functions another process can import

    results = compiling(plans.inspect_plans, "--all" in sys.argv)
    for (name, race), count in Counter((found.kind[0], found.race) for found in results).items():
        print(f"{name}: {count} compiled, race: {race}")
    sys.exit(any(found.race != "NONE" for found in results))
