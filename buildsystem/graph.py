"""The steps of a build, which ninja runs when their inputs or commands have changed."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
_RULES = """
rule compile
  command = $tool -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $tool -shared $in -o $out
"""


class Graph:
    """Its paths are relative to ROOT."""

    def __init__(self, name: str) -> None:
        # Not a temporary folder, so that the next editable install finds the objects.
        self.folder = Path("build", f"{name}-{sys.implementation.cache_tag}")
        self._steps: dict[Path, str] = {}

    def compile(self, variant: str, sources: list[Path], tool: list[str]) -> list[Path]:
        """Each object keeps its source's whole path, as sources in two folders may share a name."""
        return [
            self._step("compile", f"{variant}/{source}.o", [source], tool) for source in sources
        ]

    def link(self, name: str, objects: list[Path], tool: list[str]) -> Path:
        return self._step("link", f"{name}.so", objects, tool)

    def run(self, targets: list[Path], **options: Any) -> subprocess.CompletedProcess[str]:
        """`options` go to `subprocess.run`."""
        script = ROOT / self.folder / "build.ninja"
        script.parent.mkdir(parents=True, exist_ok=True)
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        script.write_text(f"builddir = {self.folder}{_RULES}{''.join(self._steps.values())}")
        command: list[str | Path] = [_ninja(), "-f", script, "-j", jobs, *targets]
        return subprocess.run(command, cwd=ROOT, text=True, **options)

    def _step(self, rule: str, name: str, inputs: list[Path], tool: list[str]) -> Path:
        output = self.folder / name
        command = shlex.join(tool).replace("$", "$$")
        self._steps[output] = (
            f"build {output}: {rule} {' '.join(map(str, inputs))}\n  tool = {command}\n"
        )
        return output


def _ninja() -> Path:
    if program := shutil.which("ninja"):
        return Path(program)
    import ninja  # in an environment that is not activated

    return Path(ninja.BIN_DIR, "ninja")
