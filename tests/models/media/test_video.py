import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from pdconv.models.media.video import open_video

from pdconv import models

from ...support.commands import contents, distance, launch, names_in, save, scene, thread_count

PHOTOS = [scene(seed)[0] for seed in range(6)]


def write(path, photos, *, milliseconds=None, rotation=0, aspect=None, **muxer_options):
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options=muxer_options) as container:
        stream = container.add_stream("libx264", 10, {"crf": "1"}, pix_fmt="yuv444p")
        stream.height, stream.width = photos[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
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
    assert distance(read(out / "phone.cutout.mov", "rgba")[..., 3], expected) < 2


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
