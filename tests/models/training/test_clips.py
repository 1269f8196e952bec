from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from pdconv.models.training.clips import Clips
from pdconv.models.training.datasets import Pair
from pdconv.models.training.examples import read_square
from pdconv.models.training.recipes import Recipe

from ...support.commands import save, scene

CPU = torch.device("cpu")


def numbered(pair):
    """Frames that are numbers, filled with their own value."""
    return np.full((48, 48, 4), pair, np.uint8)


def ramps(side):
    """A square whose red is each pixel's column and whose green is its row, from 0 to 255."""
    ramp = np.broadcast_to((np.arange(side) + 0.5) * 255 / side, (side, side))
    return np.dstack([ramp, ramp.T, ramp, ramp]).round().astype(np.uint8)


def frames_of(batch):
    return batch.pixels[:, :, 0, 0, 0].tolist()


def test_an_epoch_is_one_shuffled_pass_at_each_scale():
    recipe = Recipe(epochs=2, batch_size=4, size=32, scales=(1.5, 1.0))
    batches = Clips([(index,) for index in range(10)], numbered, recipe, 1)
    assert len(batches) == 12
    assert [batches[step].pixels.shape[2] for step in range(7)] == [48] * 3 + [32] * 3 + [48]
    passes = [np.ravel([frames_of(batches[3 * n + step]) for step in range(3)]) for n in (0, 1)]
    assert set(passes[0]) == set(passes[1]) == set(range(10))
    assert list(passes[0]) != list(passes[1])


def test_clips_are_evenly_spaced_frames_or_a_repeated_still():
    recipe = Recipe(epochs=5, batch_size=3, size=16)
    batches = Clips([tuple(range(60)), (200,)], numbered, recipe, 8)
    clips = [clip for step in range(len(batches)) for clip in frames_of(batches[step])]
    assert {tuple(set(np.diff(clip))) for clip in clips} == {(0,), (1,), (4,), (8,)}
    assert all(clip == [200] * 8 or max(clip) < 60 for clip in clips)


def test_augmentation_moves_photo_and_mask_together(tmp_path):
    mask = scene()[1]
    pair = Pair(save(tmp_path / "a.png", np.dstack([mask] * 3)), save(tmp_path / "b.png", mask))
    recipe = Recipe(batch_size=8, size=32, crop=0.2, jitter=0.2)
    images, masks, _ = Clips([(pair,)], partial(read_square, recipe.stored_size), recipe, 1)[
        0
    ].unpack(CPU)
    assert ((images[:, 1:2] > 0.45) != (masks > 0.5)).float().mean() < 0.02
    assert len(masks.unique(dim=0)) == 8
    assert 0 < (images - masks).abs().mean() < 0.2
    left_heavy = masks[..., :16].sum((1, 2, 3)) > masks[..., 16:].sum((1, 2, 3))
    assert 0 < left_heavy.sum() < 8


def test_a_pass_takes_every_clip_and_a_changing_few_of_the_stills():
    shots = [tuple(range(8))] + [(index,) for index in range(100, 140)]
    recipe = Recipe(batch_size=6, size=16, scales=1, stills_per_clip=0.5)
    clips = Clips(shots, numbered, recipe, 2)
    assert clips.pass_steps == 1
    stills = [{clip[0] for clip in frames_of(clips[step]) if clip[0] >= 100} for step in range(9)]
    assert {len(chosen) for chosen in stills} == {2} and len(set.union(*stills)) > 9
    assert sum(len(batch.pixels) for batch in clips.plain(16)) == 6
    assert Clips(shots, numbered, recipe).pass_steps == 8  # The image stage takes them all.


def test_a_still_pans_evenly_and_a_video_does_not():
    recipe = Recipe(batch_size=8, size=96, crop=0.25, pan=True)
    still, video = (
        Clips([shot], lambda _: ramps(recipe.stored_size), recipe, 5)[0].pixels[:, :, 48, 48, :2]
        for shot in ((0,), tuple(range(5)))
    )
    moves = still.float().diff(dim=1)
    assert moves.abs().mean() > 1 and moves.diff(dim=1).abs().max() <= 5
    assert not video.float().diff(dim=1).any()


def test_the_teachers_features_are_cropped_and_mirrored_with_the_photo():
    recipe = Recipe(batch_size=8, size=96, crop=0.25)
    features = ramps(16).transpose(2, 0, 1)
    batch = Clips([(0,)], lambda _: ramps(recipe.stored_size), recipe, 1, lambda _: features)[0]
    expected = F.avg_pool2d(batch.pixels[:, 0].permute(0, 3, 1, 2).float(), 16)
    assert (batch.features - expected).abs().max() < 1.5
    assert 0 < (expected[:, 0, 0, 0] > expected[:, 0, 0, -1]).sum() < 8
