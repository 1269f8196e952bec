"""Giving each core its own batches.

A decoder that shared a core with one multi-threaded network would hold up all of its threads.
Decoders, encoders and kernels all free the interpreter, so each core needs only a thread.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice

import torch

from ..threads import Item, Result, run_ahead, usable_threads
from .predictor import Predictor


def count_batch_threads(predictor: Predictor, images: int) -> int:
    """One where a batch depends on the one before, or where more would leave cores idle."""
    threads = min(torch.get_num_threads(), usable_threads())
    independent = predictor.preprocessing.size and not predictor.preprocessing.clip_length
    enough = images > (threads - 1) * predictor.batch_size
    return threads if predictor.device.type == "cpu" and independent and enough else 1


def on_batch_threads(
    work: Callable[[list[Item]], Iterable[Result]],
    items: Iterable[Item],
    threads: int,
    size: int,
    weigh: Callable[[list[Item]], int],
) -> Generator[Result, None, None]:
    """What `work` makes of each batch of `size` items, in order."""
    source = iter(items)
    batches = iter(lambda: list(islice(source, size)), [])
    before = torch.get_num_threads()
    torch.set_num_threads(before // threads)  # Threads that start meanwhile take this up too.
    try:
        tasks = run_ahead(lambda batch: list(work(batch)), batches, threads, threads + 1, weigh)
        with closing(tasks):
            for _, task in tasks:
                yield from task.result()
    finally:
        torch.set_num_threads(before)
