"""A seeded fuzz of every native entry point, through the public API, against fp64 PyTorch.

PDCONV_FUZZ_CASES is the number of cases, and PDCONV_FUZZ_FIRST the seed of the first.
"""

import os
import re
from collections import Counter
from contextlib import contextmanager, nullcontext
from random import Random

import pytest
import torch

import pdconv
from pdconv.kernels import REGISTRY

from ..support.builds import SANITIZED, run_sanitized
from ..support.providers import HAS_GPU
from ..support.random_calls import Calls, integers
from ..support.strategies import TOLERANCE, laid_out
from ..support.views import arranged, memory_of

CASES = int(os.environ.get("PDCONV_FUZZ_CASES", "240"))
FIRST = int(os.environ.get("PDCONV_FUZZ_FIRST", "0"))
ENOUGH_TO_REACH_ALL = 240
ACTIVATIONS = ("input", "residual", "offset", "mask")
# How often each of `Calls.FAMILIES` is drawn, and its budget. Emulation is slow, Triton's most.
DIETS = {
    "cpu": ([6, 6, 3, 3, 1, 3, 2], 4_000_000),
    "emulated": ([12, 1, 1, 2, 2, 9, 5], 60_000),
    "cuda": ([12, 1, 1, 2, 2, 9, 5], 4_000_000),
}


class Case:
    """One call, with its tensors cast and arranged in memory."""

    def __init__(self, seed, provider, device):
        self.random = random = Random(seed)
        torch.manual_seed(seed)
        self.device, self.dtype = device, random.choice([*TOLERANCE, torch.float32])
        weights, budget = DIETS[provider]
        (family,) = random.choices(Calls.FAMILIES, weights)
        calls = Calls(random, self.dtype, budget, REGISTRY[device.type].general_dense)
        self.call = getattr(calls, family)()
        self.backend = "auto" if random.random() < 0.15 else self.call.backend
        # A GPU fills other stencils up to a 3x3 with zeros, through which a NaN spreads.
        self.contains_nan = provider == "cpu" or not self.call.odd_taps
        # With an odd number of bf16 channels, oneDNN multiplies the next pixel's first by zero.
        self.contains_nan &= self.backend == "native" or self.dtype != torch.bfloat16
        self.autocast = self.dtype.itemsize == 2 and random.random() < 0.4
        # Autocast takes parameters of any of these dtypes.
        self.stored = random.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        # Hooks that offload the saved tensors bring them back in other layouts.
        self.saved_as = random.choice([None] * 6 + ["planar", "channels_last", "cropped"])
        self.threads, self.deterministic = random.choice([1, 1, 2, 3, 5]), random.random() < 0.4
        self.tensors = {name: self.placed(name, x) for name, x in self.call.tensors.items()}
        names, share = (
            [n for n in self.tensors if "running" not in n],
            random.choice([0, 0.5, 1, 1]),
        )
        self.wanted = [name for name in names if random.random() < share]
        self.grad = None

    def __str__(self):
        tensors = {**self.tensors, "grad": self.grad}
        lines = [
            f"{name}: {x.dtype} {tuple(x.shape)} by {x.stride()} at {x.storage_offset()}"
            for name, x in tensors.items()
            if x is not None and name in (*ACTIVATIONS, "grad")
        ]
        return "\n".join(
            [self.call.description, *lines, f"{self.backend=} {self.autocast=} {self.saved_as=}"]
        )

    def placed(self, name, values):
        dtype = self.stored if self.autocast and name not in (*ACTIVATIONS, "grad") else self.dtype
        dtype = torch.promote_types(dtype, torch.float32) if name in self.call.wide else dtype
        values = values.to(self.device, dtype)
        return values if "running" in name else arranged(self.random, values)

    def step(self, convert):
        """The output, the running statistics and the wanted gradients, by name."""
        statistics = {n: convert(x).clone() for n, x in self.tensors.items() if "running" in n}
        tensors = {name: convert(x).detach() for name, x in self.tensors.items()} | statistics
        leaves = {name: tensors[name].requires_grad_() for name in self.wanted}
        with torch.autocast(self.device.type, self.dtype) if self.autocast else nullcontext():
            output = self.call.function(**tensors)
        if self.grad is None:
            self.grad = self.placed("grad", integers(*output.shape))
        grads = leaves and torch.autograd.grad(output, list(leaves.values()), convert(self.grad))
        return {"output": output.detach(), **statistics, **dict(zip(leaves, grads, strict=True))}

    def expected(self):
        with pdconv.backend("reference"):
            return self.step(lambda x: x.to("cpu", torch.float64).contiguous())

    def actual(self):
        given = [x for x in (*self.tensors.values(), self.grad) if x is not None and x.is_cpu]
        before = [memory_of(x) for x in given]
        with (
            pdconv.backend(self.backend),
            running_on(self.threads, self.deterministic),
            saving_as(self.saved_as) if self.saved_as else nullcontext(),
        ):
            results = self.step(lambda x: x)
        assert all(map(torch.equal, map(memory_of, given), before)), "an input was overwritten"
        return {name: x.cpu() for name, x in results.items()}

    def assert_near(self, actual, expected, where=None, dtype=None):
        """To a tolerance of each result's largest value."""
        largest = {name: x.abs().max() if x.numel() else 0 for name, x in expected.items()}
        for name, result in actual.items():
            assert result.shape == expected[name].shape, name
            errors = (result.double() - expected[name]).abs()
            errors = errors if where is None else errors[where[name]]
            floor = max(largest.values()) if self.call.cancels and name in self.wanted else 0
            coarsest = max(dtype or self.dtype, result.dtype, key=TOLERANCE.get)
            limit = TOLERANCE[coarsest] * max(largest[name], floor, 1)
            assert (errors <= limit).all(), f"{name} is off by {errors.max():.3g}, over {limit:.3g}"


@contextmanager
def running_on(threads, deterministic):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_deterministic_debug_mode("error" if deterministic else "default")
    try:
        yield
    finally:
        torch.set_num_threads(before)
        torch.set_deterministic_debug_mode("default")


def saving_as(layout):
    def pack(x):
        return laid_out(x.contiguous(), layout) if x.dim() > 3 else x

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)


def as_given(case):
    """The kernels give the reference's results, or its error."""
    try:
        expected = case.expected()
    except ValueError as refusal:
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            case.actual()
        return "refused"
    actual = case.actual()
    assert actual["output"].dtype == case.dtype
    case.assert_near(actual, expected)
    return "matched"


def with_an_empty_axis(case):
    axis = case.random.choice([0, 0, 0, 1, 2, -1])
    for name in case.tensors.keys() & ACTIVATIONS:
        case.tensors[name] = case.tensors[name].narrow(axis, 0, 0)
    return as_given(case)


def with_a_stranger(case):
    """One tensor of another dtype or device is named in an error, unless the result is right."""
    if as_given(case) == "refused":
        return "refused"
    name = case.random.choice(list(case.tensors))
    unreal = [torch.int32, torch.complex64] * (name in (*ACTIVATIONS, "weight", "bias"))
    other = case.random.choice(["meta", "meta", *TOLERANCE, *unreal])
    if other == torch.int32 and name in case.wanted:
        case.wanted.remove(name)
    case.call.description += f", with {name} as {other}"
    case.tensors[name] = case.tensors[name].to(other)
    try:
        actual = case.actual()
    except (TypeError, ValueError, RuntimeError) as error:
        cause = "meta" if other == "meta" else "dtype|scalar type|torch\\.(b?float|int|complex)"
        assert re.search(cause, str(error)), f"unclear: {error}"
        return "refused"
    assert other in (*TOLERANCE, torch.int32), "it was accepted"
    coarsest = max(case.dtype, other, key=lambda dtype: TOLERANCE.get(dtype, 0))
    case.assert_near(actual, case.expected(), dtype=coarsest)
    return "matched"


def with_nan_or_infinity(case):
    """It spreads no further than in PyTorch, and no result that depends on it stays finite."""
    if as_given(case) == "refused":
        return "refused"
    # Past a ReLU or a pool, a gradient may depend on it and yet stay finite. Batch statistics
    # spoil whole channels, and with them the zeros of the pixels that no output read.
    case.wanted = [] if case.call.kinked or case.call.cancels else case.wanted
    clean = case.expected()
    name = case.random.choice(["input", "grad"] if case.wanted else ["input"])
    tensor = case.grad if name == "grad" else case.tensors[name]
    place = tuple(case.random.randrange(size) for size in tensor.shape)
    tensor[place] = torch.nan
    spared = {key: x.isfinite() & case.contains_nan for key, x in case.expected().items()}
    if name == "input":  # the weights' gradient multiplies it by zero where no output read it
        spared |= {key: spared[key] & False for key in case.wanted if key not in ACTIVATIONS}
    if "offset" in spared:  # PyTorch's form gives a far offset a zero whatever the gradient is
        spared["offset"] &= case.tensors["offset"].cpu().double().abs() <= 2**30
    tensor[place] = value = case.random.choice([torch.nan, torch.inf, -torch.inf])
    case.call.description += f", with {value} at {place} of {name}"
    actual = case.actual()
    if value is torch.nan or not case.call.kinked:
        spared = {key: where | actual[key].isfinite() for key, where in spared.items()}
    case.assert_near(actual, clean, spared)
    return "matched"


TRIALS = [as_given] * 7 + [with_an_empty_axis, with_a_stranger, with_nan_or_infinity]


def count_calls(kernels, monkeypatch):
    """Counts the calls of every function that the device's module binds."""
    bound = {
        *kernels._entries,
        "dense_forward",
        "dense_backward",
        "block_forward",
        "block_backward",
    }
    calls = Counter({name: 0 for name in bound if hasattr(type(kernels), name) and name[0] != "_"})
    # test_cpu_inference.py fuzzes these.
    for name in ("stage", "narrow_dense", "gate", "top_down", "join"):
        calls.pop(f"{name}_forward", None)
    run = kernels.run

    def counted(entry, arguments):
        calls[entry] += 1
        return run(entry, arguments)

    monkeypatch.setattr(kernels, "run", counted)
    return calls


# Emulated, the same cases would only run twice.
@pytest.mark.parametrize(
    "provider", ["cpu", *["emulated"] * SANITIZED, *["cuda"] * HAS_GPU], indirect=True
)
def test_fuzz(provider, request, monkeypatch):
    name = request.node.callspec.params["provider"]
    calls = count_calls(REGISTRY[provider.type], monkeypatch)
    # A fifth of the cases go to the GPU's kernels.
    seeds = [seed for seed in range(FIRST, FIRST + CASES) if (seed % 5 > 0) == (name == "cpu")]
    outcomes, failures = Counter(), []
    for seed in seeds:
        os.write(1, f"{seed} ".encode())  # a sanitizer ends the process with no traceback
        case = Case(seed, name, provider)
        trial = case.random.choice(TRIALS)
        try:
            outcomes[trial(case)] += 1
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"seed {seed}, {trial.__name__}: {repr(error)[:150]}\n{case}")
    print(f"\n{dict(outcomes)}\n{dict(calls)}")
    if failures:
        pytest.fail(f"{len(failures)} failed:\n" + "\n\n".join(failures[:40]), pytrace=False)
    if CASES >= ENOUGH_TO_REACH_ALL:
        calls.pop("round_forward")  # which only stock calls: tests/ops/test_rounding.py has it
        assert len(calls) >= 12 and all(calls.values()), calls
        assert outcomes["matched"] > 0.7 * len(seeds), outcomes


def test_under_asan_and_ubsan():
    selection = "(test_fuzz and not cuda and not asan) or (many_tiles and cpu) or cpu_inference"
    selection += " or random_cells or random_lags or (grids_of_a_volume and cpu)"
    files = ["kernels/test_fuzz.py", "kernels/test_cpu_inference.py", "layers/test_oracle.py"]
    files += ["kernels/test_cpu_winograd.py", "kernels/test_cpu_lags.py", "layers/test_volume.py"]
    run_sanitized(*[f"tests/{name}" for name in files], "-k", selection)
