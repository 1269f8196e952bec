import numpy as np
import pytest
from pdconv.models.media.codings import find_coding
from pdconv.models.media.masks import given_coding, read_mask
from PIL import Image, ImageFilter

from pdconv import models

from ...support.commands import distance, save, scene, with_palette

PHOTO, MASK = scene()
LABELS = MASK // 255
INSTANCES = LABELS * (np.arange(56, dtype=np.uint8) // 8 + 1)
# A line of one pixel around the object.
RIM = np.array(Image.fromarray(MASK).filter(ImageFilter.MaxFilter(3))) > MASK
SOFT = np.array(Image.fromarray(MASK).filter(ImageFilter.GaussianBlur(0.8)))
SPREAD = LABELS * ((np.arange(56) - MASK.any(0).argmax()).clip(0, 19) // 4 * 51 + 51).astype(
    np.uint8
)
VOC = [0, 0, 0, 128, 0, 0, 0, 128, 0] + [0, 0, 128] * 252 + [224, 224, 192]


def rimmed(mask, value):
    return np.where(RIM, value, mask).astype(mask.dtype)


@pytest.fixture
def read_set(tmp_path):
    def read(*masks, objects=None, ignored=None, suffix="png"):
        paths = [save(tmp_path / f"{index}.{suffix}", mask) for index, mask in enumerate(masks)]
        coding = find_coding(paths, given_coding(objects, ignored), progress=False)
        return [read_mask(path, coding) for path in paths]

    return read


PLAIN = {
    **{f"0 and {level}": LABELS * level for level in (1, 2, 38, 128, 254, 255)},
    **{f"16-bit {level}": LABELS.astype(np.uint16) * level for level in (1, 255, 1000, 65535)},
    "1-bit": MASK > 0,
    "rgb": np.dstack([MASK] * 3),
    "rgb 0 and 1": np.dstack([LABELS] * 3),
    "dark red": np.dstack([LABELS * 128, 0 * MASK, 0 * MASK]),
    "white with alpha": np.dstack([np.full_like(MASK, 255), MASK]),
    "black with alpha": np.dstack([0 * MASK, MASK]),
    "half-opaque paint": np.dstack([MASK, 0 * MASK, 0 * MASK, LABELS * 128]),
    "cut-out of a dark thing": np.dstack([PHOTO // 8, MASK]),
    "transparent margin": np.dstack([MASK, np.pad(MASK[:-1] | 255, ((0, 1), (0, 0)))]),
    "palette": with_palette(LABELS, [0, 0, 0, 255, 255, 255]),
    "palette, white first": with_palette(1 - LABELS, [255, 255, 255, 0, 0, 0]),
    "palette of objects": with_palette(INSTANCES, VOC),
}


@pytest.mark.parametrize("form", PLAIN)
def test_every_plain_form_reads_the_same(read_set, form):
    (mask,) = read_set(PLAIN[form])
    assert distance(mask.levels, MASK) < 0.2 and mask.ignored is None


@pytest.mark.parametrize("level", [38, 128, 255])
def test_soft_edges_and_compression_leave_a_mask_plain(read_set, level):
    (soft,) = read_set(np.rint(SOFT * (level / 255)).astype(np.uint8))
    assert distance(soft.levels, SOFT) < 1
    (compressed,) = read_set(np.kron(LABELS, np.full((5, 5), level, np.uint8)), suffix="jpg")
    assert np.mean((compressed.levels[2::5, 2::5] > 128) != LABELS) < 0.002


def test_the_set_decides_whether_a_one_is_noise(read_set):
    speck = np.zeros_like(MASK)
    speck[3, 3] = 1
    assert read_set(speck, MASK)[0].levels.max() == 1
    assert read_set(speck, LABELS)[0].levels.max() == 255
    assert np.array_equal(read_set(MASK | 3, SOFT)[0].levels, MASK | 3)


def test_the_set_decides_whether_a_mask_is_a_cut_out(read_set):
    cutout = np.dstack([PHOTO, MASK])
    close_up = np.dstack([PHOTO, MASK | 255])
    assert read_set(close_up, cutout, cutout)[0].levels.min() == 255
    assert not read_set(np.dstack([0 * MASK, MASK | 255]), MASK)[0].levels.any()


def test_degrees_of_saliency_keep_their_levels(read_set):
    graded = np.array([[0, 85, 113, 142, 199, 255, 0]], np.uint8).repeat(6, 0).repeat(6, 1)
    graded = np.pad(graded, 4)
    with pytest.warns(models.Notice, match="degrees of saliency"):
        assert np.array_equal(read_set(graded, MASK)[0].levels, graded)
    with pytest.raises(ValueError, match="cannot tell"):  # Its only object would be lost.
        read_set(graded, LABELS * 85)


# Each with the values of the object, the ignored ones, and some of what the refusal shows.
AMBIGUOUS = {
    "instances": ([INSTANCES], "1-254", None, "holds 0, "),
    "16-bit instances": ([INSTANCES.astype(np.uint16) * 1000], "1-65535", None, "000"),
    "instances spread to white": ([SPREAD], "1-255", None, "holds 0, 51, 102"),
    "two tools": ([LABELS, MASK], [1, 255], None, "0.png holds 0, 1; .*1.png holds 0, 255"),
    "two greys": ([LABELS * 38, LABELS * 75], "38,75", None, "holds 0, 38"),
    "trimap": ([rimmed(MASK, 128)], None, 128, "holds 0, 128, 255"),
    "trimap from 1": ([rimmed(2 - LABELS, 3)], 1, 3, "holds 1, 2, 3"),
    "ignore label": ([rimmed(LABELS, 255)], None, 255, "holds 0, 1, 255"),
    "16-bit ignore label": ([rimmed(LABELS.astype(np.uint16), 65535)], None, 65535, "1, 65535"),
    "void index": ([with_palette(rimmed(LABELS, 255), VOC)], None, 255, "ignore label"),
    "void colour": (
        [with_palette(rimmed(LABELS, 255), VOC).convert("RGB")],
        None,
        "#E0E0C0",
        "'#e0e0c0'",
    ),
    "black on white": ([255 - MASK], 0, None, "black background"),
    "red on white": ([np.dstack([MASK | 255, ~MASK, ~MASK])], "#ff0000", None, "'#ff0000'"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_an_ambiguous_set_is_refused_until_the_flags_settle_it(read_set, form):
    masks, objects, ignored, shown = AMBIGUOUS[form]
    with pytest.raises(ValueError, match=f"{shown}.*--object-values.*--ignore-values"):
        read_set(*masks)
    for mask in read_set(*masks, objects=objects, ignored=ignored):
        assert np.array_equal(mask.levels, MASK)
        assert np.array_equal(mask.ignored, RIM) if ignored else mask.ignored is None


def test_a_set_without_an_object_is_an_error(read_set):
    with pytest.raises(ValueError, match=r"no mask has an object: .*0\.png holds 0"):
        read_set(0 * MASK, 0 * MASK)
    with pytest.raises(ValueError, match=r"object with the value 7-9: .*holds 0, 255"):
        read_set(MASK, objects="7-9")


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_cut_out_on_black_is_not_taken_for_a_mask(read_set, mode):
    texture = np.random.default_rng(0).integers(60, 256, PHOTO.shape, np.uint8)
    with pytest.raises(ValueError, match="look like photos"):
        read_set(Image.fromarray(texture * LABELS[..., None]).convert(mode))


def test_a_compressed_trimap_is_still_one(read_set):
    trimap = np.kron(rimmed(MASK, 128), np.ones((5, 5), np.uint8))
    with pytest.raises(ValueError, match="cannot tell"):
        read_set(trimap, suffix="jpg")


@pytest.mark.parametrize("text", ["white", "9-3", "-1", "1.5", "#fff"])
def test_a_mistyped_value_is_named(text):
    with pytest.raises(ValueError, match=f"ignore_values takes .* not '{text}'"):
        given_coding(None, text)
