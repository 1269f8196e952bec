"""Every implementation's values and gradients. The sanitizers run this file too."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from pdconv.functional import deform_conv2d

from ..support.deform_cases import (
    KINDS,
    LAYOUTS,
    TOLERANCES,
    Case,
    arranged,
    assert_near,
    cases,
    channels_last,
    each_kind,
    ours,
    plain,
    torchvisions,
)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@settings(max_examples=25)
@given(case=cases())
def test_outputs_and_gradients_match_torchvision(provider, layout, case):
    tensors, grad = arranged(case, layout)
    expected = torchvisions(tensors, grad, case.window)
    assert_near(ours(tensors, grad, case.window, provider), expected)


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_any_strides_and_dtype(provider, either_mode, case, layout, dtype):
    tensors, grad = arranged(case, layout, dtype)
    results = ours(tensors, grad, case.window, provider)
    assert {x.dtype for x in results.values()} == {dtype}
    assert_near(results, plain(tensors, grad, case.window), TOLERANCES[dtype])


@each_kind
def test_expanded_tensors(provider, case):
    tensors, grad = arranged(case, lambda x: x[:1, ..., :1].expand_as(x) if x.dim() == 4 else x)
    assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))


@each_kind
@pytest.mark.parametrize("name", ["input", "offset", "mask", "weight", "bias"])
def test_each_gradient_alone(provider, either_mode, case, name):
    tensors, grad = case.tensors()
    results = ours(tensors, grad, case.window, provider, [name])
    assert_near(results, plain(tensors, grad, case.window))


@each_kind
def test_the_inputs_layout_is_kept(provider, case):
    tensors, grad = case.tensors()
    tensors["input"] = channels_last(tensors["input"])
    results = ours(tensors, grad, case.window, provider)
    for name in ("output", "input"):
        assert results[name].is_contiguous(memory_format=torch.channels_last)


def test_the_gradient_at_whole_positions_is_the_right_hand_difference(provider, either_mode):
    positions = torch.tensor([-1.001, -1, -0.5, 0, 1, 2, 2.5, 3])
    tensors = {
        "input": torch.tensor([10.0, 20, 40]).expand(8, 1, 1, 3),
        "offset": torch.stack([0 * positions, positions], 1)[..., None, None],
        "weight": torch.ones(1, 1, 1, 1),
    }
    results = ours(tensors, torch.ones(8, 1, 1, 1), {"stride": 3}, provider)
    assert results["output"].flatten().tolist() == [0, 0, 5, 10, 20, 40, 20, 0]
    assert results["offset"][:, 1].flatten().tolist() == [0, 10, 10, 10, 20, -40, -40, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("outputs", [1, 2], ids=["depthwise", "dense"])
def test_a_small_offset_survives_on_a_wide_image(provider, dtype, outputs):
    stripes = (torch.arange(1100, device=provider) % 2).to(dtype).expand(1, 1, 1, -1)
    offset = stripes.new_tensor([0, 0.25]).view(1, 2, 1, 1).expand(-1, -1, -1, 1100)
    y = deform_conv2d(stripes, offset, stripes.new_ones(outputs, 1, 1, 1))
    assert y[0, -1, 0].tolist() == [0.25, 0.75] * 550


@each_kind
def test_fp32_offsets_keep_their_precision_beside_16_bit_input(provider, case):
    tensors, grad = arranged(case, channels_last, torch.float32)
    tensors["input"], grad = tensors["input"].half(), grad.half()
    results = ours(tensors, grad, case.window, provider)
    assert (results["output"].dtype, results["offset"].dtype) == (torch.float16, torch.float32)
    assert_near(results, plain(tensors, grad, case.window), TOLERANCES[torch.float16])


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_far_samples_are_zero(provider, either_mode, case, dtype):
    tensors, grad = arranged(case, channels_last, dtype)
    far = torch.tensor([65000, 2**30 - 64, 2**30, 2**31, 2**32, 2**63, 1e30, torch.inf])
    far, offset = torch.cat([far, -far]), tensors["offset"]
    chosen = torch.rand(offset.shape) < 0.3
    wild = far[torch.randint(len(far), offset.shape)].to(dtype)
    results = ours(tensors | {"offset": wild.where(chosen, offset)}, grad, case.window, provider)
    tame = tensors | {"offset": offset.masked_fill(chosen, 100)}
    assert_near(results, torchvisions(tame, grad, case.window), TOLERANCES.get(dtype, 1e-12))


@each_kind
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_offset_stays_in_its_own_pixel(provider, either_mode, case, axis):
    case = replace(case, offset_groups=1)
    tensors, grad = arranged(case, torch.Tensor.contiguous, torch.float32)
    tensors["offset"][1, 6 + axis, 2, 3] = torch.nan
    results = ours(tensors, grad, case.window, provider)
    assert results["output"][1, :, 2, 3].isnan().all()
    for name in ("output", "offset", "mask"):
        results[name][1, :, 2, 3] = 0
    for name in ("output", "offset", "mask", "input"):
        assert results[name].isfinite().all(), name


@each_kind
def test_an_infinite_pixel_reaches_only_the_samples_that_touch_it(provider, case):
    tensors, grad = case.tensors()
    tensors["input"][0, 0, 0, 0] = tensors["input"][1, -1, -1, -1] = torch.inf
    results, expected = (
        ours(tensors, grad, case.window, provider),
        plain(tensors, grad, case.window),
    )
    for name, result in results.items():
        assert torch.equal(result.isfinite(), expected[name].isfinite()), name


@pytest.mark.parametrize("batch", [33, 80])
def test_any_batch_size(provider, batch):
    case = Case(batch=batch, size=(2, 2))
    tensors, grad = case.tensors()
    assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))


def test_an_empty_batch_gives_zero_weight_gradients(provider):
    case = Case(batch=0)
    results = ours(*case.tensors(), case.window, provider)
    assert results["output"].shape == (0, 6, 5, 6)
    assert not results["weight"].any() and not results["bias"].any()


def test_strides_past_32_bits(provider):
    """Only the pages that are touched take memory."""
    case = replace(KINDS["dense"], absent=("bias",))
    tensors, grad = arranged(case, channels_last, torch.float16)
    room = torch.empty(2**31 + 4096, dtype=torch.float16, device=provider)
    expected, start = plain(tensors, grad, case.window), 0
    for name in ("input", "offset", "mask"):
        x = tensors[name]
        tensors[name] = room.as_strided(x.shape, (2**31, *x.stride()[1:]), start).copy_(x)
        start += x[0].numel()
    assert_near(ours(tensors, grad, case.window, provider), expected, TOLERANCES[torch.float16])
