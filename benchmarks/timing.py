"""Clocks, and the interleaving of the sides."""

import gc
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple

import torch

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # runs something once and returns its seconds


class Effort(NamedTuple):
    rounds: int = 5  # at least this many,
    seconds: float = 0.7  # and more until this much time has passed
    turn: float = 0.02  # in a round, a side repeats for this long
    pause: float = 0.0  # before a turn, for the last side's threads to stop spinning


class Time(NamedTuple):
    """In seconds, over a side's turns."""

    median: float
    fastest: float


def wall_clock(call: Call) -> Stopwatch:
    def stopwatch() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return stopwatch


def cuda_events(call: Call) -> Stopwatch:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def stopwatch() -> float:
        torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return stopwatch


def cuda_graph(call: Call) -> Stopwatch:
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return cuda_events(graph.replay)


# By device type, its clocks by name. The first times calls as they are.
CLOCKS: dict[str, dict[str, Callable[[Call], Stopwatch]]] = {
    "cpu": {"": wall_clock},
    "cuda": {"eager": cuda_events, "graph": cuda_graph},
}


def interleave(stopwatches: Mapping[str, Stopwatch], effort: Effort) -> dict[str, Time]:
    """The sides take turns, so that a slow spell hits them all."""
    turns: dict[str, list[float]] = {name: [] for name in stopwatches}
    names = list(stopwatches)
    rounds = 0
    deadline = time.perf_counter() + effort.seconds
    gc.disable()
    try:
        while rounds < effort.rounds or time.perf_counter() < deadline:
            for name in names[:: -1 if rounds % 2 else 1]:
                if effort.pause:
                    time.sleep(effort.pause)
                turns[name].append(_turn(stopwatches[name], effort.turn))
            rounds += 1
    finally:
        gc.enable()
    return {name: Time(median(samples), min(samples)) for name, samples in turns.items()}


def _turn(stopwatch: Stopwatch, seconds: float) -> float:
    deadline = time.perf_counter() + seconds
    samples = [stopwatch()]
    while time.perf_counter() < deadline:
        samples.append(stopwatch())
    return median(samples)
