"""C * sum of log losses + |W|^2 / 2, arranged so that an iteration reads the features twice."""

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.heads.curvature import Curvature

_LEAST_LOG_PROBABILITY = -50  # Denormal numbers would slow the matrix products many times over.
_LEAST_RANK = 16
# With few classes OpenBLAS spends longer repacking X than multiplying; it does not repack below this size.
_UNPACKED_PRODUCT, _FEW_CLASSES, _LEAST_BLOCK_ROWS = 1_000_000, 16, 16


class LogisticObjective:
    """`point` is (classes, features + 1), with the intercepts last; it starts at the class shares.

    `margins`, (classes, rows), is each class's score less that of the row's own class. It is linear in
    `point`, so a search along a line does not touch the features.
    """

    def __init__(self, centred: Floats, codes: Integers, class_count: int) -> None:
        rows, width = centred.shape
        self.features = centred
        self.own = (codes, np.arange(rows))
        block_rows = _UNPACKED_PRODUCT // (class_count * width)
        self.block_rows = block_rows if class_count <= _FEW_CLASSES and block_rows >= _LEAST_BLOCK_ROWS else rows
        # Inverting a block then costs about as much as a class's share of an iteration.
        self.curvature = Curvature(centred, max(_LEAST_RANK, round((rows * width / 10) ** (1 / 3))))
        self.iteration = 0
        self.point = np.zeros((class_count, width + 1), centred.dtype)
        log_shares = np.log(np.bincount(codes))
        self.point[:, -1] = log_shares - log_shares.mean()
        self.margins = self.point[:, -1:] - self.point[codes, -1]

    def begin(self, strength: float) -> None:
        """Take a new C, from the current point."""
        self.strength = strength
        self.iteration = min(self.iteration, 2)
        self.value, self.residuals = self._evaluate(self.point, self.margins)

    def _blocks(self) -> list[slice]:
        return [slice(start, start + self.block_rows) for start in range(0, len(self.features), self.block_rows)]

    def _evaluate(self, point: Floats, margins: Floats) -> tuple[float, Floats]:
        """The value, and the probabilities less the one-hot labels.

        Both come from the wrong classes' total, which keeps its digits where 1 - p would round to zero.
        """
        peak = margins.max(axis=0)
        residuals = margins - peak
        np.exp(np.maximum(residuals, _LEAST_LOG_PROBABILITY, out=residuals), out=residuals)
        residuals[self.own] = 0
        wrong = residuals.sum(axis=0)
        residuals[self.own] = -wrong
        residuals /= wrong + np.exp(-peak)
        loss = (peak + np.log1p(wrong + np.expm1(-peak))).sum(dtype=np.float64)
        return self.strength * float(loss) + float(np.vecdot(point[:, :-1], point[:, :-1]).sum()) / 2, residuals

    def gradient(self) -> Floats:
        self._update_curvature()
        first, *others = self._blocks()
        product = self.residuals[:, first] @ self.features[first]
        for block in others:
            product += self.residuals[:, block] @ self.features[block]
        gradient = np.column_stack([product, self.residuals.sum(axis=1)])
        gradient *= self.strength
        gradient[:, :-1] += self.point[:, :-1]
        return gradient

    def _update_curvature(self) -> None:
        """At iterations 0, 1, 2, 4, 8 ..., since the probabilities settle as they go."""
        iteration, self.iteration = self.iteration, self.iteration + 1
        if iteration.bit_count() > 1:
            return
        rank = 2 * self.curvature.rank
        # A problem that is still open this late repays more directions, while their blocks fit in memory.
        is_affordable = len(self.point) * rank**2 <= max(self.features.size, 8 * self.point.size, 1 << 22)
        if iteration >= 32 and self.curvature.rank < min(self.features.shape) and is_affordable:
            self.curvature = Curvature(self.features, rank)
        size = np.abs(self.residuals)
        weights = self.strength * size * np.maximum(1 - size, 1e-3)
        self.curvature.update(weights if iteration else weights.mean(axis=0, keepdims=True))

    def precondition(self, vector: Floats) -> Floats:
        return self.curvature.solve(vector)

    def aim(self, direction: Floats) -> None:
        weights = np.ascontiguousarray(direction[:, :-1])
        blocks = self._blocks()
        if len(blocks) == 1:
            slopes = weights @ self.features.T
        else:
            slopes = np.concatenate([self.features[block] @ weights.T for block in blocks]).T.copy()
        slopes += direction[:, -1:]
        slopes -= slopes[self.own]
        self.direction, self.margin_slopes = direction, slopes

    def try_step(self, step: float) -> tuple[float, float]:
        point, margins = self.point + step * self.direction, self.margins + step * self.margin_slopes
        value, residuals = self._evaluate(point, margins)
        self.trial = point, margins, value, residuals
        of_loss = np.vecdot(residuals, self.margin_slopes).sum(dtype=np.float64)
        of_penalty = np.vecdot(point[:, :-1], self.direction[:, :-1]).sum(dtype=np.float64)
        return value, self.strength * float(of_loss) + float(of_penalty)

    def accept(self) -> None:
        self.point, self.margins, self.value, self.residuals = self.trial
