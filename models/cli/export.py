"""Export a network to ONNX, and check the file in ONNX Runtime."""

from argparse import ArgumentParser
from pathlib import Path

from ..export import export_onnx
from ..media.outputs import check_named_output
from ..runtime import trained_network
from .common import add_network


def add_arguments(parser: ArgumentParser) -> None:
    add_network(parser, "trained weights (default: those that ship with the network)")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE.onnx")


def run(output: Path, model: str | None = None, weights: str | None = None) -> int:
    check_named_output(output, (".onnx",), [Path(weights)] if weights else [])
    export_onnx(trained_network(model, weights).eval(), output)
    print(output)
    return 0
