"""The GPU's chunks, its deterministic mode, and its streams and devices."""

from dataclasses import replace

import pytest
import torch

from pdconv.functional import deform_conv2d
from pdconv.kernels import cuda_deform

from ..support.deform_cases import (
    LAYOUTS,
    Case,
    arranged,
    assert_near,
    each_kind,
    ours,
    plain,
    step,
)
from ..support.providers import on_gpu_kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@on_gpu_kernels
@each_kind
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("values", [27, 3000])
def test_chunks_of_images(provider, monkeypatch, either_mode, case, layout, values):
    monkeypatch.setattr(cuda_deform, "CHUNK_VALUES", values)
    case = replace(case, batch=3, size=(7, 8), window={"stride": 2, "padding": (1, 2)})
    tensors, grad = arranged(case, layout)
    assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))


@on_gpu_kernels
@pytest.mark.parametrize("groups", [1, 136])
def test_more_channels_than_a_warp_takes_at_once(provider, groups):
    case = Case(1, 136, 136, (3, 3), groups=groups)
    tensors, grad = case.tensors()
    assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))


@on_gpu_kernels
@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 4), (32, 8), (24, 6)])
def test_a_team_turns_to_several_groups(provider, small_gpu, groups, offset_groups):
    """There are enough blocks for that, which take four groups each, or three of the six."""
    channels = 4 * offset_groups
    case = Case(25, channels, channels, (2, 3), (2, 5), groups, offset_groups, {"padding": (1, 2)})
    tensors, grad = arranged(case, LAYOUTS[1])
    assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))


@on_gpu_kernels
@each_kind
def test_dense_tensors_at_unaligned_addresses(provider, case):
    def unaligned(x):
        x = LAYOUTS[1](x)
        room = torch.empty(x.numel() + 1, dtype=x.dtype, device=provider)
        return room.as_strided(x.shape, x.stride(), 1).copy_(x)

    results = ours(*arranged(case, unaligned), case.window, provider)
    assert_near(results, plain(*case.tensors(), case.window))


@on_gpu_kernels
@each_kind
def test_deterministic_mode_leaves_nothing_to_the_order_of_threads(provider, either_mode, case):
    """Equal images fall to different warps and blocks, which list their samples in other orders."""
    tensors, grad = arranged(replace(case, batch=1), LAYOUTS[1], torch.float32)
    for name in ("input", "offset", "mask"):
        tensors[name] = tensors[name].repeat(4, 1, 1, 1)
    first, second = (ours(tensors, grad.repeat(4, 1, 1, 1), case.window, provider) for _ in "12")
    if torch.are_deterministic_algorithms_enabled():
        assert all(torch.equal(image, first["input"][0]) for image in first["input"])
    else:
        del first["input"]
    assert all(torch.equal(first[name], second[name]) for name in first)


@needs_gpu
@each_kind
def test_the_last_gpu_on_a_side_stream_under_graph_capture(case):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    tensors, grad = case.tensors()
    expected = plain(tensors, grad, case.window)
    assert_near(ours(tensors, grad, case.window, device), expected)
    inputs, grad = {name: x.to(device) * 0 for name, x in tensors.items()}, grad.to(device)
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(deform_conv2d, inputs, grad, case.window)
        with torch.cuda.graph(graph, stream=stream):
            results = step(deform_conv2d, inputs, grad, case.window)
        for name, x in tensors.items():
            inputs[name].copy_(x)
        graph.replay()
    assert_near({name: x.cpu() for name, x in results.items()}, expected)
