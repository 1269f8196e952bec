"""Telling the user what they must know although the work goes on."""

import warnings


class Notice(UserWarning):
    """The commands print each as one line, even with `--quiet`."""


def notify(text: str) -> None:
    warnings.warn(text, Notice, stacklevel=2)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
