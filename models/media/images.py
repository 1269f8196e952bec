"""Photos as upright 8-bit arrays, whatever the file holds, and the PNG files that we write."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, PngImagePlugin

from ..files import atomic_path
from ..memory import is_out_of_memory, naming_memory_faults
from .limits import MAX_METADATA_BYTES, MAX_PIXELS, our_limits, too_large
from .outputs import SIGNATURE

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
# What is brighter than this on average is shown on black, and anything else on white.
LIGHT_ARTWORK = 170
USUAL_CODE_POINTS = {(1, 1), (1, 13), (2, 2)}  # Primaries and transfers that viewers show as sRGB.


class Colours(NamedTuple):
    """What says how an RGB photo's numbers look."""

    profile: bytes | None = None  # ICC
    code_points: tuple[int, int] | None = None  # ITU-T H.273's primaries and transfer function


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Every fault of the file's content is a ValueError that names it."""
    with open(path, "rb") as file, our_limits(), naming_memory_faults(path):
        try:
            yield Image.open(file, formats=_known_formats())
        except Image.DecompressionBombError:
            raise too_large(path) from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"{path}: not an image in a known format") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            if is_out_of_memory(error):
                raise
            if "MAX_TEXT" in str(error):
                limit = f"{MAX_METADATA_BYTES >> 20} MB"
                raise ValueError(f"{path}: its metadata is over the limit of {limit}") from None
            raise ValueError(f"{path}: damaged image ({error})") from error


def _known_formats() -> list[str]:
    Image.init()
    if "HEIF" not in Image.OPEN:
        import pi_heif

        pi_heif.register_heif_opener()
    return [name for name in FORMATS if name in Image.OPEN]


def decode(path: Path) -> Image.Image:
    """The upright image, in the file's own mode."""
    with _opened(path) as image:
        if image.width * image.height > MAX_PIXELS:  # Pillow only warns until twice its limit.
            raise Image.DecompressionBombError
        image.load()
        # Once parsed it can go. Pillow would rewrite it, and fail on cameras' odd tags.
        image.getexif()
        image.info.pop("exif", None)
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError(f"{path}: floating-point images have no set range; save it as 8 or 16-bit")
    return image


def header(path: Path) -> Image.Image | None:
    """The image's size, mode and metadata without its pixels, or None if it cannot be read."""
    with suppress(OSError, ValueError, MemoryError), _opened(path) as image:
        return image
    return None


def decoded_bytes(path: Path) -> int:
    """The memory that the file's pixels take as RGBA."""
    image = header(path)
    return 4 * image.width * image.height if image else 0


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits."""
    return image.mode.startswith("I")


def read_image(path: Path) -> np.ndarray:
    """A photo as (H, W, 3) RGB, or as (H, W, 4) RGBA if it has transparency."""
    with naming_memory_faults(path):
        image = decode(path)
        if is_deep(image):  # Pillow would clip 16-bit grey, not scale it.
            levels = np.asarray(image)
            hidden = image.info.get("transparency")
            image = Image.fromarray((levels.clip(0, 65535) >> 8).astype(np.uint8))
            if hidden is not None:
                image.putalpha(Image.fromarray(levels != hidden))
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return np.array(image if image.mode == mode else image.convert(mode))


def opacity(photo: np.ndarray) -> np.ndarray | None:
    """(H, W), or None for a photo that is opaque all over."""
    return photo[..., 3] if photo.shape[2] == 4 and photo[..., 3].min() < 255 else None


def flatten(photo: np.ndarray) -> np.ndarray:
    """RGB as a viewer shows it, on a ground that sets it off. Hidden pixels have no say."""
    if opacity(photo) is None:
        return photo[..., :3]
    picture = Image.fromarray(photo)
    counts = np.array(picture.convert("L").histogram(picture.getchannel("A")))
    is_light = counts @ np.arange(256) > LIGHT_ARTWORK * counts.sum()
    ground = Image.new("RGB", picture.size, "black" if is_light else "white")
    ground.paste(picture, mask=picture)
    return np.array(ground)


def read_colours(path: Path) -> Colours:
    """What describes the pixels that `read_image` gives."""
    image = header(path)
    if image is None or image.mode not in ("RGB", "RGBA", "P"):
        return Colours()
    tags = image.info.get("nclx_profile")
    points = tags and (tags["color_primaries"], tags["transfer_characteristics"])
    return Colours(image.info.get("icc_profile"), None if points in USUAL_CODE_POINTS else points)


def write_png(path: Path, pixels: np.ndarray, colours: Colours) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", SIGNATURE)
    if colours.code_points:
        notes.add(b"cICP", bytes([*colours.code_points, 0, 1]))  # RGB, at full range.
    # After PNG's filters, run-length coding is nearly as small as the default, and much faster.
    options = {"pnginfo": notes, "icc_profile": colours.profile, "compress_type": zlib.Z_RLE}
    # Waiting for the disk would take longer than making the picture again.
    with atomic_path(path, durable=False) as partial:
        Image.fromarray(pixels).save(partial, "PNG", **options)


def is_our_png(path: Path) -> bool:
    image = header(path) if path.suffix.lower() == ".png" else None
    return image is not None and image.info.get("Software") == SIGNATURE


def size_text(image: np.ndarray) -> str:
    return f"{image.shape[1]}x{image.shape[0]}"


def resize(pixels: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """(N, C, H, W) resized as the papers do: bilinear, without anti-aliasing."""
    if pixels.shape[-2:] == (height, width):
        return pixels
    return F.interpolate(pixels, (height, width), mode="bilinear", align_corners=False)


def as_batch(image: np.ndarray) -> torch.Tensor:
    """An (H, W) or (H, W, C) array viewed as (1, C, H, W)."""
    return torch.from_numpy(np.atleast_3d(image)).unsqueeze(0).permute(0, 3, 1, 2)
