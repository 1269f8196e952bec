import numpy as np
import pytest
from pdconv.models.evaluation import matching
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

RADIUS = 2.5


def densely_matched(points, drawing):
    distances = cdist(points, np.argwhere(drawing))
    rows, columns = linear_sum_assignment(np.where(distances <= RADIUS, distances, 1e6))
    return np.isin(range(len(points)), rows[distances[rows, columns] <= RADIUS])


@pytest.mark.parametrize("batch", [1, 30, 1000])
def test_every_choice_is_matched_as_it_would_be_alone_and_whole(monkeypatch, batch):
    monkeypatch.setattr(matching, "ROWS_PER_FLOW", batch)
    monkeypatch.setattr(matching, "ROWS_PER_MATCHING", batch)
    monkeypatch.setattr(matching, "COST_OF_A_PIXEL", 10**6)
    generator = np.random.default_rng(batch)
    points = generator.uniform(0, 40, (200, 2))  # Off the grid, so that no matchings tie.
    people = generator.random((4, 40, 40)) < np.reshape([0.02, 0.06, 0.12, 0], (4, 1, 1))
    chosen = np.logical_xor.accumulate(generator.random((25, 200)) < 0.04)
    chosen[[0, 20]] = False
    chosen[10] = chosen[9]
    chosen[-1] = True
    for choice, found in zip(chosen, matching.match(points, chosen, people, RADIUS), strict=True):
        expected = sum(densely_matched(points[choice], drawing) for drawing in people)
        assert np.array_equal(found[choice], expected) and not found[~choice].any()
