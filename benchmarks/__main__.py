"""Times pdconv against stock PyTorch, and writes a table, JSON and a chart."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from pdconv.models.extras import require

from . import machine, suite
from .cases import registry
from .options import make_parser
from .results import Results
from .runner import Settings
from .targets import TARGETS
from .timing import Effort


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("benchmarks", __doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="the starts of case names, with wildcards: 'dcr/*/step' sdnet")
    add("--out", type=Path, default=Path(__file__).with_name("results"), help="the results' folder")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--targets", action="store_true", help="run only the cases that a target covers")
    add("--warm-up", action="store_true", help="only fill torch.compile's cache for a later run")
    add("--resume", action="store_true", help="skip the cases that have steady results already")
    add("--report", action="store_true", help="measure nothing, and write the table and chart anew")
    add(
        "--compile",
        choices=("folded", "all", "none"),
        default="folded",
        help="which stock forms also run under torch.compile (default: those that fold)",
    )
    options = parser.parse_args(arguments)
    kind = options.device.type
    cases = registry(kind, machine.has_bf16(options.device))
    names = set()
    for pattern in options.patterns or ["*"]:
        found = {c.name for c in cases if fnmatchcase(f"{c.name}/", f"{pattern.rstrip('/')}/*")}
        if not found:
            parser.error(f"no case matches {pattern!r}: --list prints their names")
        names |= found
    chosen = [case for case in cases if case.name in names]
    if options.targets:
        chosen = [case for case in chosen if any(target.covers(case) for target in TARGETS[kind])]
    if options.list:
        print(*[case.name for case in chosen], sep="\n")
        return 0

    require("matplotlib", "bench")  # now, and not after the last case
    if options.report:
        stored = options.out / f"{kind}.json"
        if not stored.is_file():
            parser.error(f"there are no results to report in {stored}")
        suite.write_report(Results.load(stored), cases, kind, options.out)
        return 0
    settings = Settings(options.device, options.compile)
    if options.warm_up:
        brief = replace(settings, peers=False, probing=False, effort=Effort(1, 0, 0))
        return int(str in {type(suite.attempt(case, brief)) for case in chosen})
    results = suite.run(chosen, cases, settings, options.out, options.resume)
    print(f"Wrote {options.out / kind}.md")
    return int(bool({case.name for case in chosen} & results.failures.keys()))


if __name__ == "__main__":
    raise SystemExit(main())
