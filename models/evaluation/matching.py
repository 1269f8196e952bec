"""Matching predicted edge pixels one to one with the pixels that each person marked.

Of the matchings with the most pairs, the one with the least total distance counts. Its solver takes
time with the square of its rows, so it is given only the rows that compete for too few columns, one
connected region at a time, and only the regions that differ from those of the threshold before.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..extras import require

sparse = require("scipy.sparse", "eval")
csgraph = require("scipy.sparse.csgraph", "eval")
spatial = require("scipy.spatial", "eval")

COST_OF_A_PIXEL = 100  # Costs are whole numbers, as in BSDS's benchmark.
# Small regions are solved together, in batches of about these rows, as each call has its price.
ROWS_PER_FLOW = 1024
ROWS_PER_MATCHING = 192

Links = Any  # A sparse array of costs, in compressed rows.


def match(points: np.ndarray, chosen: np.ndarray, people: np.ndarray, radius: float) -> np.ndarray:
    """With how many of the people each point is matched, for each choice among the points.

    Args:
        points: (N, 2) places of predicted pixels.
        chosen: (choices, N) booleans. The more alike neighbouring choices are, the less work.
        people: (people, H, W) booleans.
        radius: How far apart two pixels may be, and still match.
    """
    links, owners = _link(points, people, radius)
    matches = np.zeros(chosen.shape, np.min_scalar_type(len(people)))
    present = np.zeros(len(owners), bool)
    contested = present.copy()
    wins = present.copy()
    for index, choice in enumerate(chosen):
        was_present = present
        was_contested = contested
        present = choice[owners]
        contested = contested & present
        for rows, part in _changed_regions(links, present, was_present, ROWS_PER_FLOW):
            contested[rows] = _may_go_unmatched(part)
        for rows, part in _changed_regions(links, contested, was_contested, ROWS_PER_MATCHING):
            wins[rows] = _in_cheapest_matching(part)
        matched = np.where(contested, wins, present)
        matches[index] = np.bincount(owners[matched], minlength=len(points))
    return matches


def _link(points: np.ndarray, people: np.ndarray, radius: float) -> tuple[Links, np.ndarray]:
    """The costs of all possible pairs, and each row's point.

    A point has a row for each person who marked a pixel near it. A marked pixel has a column.
    """
    marked = np.argwhere(people)
    others = spatial.KDTree(marked[:, 1:])
    pairs = spatial.KDTree(points).sparse_distance_matrix(others, radius, output_type="ndarray")
    keys, rows = np.unique(marked[pairs["j"], 0] * len(points) + pairs["i"], return_inverse=True)
    places = (rows.astype(np.int32), pairs["j"].astype(np.int32))
    costs = 1 + np.rint(COST_OF_A_PIXEL * pairs["v"])  # The solver takes 0 for no link.
    return sparse.csr_array((costs, places), (len(keys), len(marked))), keys % len(points)


def _changed_regions(
    links: Links, now: np.ndarray, before: np.ndarray, batch: int
) -> Iterator[tuple[np.ndarray, Links]]:
    """The rows and links of those connected regions of `now` that `before` lacked, in batches."""
    rows = np.flatnonzero(now)
    changed = np.flatnonzero(now != before)
    if not len(rows) or not len(changed):
        return
    kept = links[rows]
    starts = np.pad(kept.indptr, (0, kept.shape[1]), "edge")
    graph = sparse.csr_array((kept.data, kept.indices + len(rows), starts), (sum(kept.shape),) * 2)
    regions = csgraph.connected_components(graph, directed=False)[1]
    touched = regions[len(rows) + links[changed].indices]
    stale = np.flatnonzero(np.isin(regions[: len(rows)], touched, kind="table"))
    stale = stale[np.argsort(regions[stale], kind="stable")]
    firsts = np.flatnonzero(np.diff(regions[stale], prepend=-1))
    firsts = firsts[np.diff(firsts // batch, prepend=-1) > 0]
    for first, end in pairwise([*firsts, len(stale)]):
        yield rows[stale[first:end]], _without_empty_columns(kept[stale[first:end]])


def _without_empty_columns(links: Links) -> Links:
    used = np.flatnonzero(np.bincount(links.indices) > 0)
    renumbered = np.empty(links.shape[1], np.int32)
    renumbered[used] = np.arange(len(used))
    shape = (links.shape[0], len(used))
    return sparse.csr_array((links.data, renumbered[links.indices], links.indptr), shape)


def _may_go_unmatched(links: Links) -> np.ndarray:
    """Which rows some largest matching leaves out: those that a maximum flow can still reach."""
    # SciPy's maximum_bipartite_matching can take many minutes on these long chains.
    rows, columns = links.shape
    source = rows + columns
    sink = source + 1
    targets = np.concatenate([links.indices + rows, np.full(columns, sink), np.arange(rows)])
    starts = np.concatenate([links.indptr, links.nnz + 1 + np.arange(columns), [len(targets)] * 2])
    arrays = (np.ones(len(targets), np.int32), targets.astype(np.int32), starts.astype(np.int32))
    capacity = sparse.csr_array(arrays, (sink + 1, sink + 1))
    residue = capacity - csgraph.maximum_flow(capacity, source, sink).flow
    reached = np.zeros(sink + 1, bool)
    reached[csgraph.breadth_first_order(residue, source, return_predecessors=False)] = True
    return reached[:rows]


def _in_cheapest_matching(links: Links) -> np.ndarray:
    """Which rows have a column in the cheapest of the largest matchings."""
    rows, columns = links.shape
    # Each row gets a column of its own that stands for no match, dearer than any matching.
    own = np.arange(rows + 1, dtype=np.int32)
    costs = np.insert(links.data, links.indptr[1:], 1 + rows * links.data.max())
    targets = np.insert(links.indices, links.indptr[1:], columns + own[:-1])
    problem = sparse.csr_array((costs, targets, links.indptr + own), (rows, columns + rows))
    return csgraph.min_weight_full_bipartite_matching(problem)[1] < columns
