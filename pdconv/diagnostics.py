"""Reports what was built, and verifies the kernels on this machine's devices."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import __version__
from .kernels import REGISTRY, cpu
from .layers.block import DiffBlock2d
from .layers.clip import STDC3d
from .layers.deform import ModulatedDeformConv2d
from .layers.image import DiffConv2d
from .ops.backends import backend
from .patterns import NAMES

_IMAGES = (2, 20, 13, 37)
_CLIPS = (1, 20, 3, 5, 19)
_CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "depthwise": (lambda: DiffConv2d(20, 20, padding=1, groups=20), _IMAGES),
    "moments": (lambda: STDC3d(20, 20, branches=NAMES, groups=20, norm=True), _CLIPS),
    "dense": (lambda: DiffConv2d(20, 24, padding=1), _IMAGES),
    "block": (lambda: DiffBlock2d(20, 24, downsample=True), _IMAGES),
    "deform": (lambda: ModulatedDeformConv2d(20, 24, 3, padding=1), _IMAGES),
    "aggregate": (lambda: ModulatedDeformConv2d(20, 20, 3, padding=1, groups=20), _IMAGES),
}
_TOLERANCE = 1e-4


def check() -> bool:
    """Prints the report, and returns whether every kernel that applies gave the right answer."""
    print(f"pdconv {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"CPU builds that run here: {', '.join(cpu.instruction_sets()) or 'none'}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        kernels = REGISTRY["cuda"]
        lack = kernels if isinstance(kernels, str) else kernels.lack("depthwise")
        print(f"cuda: PyTorch sees no GPU; {lack or 'CUDA kernels built'}")
    results = [_check_device(device) for device in (torch.device("cpu"), *gpus)]
    return all(results)


def cpu_multiplies_bf16() -> bool:
    """Whether the CPU kernels multiply bf16 tensors in bf16, which is quicker than fp32."""
    kernels = REGISTRY["cpu"]
    return not isinstance(kernels, str) and kernels.multiplies_bf16


def _check_device(device: torch.device) -> bool:
    kernels = REGISTRY[device.type]
    title = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    if isinstance(kernels, str):
        print(f"{title}: plain PyTorch, because {kernels}")
        return True
    print(f"{title}: {kernels.name}")
    if device.type == "cpu":
        narrow = ["bf16"] * kernels.multiplies_bf16 + ["8 bits"] * kernels.multiplies_int8
        print(f"  multiplies in {', '.join(['fp32', *narrow])}")
    passed = True
    for operator, (make, shape) in _CASES.items():
        x = torch.empty(shape, device=device)
        refusal = kernels.lack(operator) or kernels.refusal(operator, x, True)
        if refusal:
            print(f"  {operator:10} plain PyTorch, because {refusal}")
            continue
        try:
            error = _largest_error(make, shape, device)
            verdict = f"{'ok' if error <= _TOLERANCE else 'WRONG'}, relative error {error:.1e}"
        except RuntimeError as failure:
            verdict = f"FAILED: {failure}"
        print(f"  {operator:10} {verdict}")
        passed = passed and verdict.startswith("ok")
    return passed


def _largest_error(
    make: Callable[[], nn.Module], shape: tuple[int, ...], device: torch.device
) -> float:
    """Over the output and all gradients, in both layouts, against plain PyTorch in fp64."""
    errors = []
    with torch.random.fork_rng([]), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.default_generator.manual_seed(0)
        layer = make()
        x = torch.randn(shape)
        with backend("reference"):
            expected = _step(copy.deepcopy(layer).double(), x.double())
        for arranged in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
            with backend("native"):
                actual = _step(layer.to(device), arranged.to(device))
            for ours, theirs in zip(actual, expected, strict=True):
                errors.append((ours.cpu() - theirs).norm() / theirs.norm().clamp_min(1))
    return torch.stack(errors).max().item()


def _step(layer: nn.Module, x: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])]
