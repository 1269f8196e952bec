import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from pdconv.models.media.video import open_video
from pdconv.models.media.video_colours import VideoColours
from pdconv.models.prediction.render import render

from pdconv import models

from ...support.commands import contents, distance, launch, names_in, save, scene, thread_count

PHOTOS = [scene(seed)[0] for seed in range(6)]


def write(
    path, photos, *, milliseconds=None, rotation=0, mirror=False, aspect=None, **muxer_options
):
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options=muxer_options) as container:
        stream = container.add_stream("libx264", 10, {"crf": "1"}, pix_fmt="yuv444p")
        stream.height, stream.width = photos[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for index, photo in enumerate(photos):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(photo), "rgb24")
            frame.pts = milliseconds[index] if milliseconds else 100 * index
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read(path, layout="rgb24"):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format=layout) for frame in container.decode(video=0)])


def test_the_installed_command_turns_videos_into_videos(tmp_path, tiny_weights):
    folder, out = tmp_path / "in", tmp_path / "out"
    write(folder / "plain clip.mp4", PHOTOS)
    # A phone held upright stores its frames on their side, and asks for a quarter turn clockwise.
    write(folder / "phone.MOV", [np.rot90(photo) for photo in PHOTOS], rotation=-90)
    write(folder / "odd.mkv", [photo[:39, :55] for photo in PHOTOS])
    (folder / "broken.mp4").write_bytes(b"no video")

    extras = ("--mask", "--overlay", "--cutout")
    result = launch("predict", folder, "-o", out, "--weights", tiny_weights, *extras)

    assert result.returncode == 1 and "broken.mp4: damaged" in result.stderr
    assert len(names_in(out)) == 12
    predictor = models.Predictor(models.load(tiny_weights))
    expected = np.stack([predictor(photo) for photo in PHOTOS])
    assert distance(expected, expected[::-1]) > 15
    for name in ("plain clip", "phone"):
        assert distance(read(out / f"{name}.mp4")[..., 1], expected) < 3
    assert read(out / "odd.mp4").shape == (6, 39, 55, 3)
    assert set(np.unique(read(out / "phone.mask.mp4"))) == {0, 255}
    background = expected < 10
    overlay = read(out / "phone.overlay.mp4")
    assert distance(overlay[background], np.stack(PHOTOS)[background]) < 8
    mattes = [render("cutout", *pair)[..., 3] for pair in zip(PHOTOS, expected, strict=True)]
    assert distance(read(out / "phone.cutout.mov", "rgba")[..., 3], np.stack(mattes)) < 3


def test_frames_side_by_side_stay_in_order(tmp_path, tiny_weights):
    source = write(tmp_path / "a.mp4", PHOTOS * 5)
    maps = []
    for threads in (1, 2):
        with thread_count(threads):
            (written,) = models.predict(
                source, tmp_path / "out", weights=tiny_weights, batch_size=4
            )
        maps.append(read(written))
    assert len(maps[0]) == 30 and distance(*maps) < 0.5 and distance(maps[0], maps[0][::-1]) > 15


def test_uneven_timing_and_wide_pixels_are_kept(tmp_path, video_weights):
    times = [0, 30, 70, 400, 433, 900]
    source = write(tmp_path / "a.mp4", PHOTOS, milliseconds=times, aspect=Fraction(4, 3))
    for _ in range(2):  # The second run replaces the first's result.
        (written,) = models.predict(source, tmp_path / "out", weights=video_weights)
    with open_video(written) as video:
        frames = list(video)
    assert [round(1000 * frame.seconds) for frame in frames] == times
    assert frames[0].aspect == Fraction(4, 3)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cut_off_video_leaves_no_output(tmp_path, tiny_weights, threads):
    source = write(tmp_path / "a.mp4", PHOTOS * 4, movflags="faststart")
    source.write_bytes(source.read_bytes()[:-3000])
    with thread_count(threads):
        with pytest.raises(ExceptionGroup) as raised:
            models.predict(source, tmp_path / "out", weights=tiny_weights)
        assert torch.get_num_threads() == threads
    assert "a.mp4: damaged" in str(raised.value.exceptions[0])
    assert not contents(tmp_path / "out")


def test_a_cut_off_matroska_file_is_told_by_its_length(tmp_path):
    source = write(tmp_path / "a.mkv", PHOTOS * 8)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"of 4\.\d seconds"), open_video(source) as video:
        list(video)


@pytest.mark.parametrize("live", ["0", "1"])  # A live recording states no length.
def test_sound_may_outlast_the_picture(tmp_path, live):
    with av.open(str(tmp_path / "a.mkv"), "w", options={"live": live}) as container:
        picture = container.add_stream("libx264", 10, width=56, height=40)
        sound = container.add_stream("mp2", 16_000, layout="mono", bit_rate=8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.int16), layout="mono")
        silence.sample_rate = 16_000
        for photo in PHOTOS:
            container.mux(picture.encode(av.VideoFrame.from_ndarray(photo, "rgb24")))
        container.mux([*picture.encode(), *sound.encode(silence), *sound.encode()])
    with open_video(tmp_path / "a.mkv") as video:
        assert len(list(video)) == len(PHOTOS)


def test_tags_need_not_be_utf_8(tmp_path):
    source = write(tmp_path / "a.mkv", PHOTOS)
    assert b"Lavf" in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(b"Lavf", b"caf\xe9"))
    with open_video(source) as video:
        assert len(list(video)) == len(PHOTOS)


def test_a_playlist_is_not_followed(tmp_path):
    write(tmp_path / "private.mp4", PHOTOS)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(ValueError, match="or not one"), open_video(tmp_path / "list.mp4"):
        pass


def test_videos_are_not_overwritten(tmp_path, fails, tiny_weights):
    write(tmp_path / "a.mp4", PHOTOS)
    write(tmp_path / "a.mkv", PHOTOS)
    before = contents(tmp_path)
    common = ("-o", tmp_path, "--weights", tiny_weights)
    assert "would overwrite the input" in fails("predict", tmp_path / "a.mp4", *common)
    assert "only with --overwrite" in fails("predict", tmp_path / "a.mkv", *common)
    assert contents(tmp_path) == before


def test_only_videos_need_the_video_extra(tmp_path, succeeds, fails, tiny_weights, monkeypatch):
    source = write(tmp_path / "a.mp4", PHOTOS)
    monkeypatch.setitem(sys.modules, "av", None)
    common = ("-o", tmp_path / "out", "--weights", tiny_weights)
    assert "pdconv[video]" in fails("predict", source, *common)
    succeeds("predict", save(tmp_path / "a.jpg", PHOTOS[0]), *common)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_all_eight_orientations_come_out_upright(tmp_path, turns, mirror):
    # A player turns the stored frame anticlockwise, and then mirrors it.
    stored = np.rot90(PHOTOS[0][:, ::-1] if mirror else PHOTOS[0], -turns)
    source = write(tmp_path / "a.mov", [stored], rotation=90 * turns, mirror=mirror)
    with open_video(source) as video:
        (frame,) = video
    assert distance(frame.pixels, PHOTOS[0]) < 2


def encode(path, pictures, codec, layout, colours=None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, options, pix_fmt=layout)
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(
                picture, "rgba" if picture.shape[2] == 4 else "rgb24"
            )
            for target in (frame, stream.codec_context) if colours else ():
                if target is frame or not target.is_open:
                    colours.tag(target)
            container.mux(stream.encode(frame.reformat(format=layout)))
        container.mux(stream.encode())
    return path


def as_hlg(photo):
    """By ITU-R BT.2100 and BT.2408: the signal that shows the photo with its white at 203 nits."""
    to_bt2020 = np.array([[0.627, 0.329, 0.043], [0.069, 0.920, 0.011], [0.016, 0.088, 0.896]])
    shown = np.maximum(0.203 * (photo / 255) ** 2.4 @ to_bt2020.T, 1e-9)
    light = shown * (shown @ [[0.2627], [0.678], [0.0593]]) ** (-1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
    return np.rint(255 * np.where(light <= 1 / 12, np.sqrt(3 * light), bright)).astype(np.uint8)


@pytest.mark.parametrize(
    "colours", [VideoColours(9, 9, 18), VideoColours(1, 12, 1), VideoColours(2, 2, 2)]
)
def test_outputs_look_like_their_input(tmp_path, tiny_weights, monkeypatch, colours):
    stored = np.stack([as_hlg(photo) if colours.is_hdr else photo for photo in PHOTOS])
    source = encode(tmp_path / "a.mov", stored, "libx264", "yuv444p10le", colours, crf="1")
    seen = []
    levels = models.Predictor._levels
    monkeypatch.setattr(models.Predictor, "_levels", lambda *a: seen.append(a[1]) or levels(*a))
    grey, overlay, cutout = models.predict(
        source, tmp_path / "out", weights=tiny_weights, overlay=True, cutout=True
    )

    def tags(path):
        with av.open(str(path)) as container:
            return VideoColours.of(next(container.decode(video=0)))

    assert tags(source) == tags(overlay) == colours
    assert tags(cutout)[1:] == colours[1:] and not tags(grey).is_hdr
    maps = read(grey)[..., 0]
    assert distance(read(overlay)[maps < 5], stored[maps < 5]) < 3
    assert distance(read(cutout)[maps > 50], stored[maps > 50]) < 2
    predictor = models.Predictor(models.load(tiny_weights))
    ordinary = torch.cat([predictor.reduce(photo) for photo in PHOTOS])
    assert distance(torch.cat(seen).numpy(), ordinary.numpy()) < 3


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_a_videos_transparency_is_respected(tmp_path, tiny_weights, name, codec, layout):
    photo, shape = scene()
    hidden = np.dstack([photo, 255 - shape])  # The bright box is there, but cannot be seen.
    source = encode(tmp_path / name, [hidden] * 2, codec, layout)
    options = {"weights": tiny_weights, "overlay": True, "cutout": True}
    grey, overlay, cutout = models.predict(source, tmp_path / "out", **options)
    assert read(grey)[:, shape > 0].mean() < 5
    assert read(cutout, "rgba")[:, shape > 0, 3].mean() < 5
    assert read(overlay)[:, shape > 0].mean() > 245
