import sys

import pytest
import torch
from pdconv.models.training.world import World

from ...support.commands import (
    launch,
)
from ...support.runs import TINY, checkpoint


def test_two_ranks_have_one_ranks_gradients(tmp_path, stills, succeeds):
    recipe = ("train", "--data", stills, *TINY, "--batch-size", 10, "--epochs", 1)
    recipe += ("--preset", "short", "--size", 64, "--precision", "fp32")  # It has batch norms.
    succeeds(*recipe, "-o", tmp_path / "one")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
    torchrun += ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    torchrun += ("--local-addr", "127.0.0.1", "-m", "pdconv")
    result = launch(*recipe, "-o", tmp_path / "two", program=torchrun)
    assert result.returncode == 0, result.stderr

    # After one step, Adam's first moment is a tenth of the gradient.
    one, two = (checkpoint(tmp_path / run)["optimizer"]["state"] for run in ("one", "two"))
    assert one.keys() == two.keys() and one[0]["step"] == 1 and one[0]["exp_avg"].any()
    for index, state in one.items():
        error = (state["exp_avg"] - two[index]["exp_avg"]).norm()
        assert error <= 1e-2 * state["exp_avg"].norm() + 1e-6
    one, two = (checkpoint(tmp_path / run)["muon"]["state"] for run in ("one", "two"))
    assert one and one.keys() == two.keys()
    for index, state in one.items():
        momentum = state["momentum_buffer"]
        assert (momentum - two[index]["momentum_buffer"]).norm() <= 1e-2 * momentum.norm() + 1e-6


def test_the_first_ranks_refusal_reaches_the_others(monkeypatch):
    sent = []

    def broadcast(objects):
        sent.append(list(objects))
        objects[:] = sent[0]

    def refuse():
        raise ValueError("holds another run")

    monkeypatch.setattr(torch.distributed, "broadcast_object_list", broadcast)
    for rank, work in enumerate([refuse, None]):
        with pytest.raises(ValueError, match="holds another run"):
            World(torch.device("cpu"), rank, 2).from_leader(work)
