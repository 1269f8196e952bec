"""Flags and output that several subcommands have."""

import json
import sys
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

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
    parser.add_argument(
        "--option",
        dest="options",
        action=_NetworkOption,
        metavar="KEY=VALUE",
        help="an option of the network, such as width=0.5 or branches=baseline",
    )


class _NetworkOption(Action):
    """Gathers KEY=VALUE into a dictionary. The value is JSON in either case, or else plain text."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, text: Any, flag: str | None = None
    ) -> None:
        key, equals, value = text.partition("=")
        if not equals:
            raise ArgumentError(self, f"expected KEY=VALUE, not {text}")
        with suppress(json.JSONDecodeError):
            value = json.loads("null" if value.lower() == "none" else value.lower())
        vars(namespace).setdefault(self.dest, {})[key] = value


def add_mask_values(parser: ArgumentParser) -> None:
    form: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "VALUE"}
    parser.add_argument(
        "--object-values",
        help="the masks' values that are the object: numbers, ranges as 1-20, colours as '#800000'",
        **form,
    )
    parser.add_argument("--ignore-values", help="the masks' values that do not count", **form)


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
