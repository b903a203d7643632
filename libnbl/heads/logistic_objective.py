"""C * sum of log losses + |W|^2 / 2, arranged so that an iteration reads the features twice."""

import numpy as np

from libnbl.arrays import Integers, Tensor, beside, inner, namespace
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

    def __init__(self, centred: Tensor, codes: Integers, class_count: int) -> None:
        rows, width = centred.shape
        self.features, self.xp = centred, namespace(centred)
        self.own = (beside(codes, centred), beside(np.arange(rows), centred))
        block_rows = _UNPACKED_PRODUCT // (class_count * width)
        in_blocks = self.xp is np and class_count <= _FEW_CLASSES and block_rows >= _LEAST_BLOCK_ROWS
        self.block_rows = block_rows if in_blocks else rows
        # Inverting a block then costs about as much as a class's share of an iteration.
        self.curvature = Curvature(centred, max(_LEAST_RANK, round((rows * width / 10) ** (1 / 3))))
        self.iteration = 0
        self.point = self.xp.zeros((class_count, width + 1), dtype=centred.dtype, device=centred.device)
        log_shares = np.log(np.bincount(codes))
        self.point[:, -1] = beside(log_shares - log_shares.mean(), centred)
        self.margins = self.point[:, -1:] - self.point[self.own[0], -1]

    def begin(self, strength: float) -> None:
        """Take a new C, from the current point."""
        self.strength = strength
        self.iteration = min(self.iteration, 2)
        self.value, self.residuals = self._evaluate(self.point, self.margins)

    def _blocks(self) -> list[slice]:
        return [slice(start, start + self.block_rows) for start in range(0, len(self.features), self.block_rows)]

    def _evaluate(self, point: Tensor, margins: Tensor) -> tuple[float, Tensor]:
        """The value, and the probabilities less the one-hot labels.

        Both come from the wrong classes' total, which keeps its digits where 1 - p would round to zero.
        """
        xp = self.xp
        peak = xp.max(margins, axis=0)
        residuals = margins - peak
        xp.exp(xp.clip(residuals, _LEAST_LOG_PROBABILITY, None, out=residuals), out=residuals)
        residuals[self.own] = 0
        wrong = xp.sum(residuals, axis=0)
        residuals[self.own] = -wrong
        residuals /= wrong + xp.exp(-peak)
        loss = xp.sum(peak + xp.log1p(wrong + xp.expm1(-peak)), dtype=xp.float64)
        return self.strength * float(loss) + inner(point[:, :-1], point[:, :-1]) / 2, residuals

    def gradient(self) -> Tensor:
        self._update_curvature()
        first, *others = self._blocks()
        product = self.residuals[:, first] @ self.features[first]
        for block in others:
            product += self.residuals[:, block] @ self.features[block]
        gradient = self.xp.concat([product, self.xp.sum(self.residuals, axis=1, keepdims=True)], axis=1)
        gradient *= self.strength
        gradient[:, :-1] += self.point[:, :-1]
        return gradient

    def _update_curvature(self) -> None:
        """At iterations 0, 1, 2, 4, 8 ..., since the probabilities settle as they go."""
        iteration, self.iteration = self.iteration, self.iteration + 1
        if iteration.bit_count() > 1:
            return
        (rows, width), classes, rank = self.features.shape, len(self.point), 2 * self.curvature.rank
        # A problem that is still open this late repays more directions, while their blocks fit in memory.
        is_affordable = classes * rank**2 <= max(rows * width, 8 * classes * width, 1 << 22)
        if iteration >= 32 and self.curvature.rank < min(rows, width) and is_affordable:
            self.curvature = Curvature(self.features, rank)
        self.curvature.update(self.strength, self.residuals, alike=not iteration)

    def precondition(self, vector: Tensor) -> Tensor:
        return self.curvature.solve(vector)

    def aim(self, direction: Tensor) -> None:
        weights = self.xp.asarray(direction[:, :-1], copy=True)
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
        return value, self.strength * inner(residuals, self.margin_slopes) + inner(
            point[:, :-1], self.direction[:, :-1]
        )

    def accept(self) -> None:
        self.point, self.margins, self.value, self.residuals = self.trial
