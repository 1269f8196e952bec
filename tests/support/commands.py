import io
import os
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

COMMAND = Path(sys.executable).with_name("pdconv")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def launch(*arguments, program=(COMMAND,)):
    """Runs the installed command."""
    command = [str(part) for part in (*program, *arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD, timeout=600)


@contextmanager
def thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


def save_heic(path, photo, *, quarter_turns=0, code_points=(1, 13)):
    """An HEVC picture in the fewest boxes that make a HEIF file, as pi-heif cannot write."""

    def box(kind, *parts):
        return struct.pack(">I4s", 8 + len(b"".join(parts)), kind) + b"".join(parts)

    height, width = photo.shape[:2]
    clip = io.BytesIO()
    with av.open(clip, "w", "mp4") as container:
        options = {"x265-params": "log-level=none:qp=4:bframes=0:pools=none"}
        stream = container.add_stream("libx265", 1, options, width=width, height=height)
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(photo, "rgb24")), *stream.encode()]
        )
    with av.open(io.BytesIO(clip.getvalue())) as container:
        configuration = container.streams[0].codec_context.extradata
        picture = bytes(next(container.demux()))
    version = bytes(4)
    properties = [
        box(b"hvcC", configuration),
        box(b"ispe", version, struct.pack(">II", width, height)),
        box(b"colr", b"nclx", struct.pack(">HHHB", *code_points, 6, 0)),
        box(b"irot", bytes([quarter_turns])),
    ]
    links = box(b"ipma", version, struct.pack(">IHB4B", 1, 1, 4, 0x81, 2, 3, 0x84))
    start = box(b"ftyp", b"heic", version, b"mif1heic") + box(b"mdat", picture)
    extent = struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, len(start) - len(picture), len(picture))
    meta = box(
        b"meta",
        version,
        box(b"hdlr", version, bytes(4), b"pict", bytes(13)),
        box(b"pitm", version, b"\0\1"),
        box(b"iloc", version, extent),
        box(b"iinf", version, b"\0\1", box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
        box(b"iprp", box(b"ipco", *properties), links),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start + meta)
    return path


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def scene(seed=0, height=40, width=56):
    """A smooth photo with a bright box on it, and the box's mask."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 120, (3, 4, 3), np.uint8))
    photo = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    top, left = generator.integers(0, [height // 2 + 1, width // 2 + 1])
    mask = np.zeros((height, width), np.uint8)
    mask[top : top + height // 3 + 1, left : left + width // 3 + 1] = 255
    photo[mask > 0] = generator.integers(190, 256, 3)
    return photo, mask


def write_pairs(images, masks, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        photo, mask = scene(seed)
        save(images / f"{name}.jpg", photo, quality=95)
        save(masks / f"{name}.png", mask)


def curve(run, name):
    """A run's TensorBoard values by step."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {event.step: event.value for event in events.Scalars(name)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in contents(folder))
