"""Python threads, forked workers and distributed ranks."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pdconv

from ..support.layers import LAYERS, enlarged, made, step
from ..support.oracle import assert_matches

THREADS = 4


def in_threads(work):
    """Starts `work(index)` in all threads at once, and has Python switch among them often."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(index):
        start.wait(60)
        return work(index)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", LAYERS)
def test_threads_share_a_layer(name):
    layer, inputs = made(name).eval(), [enlarged(name, index) for index in range(THREADS)]

    def work(index):
        return [
            torch.autograd.grad(layer(inputs[index]).sin().sum(), list(layer.parameters()))
            for _ in range(3)
        ]

    torch.testing.assert_close(in_threads(work), [work(index) for index in range(THREADS)])


def test_each_thread_has_its_own_backend():
    inside = threading.Barrier(THREADS)

    def work(index):
        before = pdconv.get_backend()
        with pdconv.backend("reference" if index % 2 else "native"):
            inside.wait(60)
            during = pdconv.get_backend()
            inside.wait(60)
        return before, during, pdconv.get_backend()

    with pdconv.backend("reference"):
        assert in_threads(work) == [
            ("auto", "reference" if index % 2 else "native", "auto") for index in range(THREADS)
        ]


def test_threads_in_different_modes_fill_the_same_caches():
    def work(index):
        for number in range(10):
            options = {"theta": 0.501 + number / 100, "dilation": 1 + number, "padding": "same"}
            layer, x = pdconv.DiffConv2d(2, 2, **options).double(), torch.randn(1, 2, 5, 5).double()
            with pdconv.backend("reference" if index < 2 else "native"):
                with torch.inference_mode(index % 2 == 0):
                    layer(x)
                assert_matches(layer, x, 1e-10)

    in_threads(work)


class Filtered(torch.utils.data.Dataset):
    def __init__(self):
        self.cases = [(made(name), enlarged(name)) for name in LAYERS]

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, index):
        layer, x = self.cases[index]
        return step(copy.deepcopy(layer), x)


def fork_workers(_):
    torch.set_num_threads(2)
    dataset = Filtered()
    expected = [dataset[index] for index in range(len(dataset))]
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork", timeout=300)
    torch.testing.assert_close(list(loader), expected)


def test_workers_forked_after_the_parent_has_used_its_threads():
    # A new parent, as autograd refuses forks once another test has started its device threads.
    torch.multiprocessing.spawn(fork_workers)


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for name, (_, shape) in LAYERS.items():
        torch.manual_seed(0)
        layer, inputs = made(name), torch.randn(2, *shape, dtype=torch.float64)
        alone = copy.deepcopy(layer)
        parallel = DistributedDataParallel(layer, gradient_as_bucket_view=True)
        for _ in range(2):  # DDP finds unused parameters only in the next step
            for model, shares in ((parallel, inputs[rank : rank + 1]), (alone, inputs)):
                model.zero_grad()
                (sum(model(x).sin().sum() for x in shares) / len(shares)).backward()
            torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, alone)))
    dist.destroy_process_group()


def test_distributed_data_parallel_averages_the_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def test_a_thread_trains_rightly_while_another_compiles():
    layer, x = made("block_norm"), torch.randn(LAYERS["block_norm"][1]).double()

    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_matches, layer, x, 1e-10).result()
        return graph

    assert torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)(torch.ones(1)) == 2
    assert layer.depthwise.logits.grad is not None
