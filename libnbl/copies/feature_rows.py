"""Rows of a feature table that are the same but for rounding, as when features were exported twice."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from libnbl.arrays import Floats, Integers

# Among fewer features, different rows are often this near by chance.
_LEAST_WIDTH = 8
_NEAR = 0.01  # As a share of the median distance between rows.
_SAMPLE_ROWS, _PROJECTIONS, _SEARCHED_PROJECTIONS, _NEIGHBOURS, _LARGEST_SET = 2000, 32, 8, 8, 200
_ROWS_SEARCHED_AT_ONCE = 16_384


def near_copies(count: int, read: Callable[[Integers], Iterable[Floats]]) -> Integers:
    """Give each row the number of the first row of its set, which is its own number if it has no near copy.

    `read` yields the rows with some sorted numbers, in blocks. Distances are taken between standardised rows, in a
    random projection.
    """
    random, own = np.random.default_rng(0), np.arange(count)
    sample = random.permutation(count)[:_SAMPLE_ROWS]
    spreads = np.concatenate(list(read(np.sort(sample)))).std(axis=0, dtype=np.float64)
    if np.count_nonzero(spreads) < _LEAST_WIDTH:
        return own
    directions = random.standard_normal((len(spreads), _PROJECTIONS)) / np.where(spreads > 0, spreads, np.inf)[:, None]
    points, start = np.empty((count, _PROJECTIONS), np.float32), 0
    for block in read(own):
        points[start : (start := start + len(block))] = block @ directions.astype(np.float32)
    limit = _NEAR * np.median(np.linalg.norm(np.diff(points[sample].astype(np.float64), axis=0), axis=1))
    tree = KDTree(points[:, :_SEARCHED_PROJECTIONS], balanced_tree=False)

    def links(rows: Integers) -> tuple[Integers, Integers]:
        nearest = tree.query(tree.data[rows], _NEIGHBOURS, distance_upper_bound=limit)[1]
        first, second = np.repeat(rows, _NEIGHBOURS), nearest.ravel()
        first, second = (each[(second < len(points)) & (first != second)] for each in (first, second))
        is_near = np.linalg.norm(points[first].astype(np.float64) - points[second], axis=1) < limit
        return first[is_near], second[is_near]

    if not len(links(sample)[0]):  # Copies too rare to show in the sample cannot move the error.
        return own
    pairs = tuple(np.hstack([links(rows) for rows in np.array_split(own, 1 + count // _ROWS_SEARCHED_AT_ONCE)]))
    sets = connected_components(
        sparse.coo_array((np.ones(len(pairs[0])), pairs), (len(own), len(own))), directed=False
    )[1]
    firsts = np.unique(sets, return_index=True)[1]
    return np.where(np.bincount(sets)[sets] <= _LARGEST_SET, firsts[sets], own)
