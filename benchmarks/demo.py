"""Trains a small difference network on one photo, folds it and times it beside stock PyTorch."""

from collections.abc import Sequence
from pathlib import Path

import pdconv.models as models
import torch
import torch.nn.functional as F
from pdconv.models.extras import require
from pdconv.models.files import atomic_path
from PIL import Image
from torch import Tensor, nn

import pdconv

from . import machine
from .cases import RADIAL, Case
from .options import make_parser
from .runner import Settings, measure
from .sides import BRANCHES, STOCK

WIDTH = 32
BATCH = 8
CROP = 64


def edge_network() -> nn.Module:
    return nn.Sequential(
        pdconv.CPDC2d(3, WIDTH, padding=1),
        pdconv.DiffBlock2d(WIDTH, WIDTH),
        pdconv.DiffBlock2d(WIDTH, WIDTH),
        pdconv.DiffBlock2d(WIDTH, WIDTH, branches=RADIAL),
        nn.Conv2d(WIDTH, 1, 1),
    )


def train(network: nn.Module, image: Tensor, edges: Tensor, steps: int) -> None:
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    pair = torch.cat([image, edges], 1)
    for step in range(steps + 1):
        if step in (0, steps // 2, steps):
            with torch.no_grad():
                print(f"  after {step:3} steps: loss {F.mse_loss(network(image), edges):.4f}")
        if step < steps:
            corners = torch.randint(min(image.shape[2:]) - CROP + 1, (BATCH, 2)).tolist()
            crops = torch.cat([pair[:, :, y : y + CROP, x : x + CROP] for y, x in corners])
            x = crops[:, :3].contiguous(memory_format=torch.channels_last)
            optimiser.zero_grad()
            F.mse_loss(network(x), crops[:, 3:]).backward()
            optimiser.step()


@torch.no_grad()
def check_folding(network: nn.Module, image: Tensor) -> None:
    expected = network(image)
    folded = pdconv.fold(network)(image)
    torch.testing.assert_close(folded, expected, rtol=1e-2, atol=1e-2 if image.is_cuda else 1e-4)
    print(
        f"Folded into plain torch.nn, it differs by {(folded - expected).abs().max():.1e} at most."
    )


def compare_speed(network: nn.Module, device: torch.device, side: int) -> None:
    print(f"\nSpeed in ms, with pdconv's kernels: {machine.kernels_name(device)}")
    print(f"  {'':26}{'pdconv':>8}{'stock, folded':>20}{'stock, branches':>20}")
    settings = Settings(device, compiling="none", peers=False, probing=False)
    for mode, shape in (
        ("step", (BATCH, 3, side // 4, side // 4)),
        ("inference", (1, 3, side, side)),
    ):
        case = Case("demo", shape, lambda: network, mode)
        result = measure(case, settings)[0]
        others = [f"{result.best(r).ms:.1f} ({result.speedup(r):.1f}x)" for r in (STOCK, BRANCHES)]
        print(f"  {f'{mode}, {case.size}':26}{result.ours.ms:8.1f}{others[0]:>20}{others[1]:>20}")
    print("Stock runs eagerly here. `python -m benchmarks` also races torch.compile.")


def cut_out(photo: Image.Image, folder: Path, device: torch.device) -> None:
    source = folder / "photo" / "astronaut.png"
    source.parent.mkdir(parents=True, exist_ok=True)
    photo.save(source)
    written = models.predict(source, folder, cutout=True, progress=False, device=str(device))
    strip = Image.new("RGB", (photo.width * (1 + len(written)), photo.height), "white")
    for index, path in enumerate([source, *written]):
        with Image.open(path) as picture:
            layer = picture.convert("RGBA")
        strip.paste(layer, (index * photo.width, 0), layer)
    together = folder / "side-by-side.jpg"
    with atomic_path(together) as temporary:
        strip.save(temporary, quality=88)
    print("\nSDNet's saliency map and cut-out:", *written, together, sep="\n  ")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.demo", __doc__)
    parser.add_argument("--out", type=Path, default=Path("demo-output"), help="for the pictures")
    parser.add_argument("--steps", type=int, default=150, help="of training (default: 150)")
    parser.add_argument("--size", type=int, default=512, help="the photo's side (default: 512)")
    options = parser.parse_args(arguments)
    if options.steps < 1 or not CROP <= options.size <= 2048:
        parser.error(f"--steps must be positive, and --size from {CROP} to 2048")
    device = options.device
    side = options.size
    # NASA's portrait of Eileen Collins, in the public domain, which scikit-image bundles.
    photo = Image.fromarray(require("skimage.data", "demo").astronaut()).resize((side, side))
    pixels = require("skimage.util", "demo").img_as_float32(photo)
    sobel = require("skimage.filters", "demo").sobel(pixels.mean(2))
    image = (4 * torch.from_numpy(pixels)[None].movedim(3, 1) - 2).to(device)
    edges = torch.from_numpy(sobel / sobel.std())[None, None].to(device)

    torch.manual_seed(0)
    network = edge_network().to(device)
    print("Teaching a small pixel difference network the edges of one photo:")
    train(network, image, edges, options.steps)
    check_folding(network.eval(), image)
    compare_speed(network, device, side)
    if models.shipped_weights("sdnet"):
        cut_out(photo, options.out, device)


if __name__ == "__main__":
    main()
