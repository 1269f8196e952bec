"""Each private name of PyTorch's does what we take it for, and pdconv outlives its renaming."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from pdconv import torch_private

ROOT = Path(__file__).parents[1]
SOURCE = Path(torch_private.__file__).read_text()
NAMES = re.findall(r'_find\(\s*"([\w.]+)"', SOURCE)


def renamed(names):
    """The module's source, for a PyTorch that lacks these names."""
    source = SOURCE
    for name in names:
        source = source.replace(f'"{name}"', f'"{name}_renamed"')
    return source


STAND_INS = importlib.util.module_from_spec(torch_private.__spec__)
exec(renamed(NAMES), vars(STAND_INS))
either = pytest.mark.parametrize("private", [torch_private, STAND_INS], ids=["real", "stand-in"])


def test_this_pytorch_has_them_all():
    assert not torch_private.missing and len(STAND_INS.missing) >= len(NAMES) - 1 >= 10


def test_no_other_module_uses_one():
    private = re.compile(
        r"\b(torch|nn|F|fx|forward_ad)(\.\w+)*\._(?!_)|from torch\S* import .*\b_"
        r"|from torch\S*\._|\._(parameters|buffers|modules|\w*hooks\w*)\b"
    )
    for file in (*(ROOT / "pdconv").rglob("*.py"), *(ROOT / "models").rglob("*.py")):
        found = private.search(file.read_text().replace("self._parameters", ""))
        assert file.name == "torch_private.py" or not found, f"{file} has {found[0]}"


def inside(context):
    def run(ask):
        with context():
            return ask()

    return run


def transformed(transform):
    def run(ask):
        answers = []
        transform(lambda x: answers.append(ask()) or x * 2)
        return answers[0]

    return run


WATCHERS = {
    "any_autocast_is_on": inside(lambda: torch.autocast("cpu")),
    "function_mode_is_on": inside(BaseTorchFunctionMode),
    "count_dispatch_modes": inside(lambda: FlopCounterMode(display=False)),
    "forward_mode_is_on": inside(forward_ad.dual_level),
    "functorch_is_on": transformed(lambda f: torch.func.vmap(f)(torch.ones(2))),
    "jit_is_tracing": transformed(lambda f: torch.jit.trace(f, torch.ones(2), check_trace=False)),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_watchers_are_seen(name):
    assert not getattr(torch_private, name)()
    assert WATCHERS[name](getattr(torch_private, name)) and WATCHERS[name](getattr(STAND_INS, name))


@either
def test_tensors_without_memory_are_told(private):
    x = torch.ones(2)
    assert private.has_storage(x) and not private.is_zero_tensor(x)
    assert private.is_zero_tensor(torch._efficientzerotensor(2))
    answers = []
    torch.func.vmap(lambda row: answers.append(private.has_storage(row)) or row)(x)
    assert answers == [False]


@either
def test_sums_norms_and_functions(private):
    sums = [torch.ones(2), torch.zeros(1)]
    private.add_all(sums, [torch.ones(2), torch.ones(1)])
    assert [x.tolist() for x in sums] == [[2, 2], [1]]
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm)
    assert not issubclass(nn.InstanceNorm2d, private.BatchNorm)

    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 5)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.bare_apply(Doubling)(x), x)[0] == 5


def test_dispatch_modes_are_listed():
    with FlopCounterMode(display=False) as counter:
        assert [mode.counter for mode in torch_private.dispatch_modes()] == [counter]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@either
def test_the_current_stream(private):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream(stream.device.index) == stream.cuda_stream


def test_a_modules_members_are_read_as_getattr_reads_them():
    model = nn.Sequential(nn.BatchNorm2d(4))
    prune.l1_unstructured(model[0], "weight", 2)
    for name in ("weight", "bias"):
        assert torch_private.parameter_of(model[0], name) is getattr(model[0], name)
    assert torch_private.buffer_of(model[0], "running_var") is model[0].running_var
    assert torch_private.child_of(model, "0") is torch_private.own_modules(model)["0"] is model[0]


def test_constants_and_size_hints_under_compile():
    calls = []

    def constant():
        calls.append(1)
        return 3

    torch_private.mark_constant(constant)
    hint = torch_private.size_hint_function()
    compiled = torch.compile(
        lambda x: x * constant() + hint(len(x)), backend="eager", fullgraph=True, dynamic=True
    )
    assert compiled(torch.ones(5))[0] == compiled(torch.ones(5))[0] == 8 and calls == [1]


PROGRAM = """
import sys, types, torch
from torch.utils.flop_counter import FlopCounterMode
module = sys.modules["pdconv.torch_private"] = types.ModuleType("pdconv.torch_private")
exec(sys.stdin.read(), vars(module))
import pdconv
from tests.support.oracle import assert_matches
layer, x = pdconv.DiffBlock2d(8, 8, norm=True), torch.randn(2, 8, 5, 5)
assert_matches(layer, x, 1e-4)
with FlopCounterMode(display=False) as counter:
    native = all(choice.native for choice in pdconv.explain(layer, x))
print(len(module.missing), native, counter.get_total_flops() > 2 * x.numel() * 17)
"""


@pytest.mark.parametrize("native", [True, False])
def test_pdconv_runs_without_them(native):
    """With no way to tell that no transform is watching, all runs on plain PyTorch."""
    names = [name for name in NAMES if not (native and re.search("functorch|forward_ad", name))]
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, input=renamed(names), cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split()[1:] == [str(native), "True"], result.stderr


def test_call_hooks_are_listed_in_order():
    module, hooks = nn.Identity(), [lambda *_: None for _ in range(4)]
    before = module.register_forward_pre_hook(hooks[0])
    after = module.register_forward_hook(hooks[1], with_kwargs=True)
    module.register_full_backward_pre_hook(hooks[2])
    module.register_full_backward_hook(hooks[3])
    listed = [list(group.values()) for group in torch_private.call_hooks(module)]
    assert listed == [[hook] for hook in hooks]
    keyed = module.register_forward_pre_hook(hooks[0], with_kwargs=True)
    found = [torch_private.takes_keywords(module, handle.id) for handle in (before, after, keyed)]
    assert found == [False, True, True]


def test_convolves_as_finds_a_subclass_that_convolves_otherwise():
    class Doubling(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return 2 * x

    doubling, x = Doubling(1, 1, 1), torch.ones(1, 1, 1)
    assert doubling(x) == 2 and not torch_private.convolves_as(doubling, nn.Conv2d)
    assert torch_private.convolves_as(nn.Conv2d(1, 1, 1), nn.Conv2d)


def test_what_a_module_has_registered():
    module = nn.Linear(1, 1, bias=False)
    module.child = nn.ReLU()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert set(torch_private.registered(module)) == {"weight", "bias", "child", "saved", "scratch"}
    assert torch_private.buffer_persistence(module) == {"saved": True, "scratch": False}


def test_a_shallow_copy_has_its_own_list_of_the_same_submodules():
    original = nn.Sequential(nn.ReLU(), nn.ReLU())
    twin = torch_private.shallow_copy(original)
    twin[1] = nn.Tanh()
    assert twin[0] is original[0] and isinstance(original[1], nn.ReLU)
