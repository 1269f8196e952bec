import numpy as np
import pytest
from pdconv.models.evaluation.thinning import suppress_non_maxima, thin
from scipy import ndimage
from skimage import morphology


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 2), (40, 56)])
def test_thinning_is_scikit_images(shape):
    generator = np.random.default_rng(0)
    for blur in (0, 1, 3):
        field = ndimage.gaussian_filter(generator.normal(size=shape), blur)
        for share in (0, 0.05, 0.3, 0.6, 0.9, 1):
            marked = field >= np.quantile(field, share)
            for view in (marked, marked.T, ~marked):
                np.testing.assert_array_equal(thin(view), morphology.thin(view), strict=True)


@pytest.mark.parametrize("normal", [(0, 1), (1, 0), (1, 1), (1, -1)])
def test_only_the_crest_of_a_ridge_survives_suppression(normal):
    across = np.tensordot(normal, np.mgrid[-20:21, -20:21], 1)
    ridge = np.rint(200 * np.exp(-((across / np.hypot(*normal) / 2) ** 2))).astype(np.uint8)
    kept = suppress_non_maxima(ridge)
    inside = np.s_[6:-6, 6:-6]
    assert (kept[inside][across[inside] == 0] > 160).all()
    assert kept[inside][np.abs(across[inside]) > 1].max() <= 1
    assert not kept[[0, -1]].any() and not kept[:, [0, -1]].any()
