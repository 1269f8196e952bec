"""The `pdconv` command. Each subcommand is a thin layer over one Python function."""

import argparse
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NoReturn

from PIL import Image
from tqdm import tqdm

from ..notices import Notice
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
    run = arguments.pop("run")
    if argv is None:  # The process is ours.
        keep_freed_memory(one_arena=True)
        # A run may be killed at any moment, and PyTorch would report its loaders' deaths as faults.
        if run is not train.run:
            _stop_in_good_order()
    traceback = arguments.pop("traceback", False)
    try:
        with _printing_notices():
            return run(**arguments)
    except KeyboardInterrupt as stop:
        print("pdconv: interrupted", file=sys.stderr)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except Exception as error:
        if traceback:
            raise
        report_error(error)
        return 1


def _stop_in_good_order() -> None:
    """Has `kill` and a closed terminal end the command as Ctrl-C does, leaving no partial file."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice.
        raise KeyboardInterrupt(number)

    for number in (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP")):
        if number and signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, stop)


@contextmanager
def _printing_notices() -> Iterator[None]:
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
            if category is Notice:
                tqdm.write(f"pdconv: warning: {' '.join(str(message).splitlines())}", sys.stderr)
            else:
                show_others(message, category, *place)

        warnings.showwarning = show  # type: ignore[assignment]
        warnings.simplefilter("always", Notice)
        # Our own pixel limit is the one that holds.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        yield
