"""The benchmarks' machinery, on tiny shapes. Nothing here asserts a time."""

import json
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from PIL import Image

import pdconv
from benchmarks import __main__ as command
from benchmarks import demo, peers, probes, runner, suite, sweep, timing
from benchmarks.cases import ANY, LAST, Case, registry
from benchmarks.checking import WrongResult
from benchmarks.literal import to_stock
from benchmarks.machine import Rates, has_bf16, kernels_name
from benchmarks.results import Figures, Result, Results
from benchmarks.runner import Settings, measure
from benchmarks.sides import BRANCHES, OURS, STOCK, Side
from benchmarks.targets import OVER_STOCK, TARGETS, TITLES, Target, Verdict, judge
from pdconv import models

CPU = torch.device("cpu")
ONCE = timing.Effort(rounds=1, seconds=0, turn=0)
QUICK = Settings(CPU, compiling="none", peers=False, probing=False, effort=ONCE)
FAMILIES = {(case.family, case.mode): case for case in registry("cuda") if case.precision == "fp32"}


def shrunk(case):
    # On fewer pixels, one ReLU that rounding flips moves a network's gradients by percents.
    side = 64 if case.layout == ANY else 7
    batch = (1, case.shape[1], 3) if len(case.shape) == 5 else (2, case.shape[1])
    return replace(case, shape=(*batch, side, side + 4))


@pytest.fixture(autouse=True)
def leaves_the_process_alone(monkeypatch):
    for module in ("machine", "runner"):
        monkeypatch.setattr(f"benchmarks.{module}.keep_freed_memory", lambda: False)
    monkeypatch.setattr("benchmarks.machine.rates", lambda *_: Rates(copy=1e9, gemm=1e12))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.mark.parametrize("key", [key for key in FAMILIES if key[1] != "forward"], ids="-".join)
def test_every_baseline_agrees_with_ours(key):
    (result,) = measure(shrunk(FAMILIES[key]), QUICK)
    assert {OURS, BRANCHES} <= {side.role for side in result.sides}


@pytest.mark.parametrize("family", ["block-norm", "stdc", "deform"])
def test_baselines_agree_under_autocast(family):
    (result,) = measure(replace(shrunk(FAMILIES[family, "step"]), precision="bf16"), QUICK)
    assert result.case.endswith("bf16")


@pytest.mark.parametrize("name", ["sdnet-a", "stdnet", "ddnet"])
def test_baselines_run_none_of_our_kernels(name):
    network = models.create(name).eval()
    x = torch.randn(1, 3, *[2] * network.takes_clips, 32, 32)
    with torch.no_grad():
        assert probes.count_flops(lambda: network(x))[1]
        stock = to_stock(network, fold=True)
        assert not probes.count_flops(lambda: stock(x))[1]


@pytest.mark.parametrize(
    ("spoil", "part"),
    [
        (lambda y: y * 1.01, "output"),
        (lambda y: y * torch.nan, "output"),
        (lambda y: y[:, :, 1:], "output"),
        (lambda y: y + 0.1 * (y - y.detach()), "gradient"),
    ],
)
def test_a_wrong_result_is_never_timed(monkeypatch, spoil, part):
    forward = pdconv.CPDC2d.forward
    monkeypatch.setattr(pdconv.CPDC2d, "forward", lambda self, x: spoil(forward(self, x)))
    monkeypatch.setattr(runner, "interleave", None)
    mode = "step" if part == "gradient" else "forward"
    with pytest.raises(WrongResult, match=f"pdconv's {part}"):
        measure(shrunk(FAMILIES["pdc", mode]), QUICK)


def test_sides_take_turns_and_get_their_medians():
    order, samples = [], {"a": iter([1, 50, 3]), "b": iter([9, 7, 8])}

    def stopwatch(name):
        order.append(name)
        return next(samples[name])

    stopwatches = {name: partial(stopwatch, name) for name in samples}
    assert timing.interleave(stopwatches, ONCE._replace(rounds=3)) == {"a": (3, 1), "b": (8, 7)}
    assert "".join(order) == "abbaab"


def test_peak_and_held_memory():
    traced = probes.trace(lambda: torch.cat([torch.ones(1000)] * 3)[:500].clone(), CPU)
    assert (traced.peak, traced.held) == (16000, 2000)


def test_results_merge_and_the_report_is_written(tmp_path):
    first, second = (shrunk(FAMILIES[family, "step"]) for family in ("dcr", "deform"))
    broken = replace(first, family="block", shape=(1, 2, 7, 7))
    cases, settings = [first, second, broken], replace(QUICK, probing=True)
    before = suite.run([first], cases, settings, tmp_path).cases[first.name]
    results = suite.run(cases, cases, settings, tmp_path, resume=True)
    assert results == Results.load(tmp_path / "cpu.json")
    assert results.cases[first.name] == before
    assert list(results.cases) == [first.name, second.name]
    assert "channels" in results.failures[broken.name]

    (result,) = before
    elements = torch.Size(first.shape).numel()
    parameters = sum(parameter.numel() for parameter in first.build().parameters())
    assert result.floor_ms == pytest.approx(4 * (5 * elements + 3 * parameters) / 1e6)
    assert result.ours.backend == kernels_name(CPU)
    assert kernels_name(CPU) not in result.best(STOCK).backend
    page = (tmp_path / "cpu.md").read_text(encoding="utf-8")
    for text in (first.size, second.size, broken.name, "torchvision", "incomplete", "cpu.png"):
        assert text in page
    with Image.open(tmp_path / "cpu.png") as picture:
        assert picture.width > 1000


def test_results_of_another_machine_are_kept_apart(tmp_path):
    Results({"Processor": "another"}, failures={"old": "why"}).save(tmp_path / "cpu.json")
    assert not suite.run([], [], QUICK, tmp_path).failures
    (kept,) = tmp_path.glob("cpu.*.json")
    assert json.loads(kept.read_text())["failures"] == {"old": "why"}


def _result(name, ours, stock, absent=()):
    times = {OURS: ours, BRANCHES: 100, STOCK: stock}
    return Result(
        name, "", [Figures(role, role, ms, ms) for role, ms in times.items()], dict(absent)
    )


@pytest.mark.parametrize(
    ("stock", "absent", "word"),
    [
        ((1, 4.1), {}, "met"),
        ((1, 3.9), {}, "missed"),
        ((9,), {}, "incomplete"),
        ((9, 9), {"Inductor": "off"}, "incomplete"),
    ],
)
def test_a_target_is_a_geometric_mean_over_all_of_its_cases(stock, absent, word):
    cases = [Case("dcr", (size,), None, "step", LAST) for size in (1, 2)]
    pairs = zip(cases, stock, strict=False)
    results = Results({}, {case.name: [_result(case.name, 1, ms, absent)] for case, ms in pairs})
    assert [verdict.word for verdict in judge(TARGETS["cpu"], cases, results, [""])] == [word]


def test_resuming_reruns_an_unsteady_case(tmp_path):
    case = shrunk(FAMILIES["dcr", "step"])
    results = suite.run([case], [], QUICK, tmp_path)
    results.cases[case.name][0].ours.ms *= 2
    results.save(tmp_path / "cpu.json")
    assert results.cases[case.name][0].unsteady
    assert not suite.run([case], [], QUICK, tmp_path, resume=True).cases[case.name][0].unsteady


def test_results_of_other_code_are_left_out_and_measured_again(monkeypatch, tmp_path):
    first, second = (shrunk(FAMILIES[family, "step"]) for family in ("dcr", "dense"))
    suite.run([first], [], QUICK, tmp_path)
    monkeypatch.setattr("benchmarks.machine.source_digest", lambda: "edited")
    suite.run([second], [first, second], QUICK, tmp_path)
    page = (tmp_path / "cpu.md").read_text(encoding="utf-8")
    assert "## Dense CPDC" in page and "## Depthwise DCR" not in page and "other code" in page
    assert suite.run([first], [], QUICK, tmp_path, resume=True).current(first.name)


@pytest.mark.parametrize(("shift", "counts"), [(0.01, True), (0.1, False)])
def test_a_rounded_form_counts_only_within_a_grey_level(monkeypatch, shift, counts):
    def forms(module):
        return [Side("rounded", OURS, LAST, lambda x: module(x) + shift, rounds=True)]

    monkeypatch.setattr("benchmarks.sides._rounded_forms", forms)
    monkeypatch.setattr(peers, "PEERS", {})
    case = Case("demo", (1, 3, 9, 11), lambda: pdconv.DiffBlock2d(3, 8), "inference")
    (result,) = measure(case, replace(QUICK, peers=True))
    assert ("rounded" in [side.name for side in result.sides]) == counts
    assert ("rounded" in result.refused) != counts
    assert "rounded" not in result.absent


def test_a_target_at_worst_is_missed_by_one_shape():
    target = Target("dense", OVER_STOCK, 0.9, at_worst=True)
    assert Verdict(target, "", [0.8, 3], True).word == "missed"
    assert Verdict(target, "", [0.95, 1], True).word == "met"


def test_tiny_cases_get_slack():
    assert _result("", 1.2, 1).too_slow
    assert not _result("", 1.1, 1).too_slow
    assert not _result("", 0.025, 0.01).too_slow


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_target_has_cases_and_every_case_a_name_of_its_own(kind):
    cases = registry(kind)
    assert len({case.name for case in cases}) == len(cases)
    assert {case.family for case in cases} <= TITLES.keys()
    assert all(any(map(target.covers, cases)) for target in TARGETS[kind])


def test_patterns_choose_cases(capsys):
    assert command.main(["--list", "sdnet", "dcr/8x60*/step"]) == 0
    families = [name.split("/")[0] for name in capsys.readouterr().out.split()]
    assert families == ["dcr", "dcr", "sdnet", "sdnet", *["sdnet"] * has_bf16(CPU)]
    with pytest.raises(SystemExit):
        command.main(["nothing"])
    assert "no case matches 'nothing'" in capsys.readouterr().err


def test_openvino_is_not_imported_beside_its_telemetry(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, "openvino", None)  # an import would raise another error
    with pytest.raises(RuntimeError, match="pip uninstall openvino-telemetry"):
        peers.openvino(b"", torch.ones(1))


@pytest.mark.parametrize("name", peers.PEERS)
def test_peers_agree_with_ours(monkeypatch, name):
    if reason := peers.refusal(*peers.PEERS[name].packages):
        pytest.skip(f"{name}: {reason}")
    monkeypatch.setattr(peers, "PEERS", {name: peers.PEERS[name]})
    case = Case("demo", (1, 3, 9, 11), lambda: pdconv.DiffBlock2d(3, 8), "inference")
    (result,) = measure(case, replace(QUICK, peers=True))
    assert name in [side.name for side in result.sides]


def test_the_sweep_covers_every_layer(monkeypatch, capsys):
    public = {name for name in pdconv.__all__ if hasattr(getattr(pdconv, name), "forward")}
    assert set(sweep.LAYERS) == public
    monkeypatch.setattr(sweep, "MAX_ELEMENTS", 20_000)
    monkeypatch.setattr(sweep, "EFFORT", ONCE)
    # On tiny maps, stock's dilated bf16 weight gradients can be NaN, which the sweep refuses.
    monkeypatch.setattr(sweep, "PRECISIONS", ["fp32"])
    assert sweep.draw(1, 5)[0].name == sweep.draw(1, 5)[0].name != sweep.draw(2, 5)[0].name
    assert sweep.main(["--seed", "1", "--count", "33"]) == 0
    printed = capsys.readouterr().out
    assert "of 33 are under" in printed and "as a function" in printed
    monkeypatch.setattr(sweep, "MAX_NETWORK_PIXELS", 8000)
    assert sweep.main(["--networks", "--only", "8"]) == 0
    assert "pidinet-tiny" in capsys.readouterr().out


def test_the_demo_learns_and_cuts_out(monkeypatch, tmp_path, capsys):
    models.save(models.create("sdnet", width=0.1), tmp_path / "sdnet-test.safetensors")
    monkeypatch.setattr("pdconv.models.factory.SHIPPED", tmp_path)
    monkeypatch.setattr(demo, "Settings", partial(Settings, effort=ONCE))
    demo.main(["--out", str(tmp_path / "out"), "--steps", "12", "--size", "64"])
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines if "loss" in line]
    assert losses[-1] < losses[0] / 1.5
    with Image.open(tmp_path / "out" / "side-by-side.jpg") as picture:
        assert picture.size == (3 * 64, 64)
