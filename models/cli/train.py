"""Train a network on photos or videos with masks. Run it again to resume."""

import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from contextlib import suppress
from dataclasses import fields
from typing import Any

from ..training.recipes import PRESETS, Recipe
from ..training.run import train
from .common import add_device, add_network, add_quiet


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", action="extend", required=True, metavar="DIR", help="data sets")
    add("-o", "--output", required=True, metavar="RUN", help="the run's folder")
    add_network(parser, "weights to start from (default: random ones)")
    add("--preset", choices=PRESETS, help="the recipe (default: the network's paper's)")
    add(
        "--option",
        dest="options",
        action="append",
        type=network_option,
        metavar="KEY=VALUE",
        help="an option of the network, such as width=0.5 or norm=true",
    )
    add_device(parser)
    add("--workers", type=int, metavar="N", help="loading processes (default: 0 on a CPU)")
    add("--cache-dir", metavar="DIR", help="where --cache keeps its file (default: RUN/cache)")
    add("--checkpoint-seconds", type=float, metavar="S", help="between checkpoints (default: 60)")
    add("--validate-every", type=int, metavar="N", help="epochs between validations (default: 1)")
    add_quiet(parser)

    group = parser.add_argument_group("changes to the recipe")
    for setting in (setting for setting in fields(Recipe) if setting.metadata):
        example: Any = setting.default
        form: dict[str, Any] = {"type": type(example), "choices": setting.metadata["choices"]}
        if isinstance(example, bool):
            form = {"action": BooleanOptionalAction}
        elif isinstance(example, tuple):
            form |= {"type": type(example[0]), "nargs": "+"}
        flag = "--" + setting.name.replace("_", "-")
        group.add_argument(flag, help=setting.metadata["help"], **form)


def network_option(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is JSON in either case, or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, not {text}")
    with suppress(json.JSONDecodeError):
        return key, json.loads("null" if value.lower() == "none" else value.lower())
    return key, value


def run(options: Any = (), **arguments: Any) -> int:
    train(options=dict(options), **arguments)
    return 0
