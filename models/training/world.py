"""This process's place among those that `torchrun` started, if it did."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pdconv

from ..runtime import choose_device
from ..threads import FILE_FAULTS

Result = TypeVar("Result")
# The other ranks wait while the first validates or fills the cache.
PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    ranks: int = 1

    @property
    def leads(self) -> bool:
        """Only the first rank writes to the run's folder and the terminal."""
        return self.rank == 0

    def synchronised(self, network: nn.Module) -> nn.Module:
        """Pools the gradients and the norms' statistics, so that ranks learn as one would."""
        if self.ranks == 1:
            return network
        pdconv.synchronize_norms(network)
        return nn.parallel.DistributedDataParallel(network)

    def mean(self, value: Tensor) -> float:
        if self.ranks > 1:
            value = value.detach() / self.ranks
            dist.all_reduce(value)
        return value.item()

    def from_leader(self, work: Callable[[], Result]) -> Result:
        """What `work` returns or refuses on the first rank, so that machines share no disk."""
        if self.ranks == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except FILE_FAULTS as refusal:  # The others would be left waiting.
                outcome[1] = refusal
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield World(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
