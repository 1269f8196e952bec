"""Flags and output that several subcommands have."""

import sys
from argparse import ArgumentParser

from ..registry import names


def add_network(
    parser: ArgumentParser,
    weights_help: str = "trained weights (default: those that ship with the network)",
) -> None:
    parser.add_argument(
        "--model",
        choices=names(),
        metavar="NAME",
        help=f"{', '.join(names())} (default: the one that --weights records, or sdnet)",
    )
    parser.add_argument("--weights", metavar="FILE", help=weights_help)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1... (default: a GPU if there is one)")


def add_quiet(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-q", "--quiet", dest="progress", action="store_false", help="show no progress"
    )


def report_error(error: BaseException) -> None:
    """One line for each fault."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            report_error(member)
    text = error.message if isinstance(error, BaseExceptionGroup) else str(error)
    text = text or type(error).__name__
    if isinstance(error, OSError) and error.filename and not error.filename2:
        text = f"{error.filename}: {error.strerror}"
    print(f"pdconv: error: {' '.join(text.splitlines())}", file=sys.stderr)
