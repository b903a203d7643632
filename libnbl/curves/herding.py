"""Uncertainty herding: a greedy choice of the rows that best cover the rows still in doubt.

With a kernel k, let c_n be row n's largest k to a labelled row, and u_n its weight. The gain of labelling x is
sum_n u_n max(k(x_n, x) - c_n, 0). The row of most gain is picked, c is updated, and so on.
"""

import numpy as np
from sklearn.utils import gen_batches

from libnbl.arrays import Floats, Integers

_KERNEL_SHARPNESS = 2
_BLOCK_ROWS, _REFRESHED_ROWS = 256, 32


def kernel(first: Floats, second: Floats) -> Floats:
    """Return exp(2 (cosine - 1)) for every pair of unit-length rows, which is a Gaussian kernel on the sphere."""
    values = first @ second.T
    values -= 1
    values *= _KERNEL_SHARPNESS
    return np.asarray(np.exp(values, out=values))


def herd(points: Floats, weights: Floats, labelled: Floats, candidates: Floats, count: int) -> Integers:
    """Return the numbers of up to `count` of the `candidates`, in the order in which they are picked.

    `points` are the rows to cover, with their `weights`. All rows have unit length.
    """
    covered, weights = np.zeros(len(points), points.dtype), weights.astype(points.dtype)
    for start in range(0, len(labelled), _BLOCK_ROWS):
        np.maximum(covered, kernel(labelled[start : start + _BLOCK_ROWS], points).max(axis=0), out=covered)
    similarities = kernel(candidates, points)

    def gains_of(rows: slice | Integers) -> Floats:
        excess = similarities[rows] - covered
        return np.asarray(np.maximum(excess, 0, out=excess) @ weights)

    picked = np.empty(min(count, len(candidates)), np.intp)
    if not len(picked):
        return picked
    gains = np.concatenate([gains_of(block) for block in gen_batches(len(candidates), _REFRESHED_ROWS)])
    is_current = np.ones(len(gains), bool)
    for place in range(len(picked)):
        # Gains only fall, so an old one is an upper bound, and only the largest need to be computed again.
        while not is_current[best := gains.argmax()]:
            stale = np.flatnonzero(~is_current)
            stale = stale[np.argpartition(gains[stale], -min(_REFRESHED_ROWS, len(stale)))[-_REFRESHED_ROWS:]]
            gains[stale], is_current[stale] = gains_of(stale), True
        picked[place], gains[best] = best, -1
        np.maximum(covered, similarities[best], out=covered)
        is_current = gains < 0
    return picked
