"""Progress bars, and running work ahead of its consumer."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


def progress_bar(label: str, total: int | None, unit: str, shown: bool, initial: int = 0) -> Any:
    """A bar with the time left, on stderr. A log file gets it twice a minute."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not shown,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        dynamic_ncols=True,
    )


def run_ahead(
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """Each item with its future, in order. Unlike `pool.map`, only `depth` run ahead."""
    pending: deque[tuple[Item, Future[Result]]] = deque()
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > depth:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        for _, future in pending:
            future.cancel()


def run_now(
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """As `run_ahead`, but on the caller's thread."""
    for item in items:
        future: Future[Result] = Future()
        try:
            future.set_result(work(item))
        except Exception as error:
            future.set_exception(error)
        yield item, future
