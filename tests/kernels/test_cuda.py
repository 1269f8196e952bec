"""What surrounds the kernels: loading, routing, and on a real GPU streams, graphs and devices."""

import subprocess
import sys

import pytest
import torch

import pdconv
from pdconv.kernels import REGISTRY, cuda
from pdconv.ops import journal

from ..support.providers import HAS_GPU, EmulatedKernels, emulated_kernels

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
interpreted = pytest.mark.skipif(HAS_GPU, reason="beside a GPU, Triton does not interpret")
emulated = pytest.mark.parametrize("provider", ["emulated"], indirect=True)


def test_importing_starts_neither_triton_nor_cuda():
    program = (
        "import sys, torch; had = 'triton' in sys.modules; import pdconv; "
        "assert ('triton' in sys.modules) == had and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_products_decline_old_gpus_and_missing_triton(monkeypatch):
    monkeypatch.setattr(cuda, "_capability", {0: (7, 5), 1: (8, 0)}.get)
    assert not cuda._has_tensor_cores(0) and cuda._has_tensor_cores(1)
    kernels = cuda.CudaKernels("no module")
    assert kernels.lack("dense") is None
    monkeypatch.setattr(cuda, "_has_triton", lambda: False)
    assert "not installed" in kernels.lack("dense")


@interpreted
def test_tritons_kernels_work_without_the_cuda_module(monkeypatch):
    layer, x = pdconv.DiffBlock2d(4, 6), torch.randn(1, 4, 3, 5)
    expected = layer(x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setitem(REGISTRY, "cpu", EmulatedKernels("the CUDA kernels were not built"))
    monkeypatch.setattr(journal, "_warned", set())
    with pytest.warns(UserWarning, match="were not built") as warnings:
        training = pdconv.explain(layer, x)
        with torch.no_grad():
            inference = pdconv.explain(layer, x)
            torch.testing.assert_close(layer(x), expected)
    assert sum("were not built" in str(warning.message) for warning in warnings) == 1
    assert [(c.operator, c.backward) for c in training if c.native] == [("dense", "Triton")] * 2
    assert [(c.operator, c.forward) for c in inference if c.native] == [("block", "Triton")]


@interpreted
@emulated
def test_a_block_too_wide_for_the_chip_is_refused(provider):
    with pytest.raises(RuntimeError, match="257 channels"):
        pdconv.DiffBlock2d(257, 257)(torch.zeros(1, 257, 1, 1))


@interpreted
@emulated
def test_the_routing_compiles_into_one_graph(provider, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    graphs, layer, x = [], pdconv.DiffBlock2d(4, 4), torch.randn(1, 4, 3, 3)
    record = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    with pdconv.backend("auto"):
        assert torch.equal(torch.compile(layer, backend=record, fullgraph=True)(x), layer(x))
    assert "pdconv.block" in graphs[0]


@emulated
def test_a_failed_launch_names_the_cure(provider, monkeypatch):
    monkeypatch.setattr(emulated_kernels(), "device", 1)
    with pytest.raises(RuntimeError, match="TORCH_CUDA_ARCH_LIST"):
        pdconv.CPDC2d(2, 2, groups=2)(torch.zeros(1, 2, 3, 3))


def make_step(device):
    """A training step that runs every kind of kernel, and its input."""
    torch.manual_seed(0)
    layer = pdconv.DiffBlock2d(24, 48, downsample=True, norm=True).to(device)
    x = torch.randn(4, 24, 40, 40).to(device).requires_grad_()

    def step():
        with pdconv.backend("native"):
            y = layer(x)
        return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]

    return step, x


@needs_gpu
def test_side_streams_and_graph_capture():
    step, x = make_step("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        aside = step()
    torch.cuda.current_stream().wait_stream(stream)
    torch.testing.assert_close(aside, step(), rtol=0, atol=0)
    with torch.cuda.graph(graph):
        replayed = step()
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_gpu_that_is_not_the_current_one():
    first, second = (make_step(device)[0]() for device in ("cuda:0", "cuda:1"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(first, second, rtol=1e-2, atol=1e-2, check_device=False)


@needs_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 16])
def test_more_than_2_to_the_31_elements(layout, groups):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("the GPU has too little memory")
    layer = pdconv.CPDC2d(16, 16, padding=1, groups=groups).cuda().half()
    x = torch.empty(129, 16, 1024, 1024, dtype=torch.half, device="cuda", memory_format=layout)
    with torch.no_grad(), pdconv.backend("native"):
        assert torch.equal(layer(x.normal_())[-1:], layer(x[-1:]))
