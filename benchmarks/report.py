"""The results as a Markdown page."""

from collections.abc import Iterable, Sequence
from statistics import median

from .cases import ANY, Case
from .results import LEAST_SPEEDUP, SLACK_MS, UNSTEADY, Figures, Result, Results
from .sides import BRANCHES, PLAIN, STOCK
from .targets import TITLES, Verdict

Row = tuple[Case, Result]


def markdown(
    results: Results, rows: Sequence[Row], verdicts: Iterable[Verdict], chart: str | None
) -> str:
    parts = [
        "# Benchmark results",
        "Written by `python -m benchmarks`. Times are medians in ms, and memory is in MiB. "
        "docs/benchmarks.md has the method.",
        *([f"![pdconv's speed over its peers]({chart})"] if chart else []),
        _table(["Machine", ""], _machine(results, [result for _, result in rows])),
        "## Targets",
        'Each figure is a geometric mean over the target\'s cases, unless it says "at worst".',
        _table(
            ["Case", "Variant", "Measure", "Target", "Measured", "Range", "Verdict"],
            map(_verdict, verdicts),
        ),
        *_shortfalls(results, [result for _, result in rows]),
    ]
    for family, title in TITLES.items():
        if own := [(case, result) for case, result in rows if case.family == family]:
            parts += [f"## {title}", _networks(own) if own[0][0].layout == ANY else _layers(own)]
    return "\n\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _machine(results: Results, measured: Sequence[Result]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = list(results.machine.items())
    versions = sorted({f"{name} {v}" for result in measured for name, v in result.versions.items()})
    rows += [("Versions", ", ".join(versions)), ("Digest of pdconv's source", results.source)]
    for precision in ("fp32", "bf16"):
        if own := [result for result in measured if result.case.endswith(precision)]:
            copy = median(result.copy_gb_s or 0 for result in own)
            gemm = median(result.gemm_gflop_s or 0 for result in own)
            rates = f"copy {_number(copy)} GB/s, GEMM {_number(gemm)} GFLOP/s"
            rows.append((f"Rates for the floors, {precision}", rates))
    return rows


def _verdict(verdict: Verdict) -> list[str]:
    target = verdict.target
    values = verdict.values
    return [
        f"{TITLES[target.family]}, {target.mode}",
        verdict.variant,
        target.measure.label + ", at worst" * target.at_worst,
        f"{'≤' if target.measure.at_most else '≥'} {target.aim:g}",
        _number(verdict.figure) if values else "",
        f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else "",
        "**missed**" if verdict.word == "missed" else verdict.word,
    ]


def _shortfalls(results: Results, measured: Sequence[Result]) -> list[str]:
    slow = sorted((result for result in measured if result.too_slow), key=Result.speedup)
    absent = {f"{name} ({why})" for result in measured for name, why in result.absent.items()}
    lists = {
        f"Under {LEAST_SPEEDUP}x best stock, by more than {1e3 * SLACK_MS:g} µs: "
        f"{len(slow)} of {len(measured)} results.": [
            f"`{result.case}` {result.clock} {result.speedup():.2f}x" for result in slow
        ]
    }
    if unsteady := [f"`{result.case}` {result.clock}" for result in measured if result.unsteady]:
        lists[f"Unsteady, with a median over {UNSTEADY}x the fastest turn:"] = unsteady
    if absent:
        lists["Baselines left out of some cases:"] = sorted(absent)
    if refused := sorted({why for result in measured for why in result.refused.values()}):
        lists["Forms of pdconv that round too much to count:"] = refused
    if stale := [name for name in results.cases if not results.current(name)]:
        lists[f"Left out, because they were measured on other code: {len(stale)} cases."] = []
    if results.failures:
        lists["Cases that failed:"] = [f"`{name}`: {why}" for name, why in results.failures.items()]
    return [
        "\n".join([heading, "", *[f"- {item}" for item in items]]).rstrip()
        for heading, items in lists.items()
    ]


def _variant(case: Case, result: Result) -> str:
    layout = "" if case.layout == ANY else case.layout
    return ", ".join(filter(None, (case.mode, layout, case.precision, result.clock)))


def _layers(rows: Sequence[Row]) -> str:
    roles = (PLAIN if rows[0][0].beside_plain else BRANCHES, STOCK)

    def cells(case: Case, result: Result) -> list[str]:
        sides = [result.ours, *map(result.best, roles)]
        stock = sides[-1]
        return [
            case.size + " (untuned)" * case.untuned,
            _variant(case, result),
            *[_number(side.ms) for side in sides],
            _number(result.floor_ms),
            *[f"{result.speedup(role):.2f}x" for role in roles],
            " / ".join(_number(side.peak_mib) for side in sides),
            result.ours.backend,
            stock.name if stock.backend in ("", stock.name) else f"{stock.name} on {stock.backend}",
        ]

    header = ["Input", "Variant", "pdconv", *[role.capitalize() for role in roles], "Floor"]
    header += [*[f"Over {role}" for role in roles], "Peak memory of the three"]
    return _table([*header, "pdconv ran on", "Best stock was"], [cells(*row) for row in rows])


def _networks(rows: Sequence[Row]) -> str:
    def cells(side: Figures, ours: Figures) -> list[str]:
        numbers = (side.ms, side.ms / ours.ms, side.peak_mib, side.saved_mib, side.grey_levels)
        return [side.name, *map(_number, numbers), side.backend]

    header = ["Side", "Time", "Over pdconv's", "Peak memory", "Saved per image or clip"]
    header += ["Grey levels off fp32", "Ran on"]
    return "\n\n".join(
        f"{case.size}, {_variant(case, result)}. The floor is {_number(result.floor_ms)}.\n\n"
        + _table(header, [cells(side, result.ours) for side in result.sides])
        for case, result in rows
    )
