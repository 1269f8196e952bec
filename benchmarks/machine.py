"""What the machine is, and what it can do at best."""

import hashlib
import os
import platform
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pdconv.models.cli.allocator import keep_freed_memory

from pdconv.kernels import REGISTRY

from .timing import CLOCKS, Effort, interleave

PACKAGES = ("pdconv", "torch", "torchvision", "triton", "openvino", "nncf", "onnxruntime")
SOURCES = ("csrc/**/*.*", "pdconv/**/*.py", "models/networks/*.py")
THREAD_SETTINGS = ("OMP_WAIT_POLICY", "OMP_PROC_BIND", "GOMP_SPINCOUNT")


class Rates(NamedTuple):
    copy: float  # bytes read plus bytes written, a second
    gemm: float  # FLOP a second


def kernels_name(device: torch.device) -> str:
    kernels = REGISTRY[device.type]
    return f"none ({kernels})" if isinstance(kernels, str) else kernels.name


def has_bf16(device: torch.device) -> bool:
    """Whether it has instructions that multiply in bf16."""
    features = torch.cpu.get_capabilities()
    return device.type == "cuda" or any(features.get(name) for name in ("avx512_bf16", "bf16"))


@cache
def source_digest() -> str:
    """Changes with any source of the kernels, the layers or the networks."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for pattern in SOURCES:
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def describe(device: torch.device) -> dict[str, str]:
    facts = {"Processor": _processor(), "Threads": str(torch.get_num_threads())}
    if device.type == "cuda":
        facts["GPU"] = torch.cuda.get_device_name(device)
        facts["CUDA and cuDNN"] = f"{torch.version.cuda} and {torch.backends.cudnn.version()}"
        facts["TF32 convolutions"] = str(torch.backends.cudnn.allow_tf32)
    facts["pdconv's kernels"] = kernels_name(device)
    facts["System"] = f"{platform.system()} {platform.machine()}"
    facts["malloc"] = "keeps freed memory" if keep_freed_memory() else "the system's default"
    facts |= {name: os.environ[name] for name in THREAD_SETTINGS if name in os.environ}
    return facts


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


@cache
@torch.no_grad()
def rates(device: torch.device, precision: str) -> Rates:
    """The GEMM rate is a product's or a convolution's, whichever the libraries run faster."""
    gpu = device.type == "cuda"
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    side, batch = (8192, 64) if gpu else (1536, 4)
    source = torch.ones(1 << (28 if gpu else 26), device=device)
    target = torch.zeros_like(source)
    matrix, image, kernel = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in [(side, side), (batch, 56, 56, 256), (256, 3, 3, 256)]
    )
    image = image.movedim(3, 1)
    kernel = kernel.movedim(3, 1)
    clock = next(iter(CLOCKS[device.type].values()))
    stopwatches = {
        "copy": clock(lambda: target.copy_(source)),
        "product": clock(lambda: matrix @ matrix),
        "convolution": clock(lambda: F.conv2d(image, kernel, padding=1)),
    }
    seconds = {name: time.fastest for name, time in interleave(stopwatches, Effort(7)).items()}
    product = 2 * side**3 / seconds["product"]
    convolution = 2 * image.numel() * 256 * 9 / seconds["convolution"]
    return Rates(2 * source.nbytes / seconds["copy"], max(product, convolution))
