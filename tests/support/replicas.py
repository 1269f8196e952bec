"""`nn.DataParallel`'s replication, with copies on the CPU in place of its broadcast to GPUs."""

import sys
from unittest import mock

import torch


def replica(model):
    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors]]

    module = sys.modules["torch.nn.parallel.replicate"]
    with mock.patch.object(module, "_broadcast_coalesced_reshape", broadcast):
        return torch.nn.parallel.replicate(model, [0])[0]
