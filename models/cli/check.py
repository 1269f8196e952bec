"""Show what was built and which backend each device gets, and verify the kernels."""

from argparse import ArgumentParser


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run() -> int:
    from pdconv.diagnostics import check

    return 0 if check() else 1
