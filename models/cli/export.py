"""Export a network to ONNX, and check the file in ONNX Runtime."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from ..export import export_onnx
from ..factory import trained_network
from ..media.outputs import check_named_output
from .common import add_network


def add_arguments(parser: ArgumentParser) -> None:
    add_network(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE.onnx")


def run(
    output: Path,
    model: str | None = None,
    weights: str | None = None,
    options: dict[str, Any] | None = None,
) -> int:
    network = trained_network(model, weights, options)
    check_named_output(output, (".onnx",), [Path(weights)] if weights else [])
    export_onnx(network, output)
    print(output)
    return 0
