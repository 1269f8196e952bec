"""The order of includes in csrc, and the record that tuning.h keeps."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
OPERATORS = ("cpu/depthwise", "cpu/dense", "cpu/deform", "cpu/aggregate")
SETTINGS = ("cpu/tuning.h", "cpu/paths.h")
# What each part may include, beside itself and the headers that both devices share.
ALLOWED = {
    "shared": (),
    "cuda": (),
    "cpu/base": SETTINGS,
    **dict.fromkeys(SETTINGS, ()),
    "cpu/kernels.h": SETTINGS,
    **dict.fromkeys(OPERATORS, (*SETTINGS, "cpu/kernels.h", "cpu/base")),
    "cpu": (*SETTINGS, "cpu/kernels.h", "cpu/base", *OPERATORS),
    "bindings": ("cpu/kernels.h", "cuda"),
}


def part_of(path):
    name = path.resolve().relative_to(SOURCES.resolve())
    return next((str(p) for p in (name, *name.parents) if str(p) in ALLOWED), "shared")


def includes(path):
    for name in re.findall(r'#include "(.+)"', path.read_text()):
        yield path.parent / name if (path.parent / name).exists() else SOURCES / name


@pytest.mark.parametrize("part", ALLOWED)
def test_includes_run_one_way(part):
    files = [path for path in SOURCES.rglob("*.*") if part_of(path) == part]
    assert files
    wrong = [
        f"{path} includes {header}"
        for path in files
        for header in includes(path)
        if part_of(header) not in (part, "shared", *ALLOWED[part])
    ]
    assert not wrong


def test_every_threshold_is_used_and_says_how_it_was_found():
    tuning = SOURCES / "cpu/tuning.h"
    code = "".join(path.read_text() for path in SOURCES.glob("cpu/**/*.*") if path != tuning)
    blocks = re.findall(
        r"((?:^//.*\n)+)(?:namespace.*\n\n)?((?:constexpr .*\n)+)", tuning.read_text(), re.M
    )
    names = [name for _, block in blocks for name in re.findall(r"(k\w+) =", block)]
    assert len(names) == tuning.read_text().count("constexpr")
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []
    for comment, block in blocks:
        assert re.search(r"(Fitted|Adjusted|Estimated)\.\n$", comment), block
