"""A kernel is the default only where it is right and wins, and a machine finds that out once."""

import copy
import itertools
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pdconv
from pdconv.kernels.interface import KernelError
from pdconv.ops import trials, verdicts, verification
from pdconv.ops.depthwise import Depthwise

from ..support.builds import ROOT
from ..support.layers import LAYERS, made, step
from ..support.oracle import assert_matches, randomised
from ..support.providers import HAS_GPU
from ..support.trials import start_process

X = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PDCONV_CACHE_DIR", str(tmp_path / "cache"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "pdconv")
        yield tmp_path / "cache"


@pytest.fixture
def kernels(monkeypatch):
    return start_process(monkeypatch)


def depthwise(**options):
    return randomised(pdconv.DiffConv2d(4, 4, padding=1, groups=4, **options))


def choice(layer, operator="depthwise", x=X):
    return next(c for c in pdconv.explain(layer, x) if c.operator == operator)


def tried(kernels, layer, x=X):
    """Whether a step took more calls of the kernel than its own."""
    kernels.calls.clear()
    layer(x).sum().backward()
    return kernels.calls["depthwise_forward"] > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_right_and_quick_kernels_pass(kernels, name, dtype):
    x = torch.randn(LAYERS[name][1], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        choices = pdconv.explain(made(name).to(torch.promote_types(dtype, torch.float32)), x)
    assert choices and all(c.native and "is right" in c.reason for c in choices), choices


@pytest.mark.skipif(HAS_GPU, reason="beside a GPU, Triton does not interpret")
@pytest.mark.parametrize("name", ["dense", "block_norm", "deform", "dcnv3", "dcnv4"])
def test_the_gpus_kernels_pass(monkeypatch, name):
    start_process(monkeypatch, emulated=True)
    monkeypatch.setattr(trials, "_ROUNDS", 1)
    with torch.autocast("cpu"):
        choices = pdconv.explain(made(name).float(), torch.randn(LAYERS[name][1]))
    assert choices and all(c.native for c in choices), choices


@pytest.mark.parametrize(("pace", "native"), [(0.9, True), (0.97, False), (3, False)])
def test_a_kernel_must_win_by_a_margin(kernels, pace, native):
    kernels.pace["depthwise"] = pace
    found = choice(depthwise())
    assert found.native == native and "us against" in found.reason
    assert_matches(depthwise(), X, 1e-5)


def test_a_slow_block_runs_as_its_quick_parts(kernels):
    kernels.pace["block"] = 2
    choices = pdconv.explain(pdconv.DiffBlock2d(4, 4), X)
    assert [(c.operator, c.native) for c in choices] == [
        ("fold", True),
        ("block", False),
        ("depthwise", True),
        ("dense", True),
    ]


def test_slow_statistics_give_pytorchs_own_norms(kernels):
    kernels.pace["moments"] = 2
    layer = randomised(pdconv.DiffBlock2d(4, 4, norm=True))
    assert_matches(layer, X, 1e-4)
    kernels.calls.clear()
    assert_matches(layer.requires_grad_(), X, 1e-4, run=lambda x: layer.zero_grad() or layer(x))
    assert not kernels.calls["moments_forward"]


def last_value(position, change):
    def fault(*arguments):
        change(arguments[position].detach().flatten()[-1:])

    return fault


def failing(*_):
    raise KernelError("the driver is too old: update it")


ALTERNATELY = itertools.cycle([0, 1e-4])
FAULTS = {
    "wrong output": ("depthwise_forward", last_value(-1, lambda x: x.add_(0.2)), "wrong by"),
    "wrong input gradient": (
        "depthwise_backward",
        last_value(6, lambda x: x.add_(0.2)),
        "wrong by",
    ),
    "wrong weight gradient": ("depthwise_backward", last_value(7, lambda x: x.add_(1)), "wrong by"),
    "NaN": ("depthwise_forward", last_value(-1, lambda x: x.fill_(torch.nan)), "not finite"),
    "race": (
        "depthwise_forward",
        last_value(-1, lambda x: x.add_(next(ALTERNATELY))),
        "two results",
    ),
    "launch": ("depthwise_backward", failing, "driver is too old: update it"),
    "crash": ("depthwise_forward", lambda *_: 1 / 0, "ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_gives_stock_and_one_warning(kernels, monkeypatch, fault):
    entry, kernels.faults[FAULTS[fault][0]], cause = FAULTS[fault]
    monkeypatch.setattr(verification, "_REFERENCE_VALUES", 1)  # one sample at a time
    with pytest.warns(UserWarning, match=cause) as caught:
        assert_matches(depthwise(), X, 1e-5)
        assert_matches(depthwise(dilation=2), X, 1e-5)
    assert len(caught) == 1
    kernels.calls.clear()
    assert_matches(depthwise(), X, 1e-5)
    assert not kernels.calls[entry]


SUBTLE_FAULTS = {
    "moments_forward": lambda *given: given[-1][0].zero_(),
    # Beside the gradient that it carries, the statistics' own share is tiny.
    "moments_backward": lambda *given: given[6] is not None and given[7].copy_(given[6]),
    "fold_forward": lambda fold, *_: [mean.add_(0.01) for mean in fold.means],
    "round_forward": lambda weight, _, __, out: out.copy_(weight),
}


@pytest.mark.parametrize("entry", SUBTLE_FAULTS)
def test_faults_that_a_tolerance_could_hide(kernels, entry):
    kernels.faults[entry] = SUBTLE_FAULTS[entry]
    kernels.pace["depthwise"] = 2  # so that PyTorch's convolution needs a rounded kernel
    x = torch.randn(4, 4, 96, 96, requires_grad=True)
    with (
        pytest.warns(UserWarning, match=f"our {entry.split('_')[0]} kernel"),
        torch.autocast("cpu"),
    ):
        depthwise(norm=True)(x)


def test_a_convolutions_noise_does_not_tip_the_references_relu(kernels, monkeypatch):
    conv2d = torch.nn.functional.conv2d

    def noisy(x, *arguments):
        if torch.overrides.has_torch_function([x]):
            return torch.overrides.handle_torch_function(noisy, [x], x, *arguments)
        return conv2d(x, *arguments) + 1e-13

    monkeypatch.setattr(torch.nn.functional, "conv2d", noisy)
    assert choice(pdconv.Fused(pdconv.CPDC2d(4, 4), relu=True), "dense").native


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_a_trial_that_lacks_memory_takes_a_smaller_batch(kernels):
    kernels.faults["depthwise_backward"] = lambda _, grad, *__: len(grad) > 2 and out_of_memory()
    assert depthwise()(torch.randn(20, 4, 6, 8)).grad_fn.name() == "pdconv_depthwiseBackward"


def test_ours_wins_if_stock_runs_out_of_memory(kernels, monkeypatch):
    monkeypatch.setattr(Depthwise, "stock", out_of_memory)
    assert choice(depthwise()).native


def test_a_chain_that_fails_midway_moves_the_statistics_once(kernels, monkeypatch):
    layer = randomised(pdconv.DiffBlock2d(4, 4, norm=True))
    pdconv.explain(layer, X.clone().requires_grad_())
    start_process(monkeypatch).faults["block_forward"] = failing
    with pytest.warns(UserWarning, match="too old"):
        assert_matches(layer, X, 1e-4)


def test_a_thread_that_outlives_the_main_one_can_hold_a_trial():
    program = """
import threading, pytest, torch, pdconv
from tests.support.trials import start_process
start_process(pytest.MonkeyPatch())
def serve():
    threading.main_thread().join()
    print(all(c.native for c in pdconv.explain(pdconv.CPDC2d(2, 2), torch.ones(1, 2, 3, 3))))
threading.Thread(target=serve).start()
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout.split() == ["True"], result.stderr


def test_native_still_raises(kernels):
    kernels.faults["depthwise_forward"] = failing
    with pdconv.backend("native"), pytest.raises(RuntimeError, match="too old"):
        depthwise()(X)


@pytest.mark.skipif(HAS_GPU, reason="beside a GPU, Triton does not interpret")
def test_a_gpu_that_the_build_lacks_keeps_tritons_kernels(monkeypatch):
    start_process(monkeypatch, emulated=True).device = 1
    monkeypatch.setattr(trials, "_ROUNDS", 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with pytest.warns(UserWarning, match="TORCH_CUDA_ARCH_LIST") as caught:
        choices = pdconv.explain(pdconv.CPDC2d(4, 2), X[:1, :, :4, :4])
    assert sum("pdconv" in str(warning.message) for warning in caught) == 1
    assert [(c.operator, c.native) for c in choices] == [("fold", False), ("dense", True)]


@pytest.mark.parametrize("entry", ["depthwise_forward", "depthwise_backward"])
def test_a_kernel_that_fails_after_its_trial_gives_stock(kernels, monkeypatch, entry):
    assert_matches(depthwise(), X, 1e-5)
    start_process(monkeypatch).faults[entry] = failing
    with pytest.warns(UserWarning, match="too old"):
        assert_matches(depthwise(), X, 1e-5)


def test_a_machine_pays_once(kernels, monkeypatch):
    kernels.pace["depthwise"] = 2
    assert tried(kernels, depthwise())
    later = start_process(monkeypatch)
    assert not tried(later, depthwise()) and not choice(depthwise()).native
    other = start_process(monkeypatch)
    other.machine = "another driver"
    assert tried(other, depthwise()) and choice(depthwise()).native
    changed = start_process(monkeypatch)
    monkeypatch.setattr(verdicts, "_code_digest", lambda: "other kernels")
    assert tried(changed, depthwise())


def test_a_wrong_kernel_is_remembered_but_a_failure_is_not(kernels, monkeypatch):
    for fault, native in (("launch", True), ("wrong output", False)):
        faulty = start_process(monkeypatch)
        faulty.machine = fault
        faulty.faults[FAULTS[fault][0]] = FAULTS[fault][1]
        with pytest.warns(UserWarning):
            choice(depthwise(), x=X.clone().requires_grad_())
        start_process(monkeypatch).machine = fault
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert choice(depthwise(), x=X.clone().requires_grad_()).native == native
        assert len(caught) == (not native)


def test_sizes_within_a_factor_of_four_share_a_trial(kernels):
    layer = depthwise()
    sizes = [(1, side, side + 1) for side in range(12, 46)]  # 156 to 2,070 pixels
    assert sum(tried(kernels, layer, torch.randn(n, 4, h, w)) for n, h, w in sizes) == 3
    assert tried(kernels, layer, X.contiguous(memory_format=torch.channels_last))
    assert tried(kernels, layer.double(), X.double())


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"class": 1, "verdict": {"right": 1}}'])
def test_a_damaged_cache_is_made_again(kernels, monkeypatch, cache, damage):
    assert tried(kernels, depthwise())
    for file in cache.rglob("*.json"):
        file.write_bytes(damage)
    assert tried(start_process(monkeypatch), depthwise())
    assert not tried(start_process(monkeypatch), depthwise())


def test_a_cache_that_cannot_be_written_costs_a_trial_for_each_process(kernels, monkeypatch, cache):
    cache.write_text("a file, where a folder should be")
    assert tried(kernels, depthwise()) and not tried(kernels, depthwise())
    assert tried(start_process(monkeypatch), depthwise())


def test_ranks_that_write_at_once_leave_whole_verdicts():
    def rank(index):
        verdict = verdicts.Verdict(True, True, "x" * 5000 * (index + 1))
        for _ in range(20):
            verdicts.store("machine", "class", verdict)
            assert verdicts.load("machine", "class")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rank, range(4)))


def test_deterministic_mode_verifies_but_does_not_race(kernels):
    kernels.pace |= {"depthwise": 9, "dense": 0.1}
    torch.use_deterministic_algorithms(True)
    try:
        assert choice(depthwise()).native
        assert not choice(pdconv.CPDC2d(4, 3), "dense").native
        kernels.faults["depthwise_forward"] = FAULTS["wrong output"][1]
        with pytest.warns(UserWarning, match="wrong by"):
            assert not choice(depthwise(dilation=2)).native
    finally:
        torch.use_deterministic_algorithms(False)


def test_capture_takes_a_stored_verdict_or_stock(kernels, monkeypatch):
    kernels.is_capturing = True
    assert "captured" in choice(depthwise()).reason and not kernels.calls
    kernels.is_capturing = False
    assert choice(depthwise()).native
    later = start_process(monkeypatch)
    later.is_capturing = True
    assert choice(depthwise()).native and later.calls["depthwise_forward"] == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["block_norm", "dense_norm"])
def test_a_trial_leaves_no_trace_even_inside_a_checkpoint(monkeypatch, name, reentrant):
    layer, x = made(name), torch.randn(LAYERS[name][1], dtype=torch.float64)

    def checkpointed(layer):
        return step(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant))

    expected, state = checkpointed(copy.deepcopy(layer)), torch.get_rng_state()
    start_process(monkeypatch)
    torch.testing.assert_close(checkpointed(layer), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_share_one_trial(kernels):
    together = threading.Barrier(3)

    def work(_):
        together.wait(60)
        return choice(layer).reason

    layer = depthwise()
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(work, range(3)))) == 1
    calls = kernels.calls["depthwise_forward"]
    assert tried(kernels, depthwise(dilation=2)) and calls == kernels.calls["depthwise_forward"] + 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pace", [0.5, 2])
def test_compile_decides_while_it_traces(kernels, pace, dynamic):
    kernels.pace["depthwise"] = pace
    graphs, layer = [], depthwise()
    record = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=record, fullgraph=True, dynamic=dynamic)
    assert_matches(layer, X, 1e-5, run=compiled)
    assert ("pdconv.depthwise" in graphs[0]) == (pace < 1)


def test_a_long_wait_is_explained_once(kernels, caplog):
    choice(depthwise())
    assert not caplog.records
    trials._process.patience = 1e-9
    choice(depthwise(dilation=2))
    choice(depthwise(dilation=3))
    assert ["racing them" in record.message for record in caplog.records] == [True]
