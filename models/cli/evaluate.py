"""Score saliency maps against masks, or edge maps against boundaries."""

import json
from argparse import ArgumentParser
from typing import Any

from ..evaluation.edges import THRESHOLDS
from ..evaluation.run import evaluate
from ..evaluation.scores import SCORES
from .common import add_mask_values, add_quiet


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("predictions", metavar="PREDICTIONS", help="the folder of maps")
    add(
        "masks",
        metavar="MASKS",
        help="the folder of masks, where each subfolder is a video, or of edge labels",
    )
    add(
        "--metrics",
        nargs="+",
        action="extend",
        choices=SCORES,
        metavar="NAME",
        help=f"the saliency scores to compute: {', '.join(SCORES)} (default: all)",
    )
    add_mask_values(parser)
    add(
        "--edges",
        action="store_true",
        help="score edge maps against .mat files or pictures: ODS and OIS",
    )
    add(
        "--thresholds",
        type=int,
        metavar="N",
        help=f"how many thresholds --edges tries (default: {THRESHOLDS})",
    )
    add(
        "--no-suppression",
        dest="suppression",
        action="store_false",
        help="with --edges, skip non-maximum suppression, for maps that are thin already",
    )
    add("--json", dest="as_json", action="store_true", help="print the scores as JSON")
    add("--per-image", metavar="FILE.csv", help="write each image's scores")
    add("--plot", metavar="FILE.png", help="draw the precision-recall curve (PNG, SVG or PDF)")
    add("--resize", action="store_true", help="resize maps that differ in size from their masks")
    add_quiet(parser)


def run(as_json: bool = False, **arguments: Any) -> int:
    scores = evaluate(**arguments)
    if as_json:
        print(json.dumps(scores, indent=2, allow_nan=False))
    else:
        for name, score in scores.items():
            print(f"{name:<12}{score if isinstance(score, int) else f'{score:.4f}'}")
    return 0
