import numpy as np
import pytest
from PIL import Image

from pdconv import models

from ...support.commands import contents, distance, launch, names_in, pixels, save, save_heic, scene


def test_the_installed_command_takes_every_kind_of_file(tmp_path, tiny_weights):
    photo, mask = scene(1)
    colour = Image.fromarray(photo)
    grey, palette = colour.convert("L"), colour.quantize(64)
    turned = Image.Exif()
    turned[0x0112] = 6
    folder = tmp_path / "my photos"
    save(folder / "clean.png", photo)
    save(folder / "clean-grey.png", grey.convert("RGB"))
    save(folder / "clean-palette.png", palette.convert("RGB"))
    save(folder / "other.png", scene(2)[0])
    same_as = {
        save(folder / "turned.png", np.rot90(photo), exif=turned): "clean",
        save(folder / "alpha.png", np.dstack([photo, mask | 255])): "clean",
        save(folder / "cmyk.tif", colour.convert("CMYK")): "clean",
        save(folder / "lossless.webp", photo, lossless=True): "clean",
        save(folder / "UPPER.PNG", photo): "clean",
        save(folder / "été 2" / "crème brûlée v1.2.bmp", photo): "clean",
        save(folder / "grey.png", grey): "clean-grey",
        save(folder / "deep.png", np.array(grey).astype(np.uint16) * 257): "clean-grey",
        save(folder / "palette.png", palette): "clean-palette",
    }
    save(folder / "jpeg.JPG", np.rot90(photo), exif=turned, quality=98, subsampling=0)
    save(folder / "cmyk-jpeg.jpg", colour.convert("CMYK"), quality=98)
    sizes = [(1, 1), (1, 37), (15, 3), (33, 47)]
    for height, width in sizes:
        save(folder / f"{height}x{width}.png", scene(0, height, width)[0])
    for junk in (".DS_Store", "._clean.png", "notes.txt", "broken.jpg"):
        (folder / junk).write_bytes(b"\0\5\26\7 no image")

    out = tmp_path / "out"
    result = launch("predict", folder, "-o", out, "--weights", tiny_weights)

    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    errors = [line for line in result.stderr.splitlines() if "error" in line]
    assert len(errors) == 2 and "broken.jpg" in errors[0] and "1 of 20 inputs failed" in errors[1]
    assert len(names_in(out)) == 19
    assert "pdconv: warning: skipped 1 file: 1 .txt" in result.stderr
    clean = pixels(out / "clean.png")
    assert clean.dtype == np.uint8 and distance(clean, pixels(out / "other.png")) > 10
    for source, twin in same_as.items():
        written = out / source.relative_to(folder).with_suffix(".png")
        assert distance(pixels(written), pixels(out / f"{twin}.png")) < 0.01, source
    for lossy in ("jpeg", "cmyk-jpeg"):
        assert distance(pixels(out / f"{lossy}.png"), clean) < 2
    assert [pixels(out / f"{h}x{w}.png").shape for h, w in sizes] == sizes


@pytest.mark.parametrize("output", [".", "maps"])
def test_running_again_does_not_take_results_for_inputs(tmp_path, predict, output):
    save(tmp_path / "a.jpg", scene()[0])
    predict(tmp_path, "-o", tmp_path / output, "--overlay")
    first = contents(tmp_path)
    predict(tmp_path, "-o", tmp_path / output, "--overlay")
    assert len(first) == 3 and contents(tmp_path) == first


def test_mistakes_get_one_line(tmp_path, refuses, fails, tiny_weights):
    photo, out = save(tmp_path / "a.jpg", scene()[0]), ("-o", tmp_path / "out")
    (tmp_path / "empty").mkdir()
    assert "no such file" in refuses(tmp_path / "gone.jpg", *out)
    assert "holds no images" in refuses(tmp_path / "empty", *out)
    assert "must be a folder" in refuses(photo, "-o", photo)
    assert "required: -o" in refuses(photo)
    assert "size must be" in refuses(photo, *out, "--size", 4)
    assert "batch_size must be" in refuses(photo, *out, "--batch-size", 0)
    assert "is for PiDiNet" in refuses(photo, *out, "--controlnet")
    assert "no device cuda:99" in refuses(photo, *out, "--device", "cuda:99")
    assert "it fits sdnet" in refuses(photo, *out, "--model", "pidinet")
    assert "no device gpu" in refuses(photo, *out, "--device", "gpu")
    assert "pdconv train --model ddnet" in fails("predict", photo, *out, "--model", "ddnet")


def test_an_unnamed_checkpoint_is_told_its_network(data, tmp_path, fails):
    weights = data / "checkpoints/table5_pidinet-small.pth"
    line = fails("predict", data / "bsds/images", "-o", tmp_path, "--weights", weights)
    assert line.endswith("name it with --model (it fits pidinet-small)")


def test_a_backbone_alone_never_predicts(data, tmp_path, fails):
    weights = data / "checkpoints/sdneta_imagenet_pretrained_backbone.pth"
    arguments = (data / "bsds/images", "-o", tmp_path, "--model", "sdnet-a", "--weights", weights)
    assert "backbone only" in fails("predict", *arguments)


def test_heic_is_read_and_what_is_skipped_is_counted(tmp_path, predict):
    photo = scene(1, 64, 96)[0]
    save(tmp_path / "in/clean.png", photo)
    save_heic(tmp_path / "in/IMG_1.HEIC", photo, code_points=(12, 13))
    for name in ("a.DNG", "b.dng", "IMG_1.AAE", "README"):
        (tmp_path / "in" / name).touch()
    printed = predict(tmp_path / "in", "-o", tmp_path / "out", "--cutout", "-q")
    assert printed.err == "pdconv: warning: skipped 4 files: 2 .dng, 1 .aae, 1 without a suffix\n"
    assert distance(pixels(tmp_path / "out/IMG_1.png"), pixels(tmp_path / "out/clean.png")) < 3
    assert b"cICP\x0c\x0d\0\1" in (tmp_path / "out/IMG_1.cutout.png").read_bytes()  # Display P3


def test_an_earlier_runs_maps_are_not_photos(tmp_path, predict):
    save(tmp_path / "in/a.jpg", scene()[0])
    predict(tmp_path / "in", "-o", tmp_path / "in")
    assert "1 .png from pdconv predict" in predict(tmp_path / "in", "-o", tmp_path / "out").err
    predict(tmp_path / "out", "-o", tmp_path / "again")  # Here they are all that can be meant.
    assert names_in(tmp_path / "out") == names_in(tmp_path / "again") == ["a.png"]


@pytest.mark.parametrize("ink", [0, 255])
def test_artwork_on_a_transparent_ground_is_cut_out(tmp_path, ink):
    shape = np.hypot(*np.mgrid[-48:48, -48:48]) < 26
    for name, hidden in {"plain": ink, "noisy": scene(2, 96, 96)[0]}.items():
        colours = np.where(shape[..., None], np.full(3, ink), hidden)
        save(tmp_path / f"in/{name}.png", np.dstack([colours, 255 * shape]).astype(np.uint8))
    models.predict(tmp_path / "in", tmp_path / "out", cutout=True, overlay=True)
    assert pixels(tmp_path / "out/plain.cutout.png")[shape, 3].mean() > 230
    for kind in ("", ".cutout", ".overlay"):
        plain = pixels(tmp_path / f"out/plain{kind}.png")
        assert np.array_equal(plain, pixels(tmp_path / f"out/noisy{kind}.png"))
        assert not plain[~shape].any()
