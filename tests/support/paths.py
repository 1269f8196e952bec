"""Records which path each of the CPU's entry points takes."""

import importlib
from collections import defaultdict

from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import CpuKernels, instruction_sets


def watch_paths(monkeypatch, instruction_set=None):
    """Returns the set of paths that each entry point has taken so far, by its name."""
    instruction_set = instruction_set or instruction_sets()[0]
    module, taken = importlib.import_module(f"pdconv.kernels._{instruction_set}"), defaultdict(set)
    for name, kernel in vars(module).items():
        if not name.startswith("_"):
            monkeypatch.setattr(module, name, lambda *a, n=name, k=kernel: taken[n].add(k(*a)))
    monkeypatch.setitem(REGISTRY, "cpu", CpuKernels(instruction_set))
    return taken
