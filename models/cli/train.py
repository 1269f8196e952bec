"""Train a network on photos or videos with masks. Run it again to resume."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import fields
from typing import Any

from ..training.recipes import PRESETS, Recipe
from ..training.run import train
from ..training.selection import TRAINABLE
from .common import add_device, add_mask_values, add_network, add_quiet


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", action="extend", required=True, metavar="DIR", help="data sets")
    add("-o", "--output", required=True, metavar="RUN", help="the run's folder")
    add_network(parser, "weights to start from (default: random ones)")
    add("--backbone", metavar="FILE", help="another network's weights, for its backbone alone")
    add(
        "--preset",
        choices=PRESETS,
        help="the recipe (default: fine-tune if --weights has the whole network, else paper)",
    )
    add(
        "--train-on",
        nargs="+",
        choices=TRAINABLE,
        metavar="SPLIT",
        help=f"the splits to learn from: {', '.join(TRAINABLE)} (default: train)",
    )
    add("--image-set", metavar="NAME", help="the subfolder of ImageSets whose lists count")
    add_mask_values(parser)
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


def run(**arguments: Any) -> int:
    train(**arguments)
    return 0
