"""Imports run one way, and the kernels' parameters are those of their contract."""

import ast
import inspect
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

from pdconv.kernels.cuda_sampling import SamplingKernels

from .support.providers import HAS_GPU  # noqa: F401  # tells Triton whether to interpret

ROOT = Path(__file__).parents[1]
# A module may import from its own level and from those before it.
LEVELS = [
    {"torch_private"},
    {"tracing", "constant", "patterns", "stencil", "plan", "held", "replacing", "counting"},
    {"kernels"},
    {"ops"},
    {"dcr"},
    {"layers"},
]
PUBLIC = {"pdconv", "pdconv.functional", "pdconv.extending", "pdconv.diagnostics"}


def imports_of(file, package):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            is_root = module == "pdconv" and node.level
            yield from [f"{module}.{alias.name}" for alias in node.names] if is_root else [module]


def level_of(module):
    name = module.split(".")[1]
    return next((index for index, names in enumerate(LEVELS) if name in names), len(LEVELS))


def test_pdconv_imports_downwards_and_never_the_models():
    for file in (ROOT / "pdconv").rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for module in imports_of(file, ".".join(parts[:-1])):
            if module.startswith("pdconv.") and parts[-1] != "__main__":
                assert not module.startswith("pdconv.models"), file
                assert level_of(module) <= level_of(".".join(parts)), f"{file} imports {module}"


def test_the_models_import_only_public_modules():
    for file in (ROOT / "models").rglob("*.py"):
        for module in imports_of(file, ".".join(file.relative_to(ROOT).parts[:-1])):
            assert not module.startswith("pdconv") or module in PUBLIC, f"{file} imports {module}"


def declared(entry):
    return list(inspect.signature(getattr(SamplingKernels, entry)).parameters)[1:]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_native_entry_points_take_the_contracts_parameters_in_order(device):
    header = (ROOT / "csrc" / device / "kernels.h").read_text()
    entries = re.findall(r"^(?:void|Path) (\w+)\((.*?)\);", header, re.M | re.S)
    assert len(entries) >= 13
    for entry, parameters in entries:
        names = [parameter.split()[-1] for parameter in parameters.split(",")]
        assert names[1:] == declared(entry), entry  # after the threads or the context


def test_tritons_entry_points_take_the_contracts_parameters_in_order():
    from pdconv.kernels import cuda, triton

    for entry in cuda._TRITON_ENTRIES:
        assert list(inspect.signature(getattr(triton, entry)).parameters)[1:] == declared(entry)
