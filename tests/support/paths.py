"""Records which path each of the CPU's entry points takes."""

from collections import defaultdict

from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import CpuKernels, instruction_sets

from .builds import SANITIZED


def watch_paths(monkeypatch, instruction_set=None):
    """Returns the set of paths that each entry point has taken so far, by its name.

    Under the sanitizers, it watches the kernels that `provider` has put in place.
    """
    kernels = REGISTRY["cpu"] if SANITIZED else CpuKernels(instruction_set or instruction_sets()[0])
    taken, run = defaultdict(set), kernels.run

    def watched(entry, arguments):
        path = run(entry, arguments)
        taken[entry].add(path)
        return path

    monkeypatch.setattr(kernels, "run", watched)
    monkeypatch.setitem(REGISTRY, "cpu", kernels)
    return taken
