"""Providers whose kernels are on trial, with a clock and faults that a test sets."""

from collections import Counter

from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import CpuKernels, instruction_sets
from pdconv.ops import journal, routing, trials

from . import builds
from .providers import EmulatedKernels


class OnTrial:
    """No real time is read: a stretch lasts its first kernel's `pace`, or 1 ms with none."""

    on_trial = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pace, self.faults, self.calls = {"block": 0.25, "round": 0.9}, {}, Counter()
        self.machine, self.is_capturing = "a GPU", False
        self._now, self._paces = 0.0, []

    def run(self, entry, arguments):
        self.calls[entry] += 1
        self._paces.append(self.pace.get(entry.partition("_")[0], 0.5))
        path = super().run(entry, arguments)
        self.faults.get(entry, lambda *_: None)(*arguments)
        return path

    def clock(self):
        self._now += [*self._paces, 1][0] / 1000
        self._paces.clear()
        return self._now

    def identity(self, device):
        return self.machine

    def capturing(self):
        return self.is_capturing


class QuickKernels(OnTrial, CpuKernels):
    pass


class EmulatedOnTrial(OnTrial, EmulatedKernels):
    pass


def start_process(monkeypatch, emulated=False):
    """Kernels for the CPU's tensors, in a process that remembers nothing but what is on disk."""
    if emulated:
        kernels = EmulatedOnTrial(builds.load("cuda", "_cuda"))
    else:
        kernels = QuickKernels(instruction_sets()[0])
    monkeypatch.setitem(REGISTRY, "cpu", kernels)
    monkeypatch.setattr(trials, "perf_counter", kernels.clock)
    monkeypatch.setattr(trials, "_process", trials._Process())
    monkeypatch.setattr(journal, "_warned", set())
    routing._routes.clear()
    return kernels
