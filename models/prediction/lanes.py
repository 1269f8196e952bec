"""Giving each core its own batches.

A decoder that shared a core with one multi-threaded network would hold up all of its threads.
Decoders, encoders and kernels all free the interpreter, so the lanes can be threads.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice

import torch

from ..threads import Item, Result, run_ahead, usable_threads
from .predictor import Predictor


def count_lanes(predictor: Predictor, images: int) -> int:
    """One where a batch depends on the one before, or where lanes would leave cores idle."""
    lanes, preprocessing = min(torch.get_num_threads(), usable_threads()), predictor.preprocessing
    independent = preprocessing.size and not preprocessing.clip_length
    enough = images > (lanes - 1) * predictor.batch_size
    return lanes if predictor.device.type == "cpu" and independent and enough else 1


def in_lanes(
    work: Callable[[list[Item]], Iterable[Result]], items: Iterable[Item], lanes: int, size: int
) -> Generator[Result, None, None]:
    """What `work` makes of each batch of `size` items, in order."""
    source = iter(items)
    batches = iter(lambda: list(islice(source, size)), [])
    before = torch.get_num_threads()
    torch.set_num_threads(before // lanes)  # Threads that start meanwhile take this up too.
    try:
        with closing(
            run_ahead(lambda batch: list(work(batch)), batches, lanes, lanes + 1)
        ) as tasks:
            for _, task in tasks:
                yield from task.result()
    finally:
        torch.set_num_threads(before)
