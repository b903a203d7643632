"""A cheap estimate of the inverse Hessian of logistic regression, one block per class.

Class k's block is I + X' diag(c_k) X, with c_k = C p_k (1 - p_k) for each row. A network's features have a few
strong directions, and the rows near a class's boundary differ from class to class. So each block is kept whole
within the leading principal directions and the intercept, and as a diagonal outside them.
"""

import numpy as np

from libnbl.arrays import Tensor, beside
from libnbl.solvers.centred import Centred, CentredBlock

_SAMPLE_PER_DIRECTION = 8
_BOUNDARY_ROWS = 3  # In units of the mean class size.
_MOST_BOUNDARY_ROWS_PER_DIRECTION = 80
_GROUPS = 12  # Of classes, whose boundary rows are in memory together.
_LEAST_GROUP_VALUES = 1 << 16


class Projection:
    """A block of rows in the principal directions of `basis`, with a last column of ones for the intercept."""

    def __init__(self, rows: CentredBlock, basis: Tensor) -> None:
        self.xp, self.rank = rows.xp, basis.shape[1]
        self.projected = rows.project(self.xp.concat([basis, basis[:, :1]], axis=1))
        self.projected[:, -1] = 1
        self.gram = self.projected.T @ self.projected

    def hessians(
        self, strength: float, residuals: Tensor, sample_weight: Tensor | None, all_rows: int, *, alike: bool
    ) -> tuple[Tensor, Tensor]:
        """Return each class's X' diag(c_k) X over these rows, which are some of `all_rows`, and its sum of c_k.

        `residuals` are the probabilities less the one-hot labels, (classes, rows). If `alike`, one matrix serves
        every class. If they have the rows once for each of several folds, each class has a matrix for each fold.
        """
        xp, size = self.xp, self.xp.abs(self._by_boundary(residuals))
        weights = strength * size * xp.clip(1 - size, 1e-3, None)
        if sample_weight is not None:
            weights *= sample_weight
        weights = self._at_start(weights) if alike else weights
        classes, rows = len(weights), len(self.projected)
        weights = xp.reshape(weights, (-1, rows))
        # A class's heaviest rows count one by one, and the rest at their mean weight.
        most = 0 if alike else -(-_MOST_BOUNDARY_ROWS_PER_DIRECTION * self.rank * rows // all_rows)
        light = rows - min(rows - 1, most, self._boundary_rows(rows, classes))
        heavy = (np.argpartition(weights, light - 1, axis=1) if xp is np else xp.argsort(weights, axis=1))[:, light:]
        heavy_weights = xp.take_along_axis(weights, heavy, axis=1)
        totals = xp.sum(weights, axis=1, keepdims=True)
        floor = xp.maximum(totals - xp.sum(heavy_weights, axis=1, keepdims=True), 1e-4 * totals) / light
        roots, blocks = xp.sqrt(xp.clip(heavy_weights - floor, 0, None)), floor[:, :, None] * self.gram
        at_once = 1 + max(len(blocks) // _GROUPS, _LEAST_GROUP_VALUES // ((rows - light + 1) * self.rank))
        for group in (slice(start, start + at_once) for start in range(0, len(blocks), at_once)):
            blocks[group] += self._weighted_grams(heavy[group], roots[group])
        return blocks, totals

    def _by_boundary(self, residuals: Tensor) -> Tensor:
        return residuals[:1] if len(residuals) == 2 else residuals  # Two classes share one boundary.

    def _at_start(self, weights: Tensor) -> Tensor:
        return self.xp.mean(weights, axis=0, keepdims=True)

    def _boundary_rows(self, rows: int, classes: int) -> int:
        return _BOUNDARY_ROWS * rows // classes

    def _weighted_grams(self, rows: Tensor, roots: Tensor) -> Tensor:
        scaled = self.projected[rows]
        scaled *= roots[:, :, None]
        return scaled.mT @ scaled


class TagProjection(Projection):
    """The same for tags, each of which has a boundary of its own."""

    def _by_boundary(self, residuals: Tensor) -> Tensor:
        return residuals

    def _at_start(self, weights: Tensor) -> Tensor:
        return weights

    def _boundary_rows(self, rows: int, classes: int) -> int:
        return rows // 3


class Curvature:
    """The preconditioner for these `rows`, with `rank` principal directions. Call `update` before `solve`."""

    def __init__(self, rows: Centred, rank: int) -> None:
        self.xp, self.rank, self.spread, self.count = rows.xp, min(rank, rows.width), rows.spread, rows.count
        self.basis, self.variances_outside = _leading_directions(rows, self.rank)

    def update(self, strength: float, classes: int, blocks: Tensor, totals: Tensor) -> None:
        """Invert the blocks, given the sums over all rows of what `Projection.hessians` returns."""
        xp, self.classes, self.totals = self.xp, classes, totals
        diagonals = xp.reshape(blocks, (len(blocks), -1))[:, :: self.rank + 2]
        diagonals *= 1 + 100 * float(xp.finfo(blocks.dtype).eps)  # Keeps them positive definite despite rounding.
        diagonals[:, :-1] += 1
        # Once a class is set apart its intercept has no curvature, and would take up every step.
        diagonals[:, -1] += min(1 / (self.spread or 1), strength * self.count / classes / 100)
        self.inverses = xp.linalg.inv(blocks)
        self.outside = 1 / (1 + self.totals * self.variances_outside)

    def solve_inside(self, vector: Tensor) -> Tensor:
        """Apply the inverse blocks to a vector in the principal directions and the intercept, (classes, rank + 1)."""
        return self.xp.reshape(self.inverses @ self._by_block(vector)[..., None], vector.shape)

    def _by_block(self, vector: Tensor) -> Tensor:
        """Give the rows of `vector` an axis for the blocks, which several classes may share."""
        return self.xp.reshape(vector, (-1, len(self.inverses), vector.shape[1]))

    def inside(self, vector: Tensor) -> Tensor:
        """Project `vector`, (classes, features + 1), on the principal directions, and keep its intercepts."""
        return self.xp.concat([vector[:, :-1] @ self.basis, vector[:, -1:]], axis=1)

    def solve(self, vector: Tensor) -> Tensor:
        """Multiply `vector`, (classes, features + 1) with the intercepts last, by the estimated inverse Hessian."""
        xp, weights = self.xp, vector[:, :-1]
        inside = self.inside(vector)
        solved = self.solve_inside(inside)
        if self.rank < len(self.basis):
            rest = xp.reshape(self._by_block(weights - inside[:, :-1] @ self.basis.T) * self.outside, weights.shape)
            rest += (solved[:, :-1] - rest @ self.basis) @ self.basis.T
            solved = xp.concat([rest, solved[:, -1:]], axis=1)
        return self._identified(solved)

    def _identified(self, step: Tensor) -> Tensor:
        """Adding one vector to every class changes no probability, so the minimum has the classes sum to zero."""
        by_class = self.xp.reshape(step, (self.classes, -1))
        by_class -= by_class.sum(axis=0) / self.classes
        return self.xp.reshape(by_class, step.shape)


class TagCurvature(Curvature):
    """The preconditioner for tags, none of which constrains another."""

    def _identified(self, step: Tensor) -> Tensor:
        return step


def _leading_directions(centred: Centred, rank: int) -> tuple[Tensor, Tensor]:
    """Return an orthonormal basis, found by randomised range finding, and each feature's variance outside it."""
    xp, like, rows, width = centred.xp, centred.offset, centred.count, centred.width
    if rank == width:
        return xp.eye(width, dtype=like.dtype, device=like.device), xp.zeros_like(like)
    random = np.random.default_rng(0)
    order, size = beside(random.permutation(rows), like), _SAMPLE_PER_DIRECTION * rank
    sample = centred.take(order[:size])
    noise = xp.astype(beside(random.standard_normal((len(sample), rank), np.float32), like), like.dtype)
    sketch = sample.T @ noise
    del sample, noise  # NumPy's QR works on several copies in float64, so the sample is taken again after it.
    basis = xp.linalg.qr(sketch).Q
    sample = centred.take(order[:size])
    sketch = sample.T @ (sample @ basis)
    del sample
    basis = xp.linalg.qr(sketch).Q
    sample = centred.take(order[-size // 2 :])
    sample -= sample @ basis @ basis.T
    return basis, xp.sum(sample**2, axis=0) * (max(1, width / rows) / len(sample))
