"""Hopper's two races: our kernels have neither, and a kernel that has one never runs."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from ..support.machine_code import compiling

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from pdconv.kernels.triton import launches, races  # noqa: E402
from pdconv.kernels.triton.launches import Launch  # noqa: E402
from pdconv.kernels.triton.races import Race, find_race, overwrites_registers  # noqa: E402

from ..support.plans import ROWS, inspect_plans  # noqa: E402
from ..support.triton_driver import launching, stand_in_driver  # noqa: E402


def test_no_plan_of_the_layers_and_networks_races():
    kernels = compiling(inspect_plans)
    assert [kernel for kernel in kernels if kernel.race != "NONE"] == []
    assert {kernel.kind[0] for kernel in kernels} >= set(ROWS)
    # Few plans stand for those whose tiles are too small to race, so that rule must hold.
    assert all(kernel.compiled_in_background == kernel.planned_in_background for kernel in kernels)
    overlapping = {kernel.kind[0] for kernel in kernels if kernel.runs_into_next_step}
    assert overlapping == {"_convolve", "_weight_gradient"}


@triton.jit
def _product(a, b, out, SUM: tl.constexpr, RELU: tl.constexpr):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    sums = tl.zeros((64, 64), tl.float32)
    for step in range(101):  # too many to unroll, which would hide the race
        left = tl.load(a + step * 4096 + tile)
        right = tl.load(b + step * 4096 + tile)
        if SUM:
            sums += right.to(tl.float32)
        if RELU:
            left = tl.maximum(left, 0.0)
        total = tl.dot(left, tl.trans(right), total)
    tl.store(out + tile, total + sums)


def planted(race, stages=3):
    """A launch of a product with that race, and its tensors."""
    x = torch.empty(4096, dtype=torch.float32 if race is Race.REGISTERS else torch.float16)
    flaws = {"SUM": race is Race.SHARED_MEMORY, "RELU": race is Race.REGISTERS}
    return Launch(_product, 1, **flaws, num_stages=stages), (x, x, torch.empty(4096))


def launch_planted():
    outcomes = {}
    launched = []
    with launching(90, launched.append):
        for race in Race:
            for stages in (2, 3):
                launch, tensors = planted(race, stages)
                found = find_race(launch.compile(*tensors))
                launch(*tensors)
                outcomes[race, stages] = (found, launched[-1].metadata.num_stages)
    return outcomes


def test_each_planted_race_is_found_and_the_kernel_runs_without_pipelining():
    outcomes = compiling(launch_planted)
    assert len(outcomes) == 6
    for (race, stages), outcome in outcomes.items():
        assert outcome == (race, stages if race is Race.NONE else 1)


def launch_incurable():
    launch, tensors = planted(Race.NONE)
    with stand_in_driver(90), mock.patch.object(launches, "_race_in", lambda _: Race.REGISTERS):
        launch(*tensors)


def test_a_kernel_that_still_races_is_refused():
    with pytest.raises(RuntimeError, match=r"_product overwrites registers .* another version"):
        compiling(launch_incurable)


def count_inspections(folder):
    triton.knobs.cache.dir = str(folder)
    launch, tensors = planted(Race.SHARED_MEMORY)
    counts = []
    with stand_in_driver(90), mock.patch.object(races, "_inspect", wraps=races._inspect) as inspect:
        compiled = launch.compile(*tensors)

        def ask_twice():
            assert find_race(compiled) is find_race(compiled) is Race.SHARED_MEMORY
            counts.append(inspect.call_count)

        ask_twice()
        (answer,) = Path(compiled.metadata_group["_product.cubin"]).parent.glob("*.race")
        answer.write_bytes(b"\xff")
        ask_twice()
        answer.unlink()
        with mock.patch("os.makedirs", side_effect=PermissionError):
            ask_twice()
    return counts


def test_an_answer_is_kept_unless_the_cache_is_damaged_or_read_only(tmp_path):
    assert compiling(count_inspections, tmp_path) == [1, 2, 4]


PRODUCT = "HGMMA.64x64x8.F32.TF32 R24, R72, gdesc[UR4], R24, gsb0"
NEXT_PRODUCT = "HGMMA.64x64x8.F32.TF32 R24, R76, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WAIT_FOR_ALL_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x1"


@pytest.mark.parametrize(
    ("races", "code"),
    [
        (True, [PRODUCT, "MOV R75, RZ", WAIT]),
        (True, [PRODUCT, "@!P0 LDS.128 R72, [R2]", WAIT]),
        (True, [PRODUCT, "SHFL.IDX PT, R73, R2, R3, 0x1f", WAIT]),
        (True, [PRODUCT, WAIT_FOR_ALL_BUT_ONE, "MOV R72, RZ"]),
        (True, [PRODUCT, f"@P0 {WAIT}", "MOV R72, RZ"]),
        (True, [PRODUCT, "@P0 BRA `(.L_x_0)", WAIT, ".L_x_0:", "MOV R72, RZ"]),
        (True, [".L_x_0:", "MOV R72, RZ", PRODUCT, "@P0 BRA `(.L_x_0)", WAIT]),
        (False, [".L_x_0:", "MOV R72, RZ", PRODUCT, WAIT, "@P0 BRA `(.L_x_0)"]),
        (False, [PRODUCT, "MOV R76, R72", "STS [R72], R73", "ISETP.GE.AND P0, PT, R72, RZ, PT"]),
        (False, [PRODUCT, NEXT_PRODUCT, WAIT_FOR_ALL_BUT_ONE, "MOV R72, RZ"]),
        (False, [PRODUCT, "BRA `(.L_x_0)", "MOV R72, RZ", ".L_x_0:", WAIT]),
    ],
)
def test_registers_are_followed_along_every_path(races, code):
    lines = [line if line.endswith(":") else f"    /*00a0*/  {line} ;" for line in code]
    assert overwrites_registers("\n".join(lines)) == races


@pytest.mark.parametrize("detector", [races.overwrites_shared_memory, overwrites_registers])
def test_code_that_cannot_be_read_does_not_pass(detector):
    with pytest.raises(RuntimeError, match="cannot read"):
        detector("a product in some later notation")
