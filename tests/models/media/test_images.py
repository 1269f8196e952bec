import struct
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from pdconv.models.media import limits
from pdconv.models.media.images import decode, flatten, header, read_image
from pdconv.models.media.limits import MAX_PIXELS
from pdconv.models.media.listing import IMAGE_SUFFIXES, Skipped, find_files, masks_by_stem
from PIL import Image, ImageFile, PngImagePlugin

from ...support.commands import distance, pixels, save, save_heic, scene, with_palette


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
        assert image.dtype == np.uint8 and image.shape[2] in (3, 4) and image.std() > 10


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
    with pytest.raises(ValueError, match=r"huge\.png: larger than the limit of 256 megapixels"):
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
    skipped = Skipped()
    found = find_files(tmp_path, IMAGE_SUFFIXES, skipped)
    assert [path.name for path in found] == ["1.jpg", "2.PNG", "10.png"]
    assert str(skipped) == "skipped 1 file: 1 .txt"


def test_stems_match_across_spellings_of_an_accent_and_prefer_png(tmp_path):
    for name in ("cafe\u0301.jpg", "cafe\u0301.png"):
        (tmp_path / name).touch()
    assert masks_by_stem(tmp_path, Skipped())["caf\u00e9"].suffix == ".png"
    for name in ("a.jpg", "a.webp"):
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=r"a\.jpg.*a\.webp"):
        masks_by_stem(tmp_path, Skipped())


def test_a_rotated_photo_with_a_malformed_tag_is_read(tmp_path):
    # Orientation 6, and a resolution that is text where a number belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    photo = scene()[0]
    assert np.array_equal(read_image(save(tmp_path / "a.png", np.rot90(photo), exif=exif)), photo)


def test_a_phones_200_megapixels_are_within_the_limit(tmp_path):
    before = Image.MAX_IMAGE_PIXELS
    path = save(tmp_path / "a.png", Image.new("1", (16_320, 12_240)), compress_level=1)
    assert header(path).size == (16_320, 12_240)
    assert decode(path).getpixel((16_319, 12_239)) == 0
    assert before == Image.MAX_IMAGE_PIXELS  # The program's own guard is back.


def test_an_editors_megabytes_of_metadata_are_read_up_to_a_limit(tmp_path, monkeypatch):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "history " * 400_000, zip=True)
    path = save(tmp_path / "a.png", scene()[0], pnginfo=notes)
    assert np.array_equal(read_image(path), scene()[0])
    monkeypatch.setitem(limits._OURS, (PngImagePlugin, "MAX_TEXT_CHUNK"), 1000)
    with pytest.raises(ValueError, match=r"a\.png: its metadata is over the limit"):
        read_image(path)


@pytest.mark.parametrize("turns", [0, 3])
def test_heic_photos_are_read_upright(tmp_path, turns):
    photo = scene(0, 64, 96)[0]
    path = save_heic(tmp_path / "a.heic", np.rot90(photo, -turns).copy(), quarter_turns=turns)
    assert distance(read_image(path), photo) < 3


def test_every_form_of_transparency_hides_its_pixels(tmp_path):
    shape = scene()[1]
    hidden = np.where(shape, 0, 7).astype(np.uint8)
    forms = {
        "rgba.png": (np.dstack([hidden] * 3 + [shape]), {}),
        "rgba.tif": (np.dstack([hidden] * 3 + [shape]), {}),
        "grey and alpha.png": (np.dstack([hidden, shape]), {}),
        "grey key.png": (hidden, {"transparency": 7}),
        "16-bit key.png": (hidden.astype(np.uint16), {"transparency": 7}),
        "colour key.png": (np.dstack([hidden] * 3), {"transparency": (7, 7, 7)}),
        "palette.gif": (with_palette(shape // 255, [9, 9, 9, 0, 0, 0]), {"transparency": 0}),
    }
    for name, (content, options) in forms.items():
        shown = flatten(read_image(save(tmp_path / name, content, **options)))
        assert np.array_equal(shown, np.dstack([255 - shape] * 3)), name
    white = np.dstack([np.full_like(shape, 255)] * 3 + [shape])
    assert np.array_equal(flatten(white)[..., 0], shape)


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_running_out_of_memory_is_not_damage(tmp_path, monkeypatch, error):
    path = save(tmp_path / "a.jpg", scene()[0])
    monkeypatch.setattr(ImageFile.ImageFile, "load", Mock(side_effect=error))
    with pytest.raises(MemoryError, match=r"a\.jpg: ran out of memory"):
        read_image(path)
