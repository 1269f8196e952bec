import json
import signal
import sys
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from pdconv.models import memory
from pdconv.models.prediction import photos
from pdconv.models.prediction import predictor as predictor_module
from PIL import Image, ImageCms
from torch import nn

from pdconv import models

from ...support.commands import (
    contents,
    distance,
    launch,
    names_in,
    pixels,
    save,
    save_heic,
    scene,
    thread_count,
)


@pytest.fixture
def predict(succeeds, tiny_weights):
    return lambda *arguments: succeeds("predict", *arguments, "--weights", tiny_weights)


@pytest.fixture
def refuses(fails, tiny_weights, tmp_path):
    """Also checks that the failed command changed no file."""

    def run(*arguments):
        before = contents(tmp_path)
        line = fails("predict", "--weights", tiny_weights, *arguments)
        assert contents(tmp_path) == before
        return line

    return run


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


@pytest.mark.parametrize(
    ("name", "checkpoint", "published"),
    [
        ("sdnet", "sdnet_from_scratch", (0.9122, 0.9208, 0.0475)),
        ("sdnet-a", "sdneta_from_pretrained", (0.9249, 0.9448, 0.0368)),
    ],
)
def test_the_authors_scores_on_ecssd(data, tmp_path, succeeds, name, checkpoint, published):
    network = ("--model", name, "--weights", data / "checkpoints" / f"{checkpoint}.pth")
    succeeds("predict", data / "ecssd-100/images", "-o", tmp_path, *network)
    scores = json.loads(succeeds("evaluate", tmp_path, data / "ecssd-100/masks", "--json").out)
    assert scores["images"] == 100
    measured = [scores[key] for key in ("s_measure", "max_f", "mae")]
    assert measured == pytest.approx(published, abs=0.002)


def test_pidinet_gives_the_authors_edge_maps(data, tmp_path, succeeds):
    network = ("--model", "pidinet", "--weights", data / "checkpoints/table5_pidinet.pth")
    succeeds("predict", data / "bsds/images/100007.jpg", "-o", tmp_path, *network)
    published = pixels(data / "bsds/pidinet-maps/100007.png")
    assert distance(pixels(tmp_path / "100007.png"), published) < 4


def test_controlnet_preprocessing_is_raw_bgr():
    network, photo = models.create("pidinet-tiny").eval(), scene()[0]
    raw = torch.from_numpy(photo[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    seen = []
    predictor = models.Predictor(network, "cpu", controlnet=True)
    predictor._network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert predictor(photo).shape == photo.shape[:2]
    torch.testing.assert_close(seen[0], raw)
    assert predictor(photo[:1, :1]).shape == (1, 1)


def test_a_large_photo_goes_through_pidinet_in_seamless_tiles(data, monkeypatch):
    network = models.create("pidinet-small", data / "checkpoints/table5_pidinet-small.pth")
    with Image.open(data / "bsds/images/100007.jpg") as image:
        photo = np.array(image.resize((712, 528)))
    predictor = models.Predictor(network, "cpu")
    whole = predictor(photo)
    monkeypatch.setattr(predictor_module, "TILE", 512)
    sides = []
    predictor._network.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape))
    assert np.abs(predictor(photo).astype(int) - whole).max() <= 1
    assert max(sides) == 512


class Echo(nn.Module):
    """A video network that records its clips' brightness and answers with it."""

    name, min_size, takes_clips = "echo", 1, True
    preprocessing = models.Preprocessing(2, (0, 0, 0), (1, 1, 1), clip_length=4)

    def forward(self, clips):
        self.clips.append((clips[0, 0, :, 0, 0] * 255).round().tolist())
        return clips[:, :1].logit()


@pytest.mark.parametrize(
    ("frames", "clips"),
    [
        (1, [[1, 1, 1, 1]]),
        (3, [[1, 1, 2, 3]]),
        (4, [[1, 2, 3, 4]]),
        (10, [[1, 2, 3, 4], [5, 6, 7, 8], [7, 8, 9, 10]]),
    ],
)
def test_a_short_last_clip_is_filled_on_the_left(frames, clips):
    predictor = models.Predictor(Echo(), "cpu")
    predictor._network.clips = []
    video = [(level, np.full((3, 5, 3), level, np.uint8)) for level in range(1, frames + 1)]
    assert [(tag, grey[0, 0]) for tag, grey in predictor.stream(video)] == [
        (level, level) for level, _ in video
    ]
    assert predictor._network.clips == clips


def test_a_stream_reads_only_one_batch_ahead(tiny_weights):
    frames = ((index, scene()[0]) for index in range(1000))
    next(models.Predictor(models.load(tiny_weights), batch_size=3).stream(frames))
    assert next(frames)[0] == 3


def test_each_folder_of_frames_is_one_video_in_natural_order(tmp_path, monkeypatch):
    clips = []
    monkeypatch.setattr(Echo, "clips", clips, raising=False)
    monkeypatch.setattr("pdconv.models.prediction.run.trained_network", lambda *_: Echo())
    for name, level in {"a/1": 1, "a/2": 2, "a/10": 10, "b/1": 21}.items():
        save(tmp_path / "frames" / f"{name}.png", np.full((4, 4, 3), level, np.uint8))
    models.predict(tmp_path / "frames", tmp_path / "out", device="cpu")
    assert clips == [[1, 1, 2, 10], [21] * 4]
    assert pixels(tmp_path / "out/a/10.png")[0, 0] == 10


def test_photos_side_by_side_get_the_same_maps(tmp_path, tiny_weights):
    for seed in range(9):
        save(tmp_path / f"in/{seed}.png", scene(seed)[0])
    (tmp_path / "in/4.png").write_bytes(b"")
    for threads in (1, 2):
        with thread_count(threads):
            with pytest.raises(ExceptionGroup, match="1 of 9"):
                models.predict(tmp_path / "in", tmp_path / str(threads), weights=tiny_weights)
            assert torch.get_num_threads() == threads
    assert len(names_in(tmp_path / "2")) == 8
    for name in names_in(tmp_path / "1"):
        assert distance(pixels(tmp_path / "1" / name), pixels(tmp_path / "2" / name)) < 0.01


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
    assert np.array_equal(cutout[..., 3], grey)
    assert np.array_equal(cutout[grey > 0, :3], photo[grey > 0])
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


@pytest.mark.parametrize("output", [".", "maps"])
def test_running_again_does_not_take_results_for_inputs(tmp_path, predict, output):
    save(tmp_path / "a.jpg", scene()[0])
    predict(tmp_path, "-o", tmp_path / output, "--overlay")
    first = contents(tmp_path)
    predict(tmp_path, "-o", tmp_path / output, "--overlay")
    assert len(first) == 3 and contents(tmp_path) == first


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
    assert "pdconv train --model stdnet" in fails("predict", photo, *out, "--model", "stdnet")


def test_an_unnamed_checkpoint_is_told_its_network(data, tmp_path, fails):
    weights = data / "checkpoints/table5_pidinet-small.pth"
    line = fails("predict", data / "bsds/images", "-o", tmp_path, "--weights", weights)
    assert line.endswith("name it with --model (it fits pidinet-small)")


def test_a_16_bit_network_predicts_as_its_32_bit_form(tiny_weights):
    network, photo = models.load(tiny_weights).half(), scene()[0]
    found = models.Predictor(network)(photo)
    assert np.array_equal(found, models.Predictor(network.float())(photo))


def test_a_backbone_alone_never_predicts(data, tmp_path, fails):
    weights = data / "checkpoints/sdneta_imagenet_pretrained_backbone.pth"
    arguments = (data / "bsds/images", "-o", tmp_path, "--model", "sdnet-a", "--weights", weights)
    assert "backbone only" in fails("predict", *arguments)


def test_faulty_weights_give_an_error_and_no_map():
    network = models.create("sdnet", width=0.1)
    network.preprocessing = replace(network.preprocessing, size=16)
    nn.init.constant_(list(network.parameters())[-1], torch.nan)
    with pytest.raises(FloatingPointError, match="not a number"):
        models.Predictor(network)(scene()[0])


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


def test_a_size_far_from_the_trained_one_gets_a_warning(tmp_path, predict):
    arguments = (save(tmp_path / "a.jpg", scene()[0]), "-o", tmp_path / "out", "-q", "--size")
    for size in (16, 96):
        assert "warning: these weights were trained at size 32" in predict(*arguments, size).err
    assert not predict(*arguments, 40).err
    with warnings.catch_warnings(action="error", category=models.Notice):
        models.Predictor(models.create("pidinet-tiny"), size=512)  # It has no size of its own.


@pytest.mark.parametrize("threads", [1, 2])
def test_large_photos_wait_on_the_disk_and_not_in_memory(
    tmp_path, tiny_weights, monkeypatch, threads
):
    for seed in range(20):
        save(tmp_path / f"in/{seed}.png", scene(seed)[0])
    options = {"weights": tiny_weights, "cutout": True}
    expected = models.predict(tmp_path / "in", tmp_path / "roomy", **options)
    monkeypatch.setattr(memory, "QUEUE_BYTES", 40 * 56 * 4)
    monkeypatch.setattr(photos, "KEPT_BYTES", 0)
    read_image = photos.read_image
    handed_out = []
    alive = []

    def watched(path):
        photo = read_image(path)
        handed_out.append(weakref.ref(photo))
        alive.append(sum(photo() is not None for photo in handed_out))
        return photo

    monkeypatch.setattr(photos, "read_image", watched)
    with thread_count(threads):
        written = models.predict(tmp_path / "in", tmp_path / "tight", **options)
    assert max(alive) <= 2
    assert all(distance(pixels(a), pixels(b)) < 0.1 for a, b in zip(expected, written, strict=True))


def test_running_out_of_memory_names_the_file(tmp_path, tiny_weights, monkeypatch):
    sources = [save(tmp_path / f"{side}.jpg", scene(0, side, side)[0]) for side in (20, 90, 30)]
    resize = predictor_module.resize

    def greedy(pixels, height, width):
        return (
            torch.empty(2**60, dtype=torch.uint8) if height == 90 else resize(pixels, height, width)
        )

    monkeypatch.setattr(predictor_module, "resize", greedy)
    with pytest.raises(ExceptionGroup, match="1 of 3") as raised:
        models.predict(sources, tmp_path / "out", weights=tiny_weights, device="cpu")
    assert raised.group_contains(MemoryError, match=r"90\.jpg: ran out of memory")
    assert names_in(tmp_path / "out") == ["20.png", "30.png"]
    monkeypatch.setattr(predictor_module, "frame_logits", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(MemoryError, match=r"pass over .*20\.jpg: ran out of memory"):
        models.predict(sources[0], tmp_path / "out", weights=tiny_weights)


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


@pytest.mark.parametrize("quicker", [False, True])
def test_the_precision_is_bf16_where_that_is_quicker_and_barely_moves_a_map(monkeypatch, quicker):
    monkeypatch.setattr(predictor_module, "is_bf16_cpu", lambda device: quicker)
    network, photo = models.create("sdnet", "duts"), np.asarray(scene(0)[0])
    maps = {
        precision: models.Predictor(network, "cpu", precision=precision)(photo).astype(float)
        for precision in predictor_module.PRECISIONS
    }
    assert np.array_equal(maps["auto"], maps["bf16" if quicker else "fp32"])
    assert 0 < np.abs(maps["bf16"] - maps["fp32"]).mean() < 1
    assert np.abs(maps["int8"] - maps["fp32"]).mean() < 1
    with pytest.raises(ValueError, match="precision must be one of"):
        models.Predictor(network, precision="fp16")
