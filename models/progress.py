"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm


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
