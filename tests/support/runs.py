"""Small training runs, and what they leave in their folders."""

import torch

TINY = ("--size", 32, "--batch-size", 4, "--option", "width=0.1", "--device", "cpu")
ONE_EPOCH = ("--epochs", 1, "--scales", 1)


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def weights(run):
    return (run / "weights.safetensors").read_bytes()
