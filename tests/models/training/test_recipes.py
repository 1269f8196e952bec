import math

import numpy as np
import pytest
import torch
from pdconv.models.training import losses
from pdconv.models.training.recipes import Recipe, recipe_for
from skimage.metrics import structural_similarity


def test_the_papers_rates_fall_at_their_epochs():
    for network, epochs in {"sdnet": (89, 90, 149, 150), "stdnet-a": (29, 30, 49, 50)}.items():
        recipe = recipe_for(network)
        rates = [recipe.rate_at(epoch, recipe.epochs) for epoch in epochs]
        assert rates == pytest.approx([1e-3, 1e-4, 1e-4, 1e-5])
    assert recipe_for("ddnet").rate_at(499, 500) == 1e-4


def test_the_short_recipe_rises_falls_and_grows():
    recipe = recipe_for("sdnet", "short")
    rates = [recipe.rate_at(step, 900) for step in range(900)]
    assert max(rates) == pytest.approx(recipe.lr) and rates.index(max(rates)) == 44
    assert 0 < rates[-1] < rates[0] < recipe.lr / 40
    assert [recipe.size_at(step, 700) for step in range(0, 700, 100)] == list(range(80, 177, 16))
    assert recipe.options == {"norm": True}


@pytest.mark.parametrize(
    "change",
    [{"epochs": 0}, {"lr": math.nan}, {"loss": ("dice",)}, {"scales": ()}, {"start_size": 400}],
)
def test_impossible_settings_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Recipe(**change)


def test_settings_take_their_plain_forms():
    recipe = Recipe(loss="iou", scales=1, milestones=np.array([0.5]), seed=np.int64(3))
    assert (recipe.loss, recipe.scales, recipe.milestones) == (("iou",), (1.0,), (0.5,))
    assert (type(recipe.seed), type(recipe.milestones[0])) == (int, float)
    for change in ({"epochs": 1.5}, {"flip": "no"}, {"lr": "1e-3"}):
        with pytest.raises(TypeError, match=f"{next(iter(change))} must be of type"):
            Recipe(**change)


def test_balanced_cross_entropy_weighs_each_image_by_itself():
    masks = torch.tensor([[1.0, 0, 0, 0], [1, 1, 0, 0]]).view(2, 1, 2, 2)
    weights = [3 / 4 + 3 * 1.1 / 4, 2 / 2 + 2 * 1.1 / 2]
    loss = losses.balanced_bce(torch.zeros_like(masks), masks)
    assert loss.item() == pytest.approx(math.log(2) * sum(weights) / 2)


def test_iou_and_mse_are_taken_after_the_sigmoid():
    masks = torch.zeros(1, 1, 100, 100)
    masks[..., :50] = 1
    assert losses.iou(torch.zeros_like(masks), masks).item() == pytest.approx(2 / 3, abs=1e-3)
    assert losses.mse(torch.zeros_like(masks), masks).item() == 0.25


def test_ssim_matches_scikit_image():
    masks = (torch.rand(1, 1, 24, 31) > 0.5).double()
    logits = masks + torch.randn_like(masks)
    expected = structural_similarity(
        logits.sigmoid()[0, 0].numpy(),
        masks[0, 0].numpy(),
        data_range=1,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert losses.ssim(logits, masks).item() == pytest.approx(1 - expected)
