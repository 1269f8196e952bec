import numpy as np
import pytest
from pdconv.models.media.boundaries import read_agreement, read_boundaries
from pdconv.models.media.layouts import paired_folders
from pdconv.models.media.listing import Skipped, boundaries_by_stem
from PIL import Image
from scipy.io import savemat

from ...support.edges import write_boundaries

LINE = np.eye(12, 16, dtype=bool)
OTHER = np.eye(12, 16, 3, dtype=bool)
SHARES = (LINE * 102 + OTHER * 51).astype(np.uint8)


def painted(ground, line):
    return Image.fromarray(np.where(LINE[..., None], line, ground).astype(np.uint8))


def with_palette(*colours):
    image = Image.fromarray(LINE.astype(np.uint8))
    image.putpalette(colours)
    return image


@pytest.mark.parametrize("people", [[LINE], [LINE, LINE | OTHER, LINE]])
def test_each_persons_boundaries_and_their_agreement(tmp_path, people):
    path = write_boundaries(tmp_path / "a.mat", people)
    np.testing.assert_array_equal(read_boundaries(path), np.array(people), strict=True)
    expected = LINE * 255 + OTHER * 85 * (len(people) > 1)
    np.testing.assert_array_equal(read_agreement(path), expected.astype(np.uint8), strict=True)


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(LINE),
        Image.fromarray(~LINE),
        Image.fromarray(LINE.astype(np.uint8)),
        Image.fromarray((~LINE).astype(np.uint8)),
        *(Image.fromarray(LINE * np.uint16(white)) for white in (1, 255, 65535)),
        painted((0, 0, 0), (1, 1, 1)),
        painted((255, 255, 255), (0, 0, 0)),
        painted((255, 255, 255), (255, 0, 0)),
        painted((68, 1, 84), (253, 231, 37)),
        painted((0, 0, 0, 0), (0, 0, 0, 255)),
        painted((0, 0, 0, 255), (255, 255, 255, 255)),
        with_palette(0, 0, 0, 128, 0, 0),
        with_palette(255, 255, 255, 0, 0, 0),
    ],
)
def test_a_line_however_it_was_saved(tmp_path, image):
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_agreement(tmp_path / "a.png"), LINE * 255)


@pytest.mark.parametrize(
    "pixels", [SHARES, 255 - SHARES, SHARES * np.uint16(257), np.dstack([SHARES] * 3)]
)
def test_grey_levels_are_shares_and_are_not_stretched(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_agreement(tmp_path / "a.png"), SHARES, strict=True)


def test_bad_labels_are_named(tmp_path):
    whole = write_boundaries(tmp_path / "whole.mat", [LINE]).read_bytes()
    (tmp_path / "cut.mat").write_bytes(whole[:-20])
    (tmp_path / "empty.mat").touch()
    (tmp_path / "hdf5.mat").write_bytes(whole[:124] + b"\0\2IM")
    savemat(tmp_path / "other.mat", {"result": LINE})
    savemat(tmp_path / "regions.mat", {"groundTruth": [{"Segmentation": LINE}]})
    write_boundaries(tmp_path / "nobody.mat", [])
    write_boundaries(tmp_path / "sizes.mat", [LINE, LINE.T])
    Image.fromarray(LINE * np.uint8(5)).save(tmp_path / "counts.png")
    causes = {
        "damaged": ["cut.mat", "empty.mat"],
        "v7.3": ["hdf5.mat"],
        "holds no groundTruth": ["other.mat", "regions.mat", "nobody.mat"],
        "differ in size": ["sizes.mat"],
        "values end at 5": ["counts.png"],
    }
    for cause, names in causes.items():
        for name in names:
            with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
                read_agreement(tmp_path / name)


def test_the_layout_of_bsds(tmp_path):
    truth = tmp_path / "groundTruth"
    for split in ("train", "val", "test"):
        (tmp_path / "images" / split).mkdir(parents=True)
        write_boundaries(truth / split / "1.mat", [LINE])
    for name in ("val/1.png", "val/2.png", "val/Thumbs.db"):
        (truth / name).touch()
    assert list(paired_folders(tmp_path)) == [(tmp_path / "images", truth)]
    found = {stem: path.suffix for stem, path in boundaries_by_stem(truth, Skipped()).items()}
    assert found == {"test/1": ".mat", "train/1": ".mat", "val/1": ".mat", "val/2": ".png"}
