"""A cheap estimate of the inverse Hessian of logistic regression, one block per class.

Class k's block is I + X' diag(c_k) X, with c_k = C p_k (1 - p_k) for each row. A network's features have a few
strong directions, and the rows near a class's boundary differ from class to class. So each block is kept whole
within the leading principal directions and the intercept, and as a diagonal outside them.
"""

import numpy as np

from libnbl.arrays import Floats

_SAMPLE_PER_DIRECTION = 8
_BOUNDARY_ROWS = 3  # In units of the mean class size.


class Curvature:
    def __init__(self, centred: Floats, rank: int) -> None:
        rows, width = centred.shape
        self.rank = min(rank, width)
        self.basis, self.residuals = _leading_directions(centred, self.rank)
        self.projected = np.column_stack([centred @ self.basis, np.ones(rows, centred.dtype)])
        self.gram = self.projected.T @ self.projected

    def update(self, weights: Floats) -> None:
        """`weights` holds c, as (classes, rows); a single row stands for every class."""
        classes, rows = weights.shape
        # A class's heaviest rows count one by one, and the rest at their mean weight.
        light = rows - min(rows - 1, _BOUNDARY_ROWS * rows // classes if classes > 1 else 0)
        heavy = np.argpartition(weights, light - 1, axis=1)[:, light:]
        heavy_weights = np.take_along_axis(weights, heavy, axis=1)
        totals = weights.sum(axis=1, keepdims=True)
        floor = np.maximum(totals - heavy_weights.sum(axis=1, keepdims=True), 1e-4 * totals) / light
        scaled = self.projected[heavy]
        scaled *= np.sqrt(np.maximum(heavy_weights - floor, 0))[:, :, None]
        blocks = scaled.mT @ scaled
        blocks += floor[:, :, None] * self.gram
        diagonals = np.einsum("kii->ki", blocks)
        diagonals *= 1 + 100 * np.finfo(blocks.dtype).eps  # Keeps them positive definite despite rounding.
        diagonals[:, :-1] += 1
        self.inverses = np.linalg.inv(blocks)
        self.outside = 1 / (1 + totals * self.residuals)

    def solve(self, vector: Floats) -> Floats:
        """`vector` is (classes, features + 1), with the intercepts last."""
        weights = vector[:, :-1]
        inside = weights @ self.basis
        solved = np.matmul(self.inverses, np.column_stack([inside, vector[:, -1]])[:, :, None])[:, :, 0]
        result = np.empty_like(vector)
        if self.rank < len(self.basis):
            rest = (weights - inside @ self.basis.T) * self.outside
            np.add(rest, (solved[:, :-1] - rest @ self.basis) @ self.basis.T, out=result[:, :-1])
        else:
            result[:, :-1] = solved[:, :-1]
        result[:, -1] = solved[:, -1]
        # Adding one vector to every class changes no probability, so the minimum has the classes sum to zero.
        result -= result.mean(axis=0)
        return result


def _leading_directions(centred: Floats, rank: int) -> tuple[Floats, Floats]:
    """An orthonormal basis by randomised range finding, and each feature's variance outside it."""
    rows, width = centred.shape
    if rank == width:
        return np.eye(width, dtype=centred.dtype), np.zeros(width, centred.dtype)
    random = np.random.default_rng(0)
    order, size = random.permutation(rows), _SAMPLE_PER_DIRECTION * rank
    sample, held_out = centred[order[:size]], centred[order[-size:]]
    mixed = sample.T @ random.standard_normal((len(sample), rank), np.float32)
    basis = np.linalg.qr(sample.T @ (sample @ np.linalg.qr(mixed).Q)).Q
    held_out -= held_out @ basis @ basis.T
    return basis, np.einsum("ij,ij->j", held_out, held_out) * (max(1, width / rows) / len(held_out))
