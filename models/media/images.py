"""Photos, maps and masks as upright 8-bit arrays, whatever the file holds."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, PngImagePlugin

from ..files import atomic_path
from .outputs import SIGNATURE

MAX_PIXELS = 128_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
# A mask whose channels differ by this much somewhere marks its objects by colour.
LABEL_COLOUR_SPREAD = 64


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> ValueError:
    return ValueError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels")


def _open(file: BinaryIO) -> Image.Image:
    Image.init()
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def _decode(path: Path) -> Image.Image:
    """The upright image. Every fault of the file's content is a ValueError that names it."""
    with open(path, "rb") as file:
        try:
            image = _open(file)
            if image.width * image.height <= MAX_PIXELS:
                image.load()
                # Once parsed it can go. Pillow would rewrite it, and fail on cameras' odd tags.
                image.getexif()
                image.info.pop("exif", None)
                ImageOps.exif_transpose(image, in_place=True)
        except Image.DecompressionBombError:
            raise _too_large(path) from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"{path}: not an image in a known format") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ValueError(f"{path}: damaged image ({error})") from error
    check_pixels(path, *image.size)
    if image.mode == "F":
        raise ValueError(f"{path}: floating-point images have no set range; save it as 8 or 16-bit")
    return image


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _convert(image: Image.Image, mode: str) -> np.ndarray:
    if _is_deep(image):  # Pillow would clip 16-bit grey, not scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    return np.array(image if image.mode == mode else image.convert(mode))


def read_image(path: Path, *, keep_alpha: bool = False) -> np.ndarray:
    """A photo as (H, W, 3) RGB, or as RGBA with `keep_alpha` if it has transparency."""
    image = _decode(path)
    return _convert(image, "RGBA" if keep_alpha and image.has_transparency_data else "RGB")


def read_map(path: Path) -> np.ndarray:
    """A prediction as (H, W) grey levels."""
    return _convert(_decode(path), "L")


def read_mask(path: Path) -> np.ndarray:
    """A ground-truth mask as (H, W), 255 on the object. Soft edges stay soft."""
    image = _decode(path)
    if _is_deep(image) and np.asarray(image).max() <= 255:
        mask = np.asarray(image).clip(0).astype(np.uint8)
    elif image.mode in ("1", "L") or _is_deep(image):
        mask = _convert(image, "L")
    else:
        red, green, blue, alpha = np.moveaxis(_convert(image, "RGBA"), -1, 0)
        mask = np.maximum(np.maximum(red, green), blue)
        if (mask - np.minimum(np.minimum(red, green), blue)).max() >= LABEL_COLOUR_SPREAD:
            mask = (mask >= LABEL_COLOUR_SPREAD).astype(np.uint8) * np.uint8(255)
        # A black shape on a transparent ground is all in the opacity.
        mask = np.minimum(mask, alpha) if mask.any() or np.ptp(alpha) == 0 else alpha
    return mask * np.uint8(255) if mask.max() == 1 else mask


def colour_profile(path: Path) -> bytes | None:
    """The ICC profile that describes the pixels that `read_image` gives, if the file has one."""
    with suppress(OSError), open(path, "rb") as file:
        image = _open(file)
        if image.mode in ("RGB", "RGBA", "P"):
            return image.info.get("icc_profile")
    return None


def write_png(path: Path, pixels: np.ndarray, profile: bytes | None = None) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", SIGNATURE)
    # After PNG's filters, run-length coding is nearly as small as the default, and much faster.
    options = {"pnginfo": notes, "icc_profile": profile, "compress_type": zlib.Z_RLE}
    # Waiting for the disk would take longer than making the picture again.
    with atomic_path(path, durable=False) as partial:
        Image.fromarray(pixels).save(partial, "PNG", **options)


def is_our_png(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == SIGNATURE
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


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
