"""Runs cases, merges their results into a folder and writes the report there."""

from collections.abc import Sequence
from pathlib import Path

from pdconv.models.files import atomic_path

from . import chart, machine, report
from .cases import Case
from .results import Result, Results
from .runner import Settings, measure
from .targets import TARGETS, judge
from .timing import CLOCKS


def attempt(case: Case, settings: Settings) -> list[Result] | str:
    """Measures a case and prints how it went. A failure is returned, so that the rest still run."""
    try:
        measured = measure(case, settings)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        print(f"FAILED  {case.name}: {reason}", flush=True)
        return reason.splitlines()[0]
    print(*measured, sep="\n", flush=True)
    return measured


def run(
    chosen: Sequence[Case],
    registry: Sequence[Case],
    settings: Settings,
    folder: Path,
    resume: bool = False,
) -> Results:
    """Measures `chosen`. The report covers all of `registry` that the folder has for this code."""
    kind = settings.device.type
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{kind}.json"
    results = _earlier_results(path, machine.describe(settings.device))
    results.source = machine.source_digest()
    for case in chosen:
        earlier = results.current(case.name)
        if resume and earlier and not any(result.unsteady for result in earlier):
            continue
        outcome = attempt(case, settings)
        results.cases.pop(case.name, None)
        results.failures.pop(case.name, None)
        if isinstance(outcome, str):
            results.failures[case.name] = outcome
        else:
            results.cases[case.name] = outcome
        results.save(path)
    write_report(results, registry, kind, folder)
    return results


def _earlier_results(path: Path, facts: dict[str, str]) -> Results:
    if not path.exists():
        return Results(facts)
    earlier = Results.load(path)
    if earlier.machine == facts:
        return earlier
    differing = sorted({name for name, _ in earlier.machine.items() ^ facts.items()})
    kept = path.with_suffix(f".{path.stat().st_mtime_ns}.json")
    path.rename(kept)
    print(f"The earlier results differ in {', '.join(differing)}, so they moved to {kept}.")
    return Results(facts)


def write_report(results: Results, registry: Sequence[Case], kind: str, folder: Path) -> None:
    rows = [(case, result) for case in registry for result in results.current(case.name)]
    verdicts = judge(TARGETS[kind], registry, results, list(CLOCKS[kind]))
    picture = folder / f"{kind}.png"
    drawn = chart.draw(rows, results.machine, picture)
    page = report.markdown(results, rows, verdicts, picture.name if drawn else None)
    with atomic_path(folder / f"{kind}.md") as temporary:
        temporary.write_text(page, encoding="utf-8")
