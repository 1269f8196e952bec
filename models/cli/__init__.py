"""The `pdconv` command. Each subcommand is a thin layer over one Python function."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from PIL import Image

from . import check, evaluate, export, predict, train
from .allocator import keep_freed_memory
from .common import report_error

COMMANDS = (predict, evaluate, train, export, check)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pdconv: error: {message} (see `{self.prog} --help`)\n")


def make_parser() -> Parser:
    parser = Parser(prog="pdconv", description="Saliency and edge networks on fused kernels.")
    parser.add_argument("--version", action="version", version=f"pdconv {version('pdconv')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__,
            description=module.__doc__,
            # A flag that is not given leaves the Python function's default in force.
            argument_default=argparse.SUPPRESS,
        )
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, and returns the exit status."""
    arguments = vars(make_parser().parse_args(argv))
    if argv is None:  # The process is ours.
        keep_freed_memory(one_arena=True)
    run, traceback = arguments.pop("run"), arguments.pop("traceback", False)
    try:
        with warnings.catch_warnings():
            # Our own pixel limit is the one that holds.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            return run(**arguments)
    except KeyboardInterrupt:
        print("pdconv: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if traceback:
            raise
        report_error(error)
        return 1
