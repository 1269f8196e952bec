"""Long runs hold on to nothing."""

import ctypes
import gc
import os
import sys
import weakref
from itertools import cycle
from pathlib import Path
from random import Random

import pytest
import torch

import pdconv
from pdconv import functional
from pdconv.ops import routing
from pdconv.stencil import MAX_CACHED

from ..support.layers import LAYERS, enlarged, made, step

LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="it asks glibc")


class HeapReport(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def usage():
    """Python's objects, malloc's bytes, and resident bytes, whose slack could hide a leak."""
    # The routes are dropped whenever they reach their limit, so their number rises and falls.
    assert len(routing._routes) <= routing.MAX_ROUTES
    routing._routes.clear()
    gc.collect()
    LIBC.mallinfo2.restype = HeapReport
    _, _, _, _, mapped, _, _, in_arenas, _, _ = LIBC.mallinfo2().counts
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.tensor(
        [sys.getallocatedblocks(), mapped + in_arenas, pages * os.sysconf("SC_PAGE_SIZE")]
    )


def assert_steady(run, warm_up, steps, slack=512 << 10):
    for _ in range(warm_up):
        run()
    before = usage()
    for _ in range(steps):
        run()
    objects, allocated, resident = (usage() - before).tolist()
    assert objects < 500 and allocated < slack and resident < 32 << 20


def test_ten_thousand_steps_on_changing_shapes():
    # In fp32, oneDNN would keep a plan for each shape that the deformable layer's predictor sees.
    random, layers = Random(0), cycle([(made(name), shape) for name, (_, shape) in LAYERS.items()])

    # The largest come first, as scratch memory grows to fit them.
    sizes = [(12, 40)] * 500 + [(random.randint(4, 12), random.randint(4, 40)) for _ in range(500)]
    sizes = cycle(sizes)

    def run():
        layer, (*leading, _, _) = next(layers)
        step(layer, torch.randn(*leading, *next(sizes)).double())

    assert_steady(run, 4000, 10_000)


def test_scratch_memory_does_not_pile_up_in_any_thread(set_threads):
    set_threads(2)
    cases = [(made(name), enlarged(name)) for name in LAYERS]
    assert_steady(lambda: [step(*case) for case in cases], 20, 40, slack=4 << 20)


@pytest.mark.parametrize("chosen", ["native", "reference"])
def test_settings_that_change_with_every_step(chosen):
    random, layer = Random(0), pdconv.CPDC2d(1, 1, padding=1).double()
    x, weight = torch.randn(1, 1, 4, 4).double(), torch.randn(1, 1, 2).double()

    def run():
        layer.theta = random.random()
        taps = [(random.randint(-9, 9), random.randint(-9, 9)) for _ in range(2)]
        functional.dense_stencil(layer(x), weight, functional.make_stencil(taps))

    with pdconv.backend(chosen):
        assert_steady(run, MAX_CACHED + 100, 1000)


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_is_freed_without_the_cycle_collector(case, backward):
    layer, x = case
    gc.disable()
    try:
        hidden = x.requires_grad_() * 2
        y = layer(hidden)
        if backward:
            y.sum().backward()
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (hidden, y)]
        del hidden, y
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()
