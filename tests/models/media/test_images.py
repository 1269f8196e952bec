import struct
import zlib

import numpy as np
import pytest
from pdconv.models.media.images import MAX_PIXELS, read_image, read_mask
from pdconv.models.media.listing import IMAGE_SUFFIXES, find_files, images_by_stem
from PIL import Image

from ...support.commands import distance, pixels, save, scene

MASK = scene()[1]
LABELS = MASK // 255


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


MASK_FORMS = {
    "0 and 255": MASK,
    "0 and 1": LABELS,
    "1-bit": MASK > 0,
    "16-bit": MASK.astype(np.uint16) * 257,
    "16-bit 0 and 1": LABELS.astype(np.uint16),
    "rgb": np.dstack([MASK] * 3),
    "rgb 0 and 1": np.dstack([LABELS] * 3),
    "dark red": np.dstack([LABELS * 128, 0 * MASK, 0 * MASK]),
    "white with alpha": np.dstack([np.full_like(MASK, 255), MASK]),
    "black with alpha": np.dstack([0 * MASK, MASK]),
    "palette": with_palette(LABELS, [0, 0, 0, 255, 255, 255]),
    "palette, white first": with_palette(1 - LABELS, [255, 255, 255, 0, 0, 0]),
    "palette of objects": with_palette(
        LABELS * (np.arange(56, dtype=np.uint8) % 2 + 1), [0, 0, 0, 128, 0, 0, 0, 128, 0]
    ),
}


@pytest.mark.parametrize("form", MASK_FORMS)
def test_every_form_of_mask_reads_the_same(tmp_path, form):
    assert np.array_equal(read_mask(save(tmp_path / "mask.png", MASK_FORMS[form])), MASK)


def test_an_opaque_black_mask_is_empty(tmp_path):
    assert not read_mask(save(tmp_path / "mask.png", np.dstack([0 * MASK, MASK | 255]))).any()


def test_soft_masks_and_near_black_backgrounds_keep_their_levels(tmp_path):
    soft = np.array([[3, 10, 100, 200, 255]], np.uint8)
    assert np.array_equal(read_mask(save(tmp_path / "mask.png", soft)), soft)


def test_real_files_read_as_their_clean_forms(data):
    folder = data / "image-formats"
    upright = read_image(folder / "Landscape_1.jpg")
    for turned in ("Landscape_3.jpg", "Landscape_6.jpg"):  # Each has its own digit drawn on it.
        assert distance(read_image(folder / turned), upright) < 8
    cmyk, rgb = (read_image(folder / f"pil_sample_{mode}.jpg") for mode in ("cmyk", "rgb"))
    assert distance(cmyk, rgb) < 25
    assert distance(read_image(folder / "basi2c08.png"), read_image(folder / "basn2c08.png")) == 0
    deep = folder / "basn0g16.png"
    assert distance(read_image(deep)[..., 0], pixels(deep) / 257) < 0.6
    for path in folder.iterdir():
        image = read_image(path)
        assert image.dtype == np.uint8 and image.shape[2] == 3 and image.std() > 10


def png_claiming(path, width, height):
    """A file whose header has this size, with the pixels of a 1x1."""
    body = bytearray(save(path, np.zeros((1, 1), np.uint8)).read_bytes())
    body[16:24] = struct.pack(">II", width, height)
    body[29:33] = struct.pack(">I", zlib.crc32(body[12:29]))
    path.write_bytes(body)
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [MAX_PIXELS // 16_000 + 1, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, height):
    with pytest.raises(ValueError, match=r"huge\.png: larger than the limit of 128 megapixels"):
        read_image(png_claiming(tmp_path / "huge.png", 16_000, height))


def test_a_cut_off_photo_is_an_error(tmp_path):
    path = save(tmp_path / "cut.jpg", scene(0, 200, 200)[0])
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"cut\.jpg: damaged"):
        read_image(path)


def test_listing_is_in_natural_order_without_hidden_files_or_link_loops(tmp_path):
    for name in ("10.png", "2.PNG", "1.jpg", "._1.jpg", ".DS_Store", "notes.txt", ".git/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [p.name for p in find_files(tmp_path, IMAGE_SUFFIXES)] == ["1.jpg", "2.PNG", "10.png"]


def test_stems_match_across_spellings_of_an_accent_and_prefer_png(tmp_path):
    for name in ("cafe\u0301.jpg", "cafe\u0301.png"):
        (tmp_path / name).touch()
    assert images_by_stem(tmp_path)["caf\u00e9"].suffix == ".png"
    for name in ("a.jpg", "a.webp"):
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=r"a\.jpg.*a\.webp"):
        images_by_stem(tmp_path)


def test_a_rotated_photo_with_a_malformed_tag_is_read(tmp_path):
    # Orientation 6, and a resolution that is text where a number belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    photo = scene()[0]
    assert np.array_equal(read_image(save(tmp_path / "a.png", np.rot90(photo), exif=exif)), photo)
