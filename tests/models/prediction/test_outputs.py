import signal
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms
from scipy.ndimage import maximum_filter, minimum_filter

from pdconv import models

from ...support.commands import distance, launch, names_in, pixels, save, scene


def test_mask_overlay_and_cutout(tmp_path, predict):
    photo, truth = scene(3)
    alpha = np.full_like(truth, 255)
    alpha[::2] = 0
    sources = save(tmp_path / "a.png", photo), save(tmp_path / "b.png", np.dstack([photo, alpha]))
    predict(*sources, "-o", tmp_path / "out", "--mask", "--overlay", "--cutout")
    grey, mask, overlay, cutout = (
        pixels(tmp_path / f"out/a{kind}.png") for kind in ("", ".mask", ".overlay", ".cutout")
    )
    assert distance(mask, truth) < 25
    assert np.array_equal(mask, np.where(grey >= 128, 255, 0))
    inside, outside = minimum_filter(mask, 3) > 0, maximum_filter(mask, 3) == 0
    assert grey[inside].min() < 250 and grey[outside].max() > 5
    assert (cutout[inside, 3] == 255).all() and not cutout[outside].any()
    rim = cutout[~inside & ~outside, 3]
    assert rim.min() > 0 and rim.max() < 255
    assert np.array_equal(cutout[~outside, :3], photo[~outside])
    assert distance(overlay[grey < 20], photo[grey < 20]) < 6
    assert distance(overlay[grey > 200], photo[grey > 200]) > 40
    assert not pixels(tmp_path / "out/b.cutout.png")[::2].any()


def test_pictures_of_the_photo_keep_its_colour_profile(tmp_path, predict):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source = save(tmp_path / "a.jpg", scene()[0], icc_profile=profile)
    predict(source, "-o", tmp_path, "--overlay", "--cutout")
    for name, expected in {
        "a.png": None,
        "a.overlay.png": profile,
        "a.cutout.png": profile,
    }.items():
        with Image.open(tmp_path / name) as image:
            assert image.info.get("icc_profile") == expected


def test_a_file_that_cannot_be_written_is_named_and_the_rest_is_done(tmp_path, tiny_weights):
    sources = [save(tmp_path / f"{name}.jpg", scene()[0]) for name in "abc"]
    (tmp_path / "out/b.png").mkdir(parents=True)
    with pytest.raises(ExceptionGroup, match="1 of 3") as raised:
        models.predict(sources, tmp_path / "out", weights=tiny_weights, overwrite=True)
    assert raised.group_contains(OSError, match=r"cannot write .*b\.png")
    assert names_in(tmp_path / "out") == ["a.png", "c.png"]


def test_namesakes_and_several_folders_get_their_own_outputs(tmp_path, predict):
    for name in ("x/a.jpg", "x/a.png", "x/b.jpg", "y/b.jpg"):
        save(tmp_path / name, scene()[0])
    predict(tmp_path / "x", tmp_path / "y", tmp_path / "x", "-o", tmp_path / "out")
    assert names_in(tmp_path / "out") == ["x/a.jpg.png", "x/a.png.png", "x/b.png", "y/b.png"]


@pytest.mark.parametrize("route", ["same folder", "linked folder", "symbolic link", "hard link"])
def test_an_input_is_never_overwritten(tmp_path, refuses, route):
    source = save(tmp_path / "in/a.png", scene()[0])
    out = source.parent if route == "same folder" else tmp_path / "out"
    if route == "linked folder":
        out.symlink_to(source.parent)
    elif route != "same folder":
        out.mkdir()
        (type(out).symlink_to if route == "symbolic link" else type(out).hardlink_to)(
            out / "a.png", source
        )
    assert "would overwrite the input" in refuses(source, "-o", out, "--overwrite")


def test_other_files_are_replaced_only_on_request(tmp_path, refuses, predict):
    photo, mask = scene()
    source, truth = save(tmp_path / "images/a.jpg", photo), save(tmp_path / "masks/a.png", mask)
    assert str(truth) in refuses(source, "-o", truth.parent)
    predict(source, "-o", truth.parent, "--overwrite")
    assert not np.array_equal(pixels(truth), mask)


@pytest.mark.parametrize("names", [("x/a.jpg", "y/a.jpg"), ("x/a.jpg", "x/A.mask.jpg")])
def test_two_inputs_never_share_an_output(tmp_path, refuses, names):
    sources = [save(tmp_path / name, scene()[0]) for name in names]
    assert "would both be written" in refuses(*sources, "-o", tmp_path / "out", "--mask")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_part_files_for_good(tmp_path, tiny_weights, predict, stop):
    source = save(tmp_path / "a.jpg", scene()[0])
    stopped_while_writing = (
        "import os, sys, time; from PIL import Image; from pdconv.models.cli import main\n"
        "def save(image, path, *_, **__):\n"
        f"    path.write_text('half'); os.kill(os.getpid(), {stop})\n"
        "    time.sleep(0.2); raise OSError\n"
        "Image.Image.save = save; sys.exit(main())"
    )
    arguments = (source, "-o", tmp_path / "out")
    program = (sys.executable, "-c", stopped_while_writing)
    result = launch("predict", *arguments, "--weights", tiny_weights, program=program)
    assert result.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert len(names_in(tmp_path / "out")) == (stop == signal.SIGKILL)
    predict(*arguments)
    assert names_in(tmp_path / "out") == ["a.png"]
