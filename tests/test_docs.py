"""The manual's examples run, and its links lead somewhere."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import pdconv

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for name, page in PAGES.items()
}


@pytest.mark.parametrize("name", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in EXAMPLES[name]:
        exec(compile(example, name, "exec"), namespace)
    assert "pdconv" in namespace or "models" in namespace


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page, page.parent / file if file else page, anchor)
        for page in PAGES.values()
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    assert [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ] == []


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES.values())))
    modules = [
        pdconv,
        *[import_module(f"pdconv.{n}") for n in ("functional", "extending", "models")],
    ]
    assert {name for module in modules for name in module.__all__} - words == set()
