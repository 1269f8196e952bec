"""The cores of DCNv3 and DCNv4 on every implementation. The sanitizers run this file too."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from pdconv.kernels.cpu import instruction_sets

from ..support.dcn_cases import VERSIONS, Case, cases
from ..support.deform_cases import TOLERANCES, assert_near, scattered
from ..support.paths import watch_paths

each_version = pytest.mark.parametrize("case", VERSIONS.values(), ids=VERSIONS)
# With several tiles, slabs and rounds of images for the CPU's threads to share.
LARGER = {
    "long rows": Case(3, 1, (3, 130), 5, 2),
    "narrow groups": Case(3, 1, (29, 31), 3, 2),
    "one wide group": Case(4, 1, (9, 11), 83, 1, offset_scale=2.0),
    "several rounds": Case(3, 7, (12, 13), 150, 2, remove_center=True),
}


@settings(max_examples=30)
@given(case=cases())
def test_outputs_and_gradients_match_the_definition(provider, case):
    tensors, grad = case.tensors()
    assert_near(case.ours(tensors, grad, provider), case.expected(tensors, grad))


@each_version
@pytest.mark.parametrize("layout", [torch.clone, scattered])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_any_strides_and_dtype(provider, either_mode, case, layout, dtype):
    tensors, grad = case.tensors(dtype)
    results = case.ours({name: layout(x) for name, x in tensors.items()}, layout(grad), provider)
    assert {x.dtype for x in results.values()} == {dtype}
    assert results["output"].is_contiguous()
    assert_near(results, case.expected(tensors, grad), TOLERANCES[dtype])


@each_version
def test_each_gradient_alone(provider, case):
    tensors, grad = case.tensors()
    for name in tensors:
        assert_near(case.ours(tensors, grad, provider, [name]), case.expected(tensors, grad))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fields", [None, torch.float32], ids=str)
def test_a_small_offset_survives_on_a_wide_image(provider, dtype, fields):
    stripes = (torch.arange(1100, device=provider) % 2).to(dtype).view(1, 1, -1, 1)
    offset = stripes.new_tensor([0.125, 0], dtype=fields).expand(1, 1, 1100, 2)
    y = Case().function(stripes, offset, torch.ones_like(stripes), 1, 1, 0, 1, 1, 2.0)
    assert y.flatten().tolist() == [0.25, 0.75] * 550


def test_wild_offsets_stay_in_their_own_pixel(provider, either_mode):
    case = Case(offset_scale=2.0)
    tensors, grad = case.tensors(torch.float32)
    tensors["offset"][0, 1, 1, :4] = 100
    expected = case.expected(tensors, grad)
    tensors["offset"][0, 1, 1, :4] = torch.tensor([torch.inf, -1e38, 65000, -(2**31)])
    assert_near(case.ours(tensors, grad, provider), expected, 1e-5)
    tensors["offset"][0, 1, 1, 0] = torch.nan
    results = case.ours(tensors, grad, provider)
    assert results["output"].isnan().nonzero().tolist() == [[0, 1, 1, c] for c in range(8)]
    assert results["input"].isfinite().all()


def test_samples_that_all_meet_in_one_place(provider, either_mode):
    case = Case(size=(9, 11), width=2, group=1, kernel_size=(1, 1), pad=(0, 0))
    tensors, grad = case.tensors()
    rows, columns = torch.meshgrid(torch.arange(9.0), torch.arange(11.0), indexing="ij")
    tensors["offset"][:] = 2.25 - torch.stack([columns, rows], 2)
    assert_near(case.ours(tensors, grad, provider), case.expected(tensors, grad))


@each_version
def test_an_empty_batch(provider, case):
    tensors, grad = replace(case, batch=0).tensors()
    assert case.ours(tensors, grad, provider)["output"].shape == grad.shape


@pytest.mark.parametrize("provider", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", LARGER.values(), ids=LARGER)
def test_any_thread_count_gives_the_same_bits(provider, set_threads, case):
    tensors, grad = case.tensors(torch.float32)
    set_threads(1)
    first = case.ours(tensors, grad)
    assert_near(first, case.expected(tensors, grad), 5e-6)
    for threads in (3, 8, 13):
        set_threads(threads)
        assert_near(case.ours(tensors, grad), first, 0)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float64, *TOLERANCES], ids=str)
def test_every_instruction_set(monkeypatch, set_threads, instruction_set, dtype):
    set_threads(1)
    taken = watch_paths(monkeypatch, instruction_set)
    for case in (*VERSIONS.values(), Case(width=1), LARGER["one wide group"]):
        tensors, grad = case.tensors(dtype)
        expected = case.expected(tensors, grad)
        assert_near(case.ours(tensors, grad), expected, TOLERANCES.get(dtype, 1e-12))
    assert taken["aggregate_forward"] == taken["aggregate_backward"] == {"sampled sum"}
    set_threads(3)
    assert_near(case.ours(tensors, grad), expected, TOLERANCES.get(dtype, 1e-12))
    assert (
        "sampled sum in shared planes" in taken["aggregate_forward"] & taken["aggregate_backward"]
    )
