"""Write a map for each photo, folder of photos or frames, and video."""

from argparse import ArgumentParser
from typing import Any

from ..prediction.predictor import PRECISIONS
from ..prediction.run import predict
from .common import add_device, add_network, add_quiet


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="an image, a video or a folder")
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write to")
    add_network(parser)
    add("--mask", action="store_true", help="also write a black-and-white mask")
    add("--overlay", action="store_true", help="also write the photo, tinted by the map")
    add("--cutout", action="store_true", help="also write the subject on a transparent ground")
    add("--controlnet", action="store_true", help="PiDiNet: preprocess as ControlNet does")
    add("--size", type=int, metavar="N", help="run the network at N x N (default: as trained)")
    add("--batch-size", type=int, metavar="N", help="images a pass (default: by size and device)")
    add("--precision", choices=PRECISIONS, default="auto", help="auto is bf16 on some CPUs")
    add("--overwrite", action="store_true", help="replace files that pdconv did not write")
    add_device(parser)
    add_quiet(parser)


def run(**arguments: Any) -> int:
    predict(**arguments)
    return 0
