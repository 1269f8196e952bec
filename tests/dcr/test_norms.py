"""Batch norms in every state that users put them in, and across ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import pdconv

from ..support.oracle import assert_matches, randomised


def freeze_one(norms):
    norms[1].eval()


def average_evenly(norms):
    for norm in norms:
        norm.momentum = None


def drop_the_counters(norms):
    for norm in norms:
        norm.num_batches_tracked = None
    norms[0].momentum = None


def swap_kinds(norms):
    norms[0] = nn.BatchNorm2d(4, eps=0.1, momentum=0.5, affine=False)
    norms[1] = nn.BatchNorm2d(4, track_running_stats=False)
    norms[2] = FrozenBatchNorm2d(4)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("change", [freeze_one, average_evenly, drop_the_counters, swap_kinds])
def test_norms_that_users_have_changed(groups, change, backend):
    layer = pdconv.DiffConv2d(4, 4, padding=1, groups=groups, norm=True)
    change(layer.norms)
    layer = randomised(layer).double()
    for _ in range(3):
        layer.zero_grad()
        with pdconv.backend(backend):
            assert_matches(layer, torch.randn(2, 4, 5, 6).double(), 1e-10)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_function(training):
    ours = randomised(nn.BatchNorm3d(5)).double().train(training)
    theirs, x = copy.deepcopy(ours), torch.randn(2, 5, 3, 4, 6).double().requires_grad_()
    results = []
    for norm, y in (
        (ours, pdconv.functional.batch_norm(x, ours, relu=True)),
        (theirs, theirs(x).relu()),
    ):
        results.append(
            (y, torch.autograd.grad(y.sin().sum(), (x, *norm.parameters())), norm.state_dict())
        )
    torch.testing.assert_close(*results)


class Renamed(nn.BatchNorm2d):
    pass


class OwnMaths(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean((0, 2, 3), keepdim=True)


def network():
    torch.manual_seed(1)
    layers = [
        pdconv.DiffConv2d(3, 4, norm=True),
        pdconv.DiffBlock2d(4, 4, norm=True),
        nn.BatchNorm2d(4),
        BatchNormAct2d(4, momentum=None),
        Renamed(4),
        nn.Flatten(2),
        nn.BatchNorm1d(4),
    ]
    return randomised(nn.Sequential(*layers)).double()


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    x = 100 + torch.randn(5, 3, 6, 7).double()
    for synchronise, depth, cut in (
        (pdconv.synchronize_norms, 7, 2),
        (pdconv.synchronize_norms, 7, 0),
        (nn.SyncBatchNorm.convert_sync_batchnorm, 2, 2),
    ):
        whole, shared = network()[:depth], copy.deepcopy(synchronise(network()[:depth]))
        part = slice(cut, None) if rank else slice(cut)
        expected = whole(x)
        # Ranks whose trials end differently still make the same collectives.
        with pdconv.backend("reference" if rank and cut else "auto"):
            y = shared(x[part])
        expected.sin().sum().backward()
        y.sin().sum().backward()
        torch.testing.assert_close(y, expected[part])
        torch.testing.assert_close(shared.state_dict(), whole.state_dict())
        for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
            dist.all_reduce(ours.grad)
            torch.testing.assert_close(ours.grad, theirs.grad)
        torch.testing.assert_close(pdconv.fold(shared.eval())(x), whole.eval()(x))
    with pytest.raises(TypeError, match="OwnMaths cannot be synchronised"):
        pdconv.synchronize_norms(OwnMaths(3))(x)
    dist.destroy_process_group()


def test_two_ranks_match_one_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2, join=False)
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0, 0]
