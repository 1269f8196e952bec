"""Prints what the default backend runs for some benchmark cases, and why.

It fails if a kernel was lost: if one was wrong, raced or could not be compiled.
"""

import sys
import warnings
from argparse import ArgumentParser
from pathlib import Path

import torch

import pdconv
from benchmarks.cases import LAST, registry
from benchmarks.sides import Batch, build_module, make_inputs


def explained(name, device):
    case = {case.name: case for case in registry("cuda")}[name]
    module = build_module(case, device)
    inputs = Batch(make_inputs(case, module, device)).copy(LAST).inputs
    if case.mode == "inference":
        module = pdconv.fold(module, fused=True)
    with (
        torch.autocast(device.type, torch.bfloat16, case.precision == "bf16"),
        torch.set_grad_enabled(case.mode == "step"),
    ):
        choices = pdconv.explain(module, *inputs)
    ours = sum(choice.native for choice in choices)
    return f"{name}: {ours} of {len(choices)} calls run on our kernels\n{choices}\n\n"


def main(arguments=None):
    """Returns the reason for failing, if any."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help="as `python -m benchmarks --list` names them")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("--save", type=Path, help="write the tables to this file")
    parser.add_argument("--same-as", type=Path, help="expect this file's tables, timings included")
    options = parser.parse_args(arguments)
    tables = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in options.cases:
            table = explained(name, options.device)
            tables += table
            if options.save:
                options.save.write_text(tables)
            if not (options.quiet or options.same_as):
                print(table, end="")
    if lost := [str(found.message) for found in caught if "unaccelerated" in str(found.message)]:
        return lost[0]
    if options.same_as and options.same_as.read_text() != tables:
        return f"the stored verdicts were not reused: these differ from {options.same_as}\n{tables}"
    return None


if __name__ == "__main__":
    sys.exit(main())
