"""Running work on threads, a bounded way ahead of its consumer."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from . import memory
from .progress import progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREADS = 8
# One file's failure, which need not stop the others.
FILE_FAULTS = (OSError, ValueError, memory.OutOfMemory)


def usable_threads() -> int:
    """One for each core that this process may run on, up to `MAX_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def run_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    depth: int,
    weigh: Callable[[Item], int],
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """Each item with its future, in order. Unlike `Executor.map`, only `depth` run ahead.

    Fewer do if the bytes that `weigh` gives them would pass `QUEUE_BYTES`, but always one.
    Closing the generator waits for the work that has started, and drops the rest.
    """
    pending: deque[tuple[Item, Future[Result]]] = deque()
    weights: deque[int] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            weights.append(weigh(item))
            while pending and sum(weights) > memory.QUEUE_BYTES:
                weights.popleft()
                yield pending.popleft()
            pending.append((item, pool.submit(work, item)))
            if len(pending) > depth:
                weights.popleft()
                yield pending.popleft()
        while pending:
            yield pending.popleft()
        pool.shutdown()  # The consumer may not have waited for the last ones.
    finally:
        pool.shutdown(cancel_futures=True)


def each_image(
    label: str,
    work: Callable[[Item], Result],
    items: Sequence[Item],
    progress: bool,
    weigh: Callable[[Item], int],
) -> Generator[tuple[Item, Result | Exception], None, None]:
    """Each item with its result or its fault, in order, from every core and under a bar."""
    threads = usable_threads()
    tasks = run_ahead(lambda item: attempt(work, item), items, threads, 4 * threads, weigh)
    with progress_bar(label, len(items), "image", progress) as bar, closing(tasks):
        for item, task in tasks:
            yield item, task.result()
            bar.update()


def attempt(work: Callable[[Item], Result], item: Item) -> Result | Exception:
    """The result, or else the file's fault."""
    try:
        return work(item)
    except FILE_FAULTS as fault:
        # Its frames, and its cause's, would keep the file's pixels in memory until the end.
        fault.__cause__ = None
        fault.__context__ = None
        return fault.with_traceback(None)
