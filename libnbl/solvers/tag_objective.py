"""The sum of one two-class logistic objective per tag, in which one product with the features serves every tag."""

import numpy as np

from libnbl.arrays import Array, Floats, Tensor, on_host
from libnbl.solvers.curvature import TagCurvature, TagProjection
from libnbl.solvers.logistic_loss import LEAST_LOG_PROBABILITY, ROUNDING_UNITS, LogisticLoss
from libnbl.solvers.logistic_objective import LogisticObjective


class TagLoss(LogisticLoss):
    """The log losses of every row and tag of a block, whose flags and weights are (rows, tags).

    `margins`, (tags, rows), holds the log odds, and `residuals` the probabilities less the flags.
    """

    projection_type = TagProjection

    def _take_labels(self, labels: Array) -> None:
        # A margin times its sign is the log odds of the wrong answer.
        self.signs = self._by_row(1 - 2 * labels.astype(np.int8))

    def relative(self, scores: Tensor) -> Tensor:
        return scores

    def _free(self, by_class: Tensor) -> Tensor:
        return by_class

    def _for_every_class(self, free: Tensor) -> Tensor:
        return free

    def probabilities(self, residuals: Tensor) -> Tensor:
        """Return the probability of each wrong answer, which keeps its digits where that of the right one would not."""
        return self.signs * residuals

    def response(self, probabilities: Tensor, margin_changes: Tensor) -> Tensor:
        return probabilities * (1 - probabilities) * margin_changes

    def evaluate(self, margins: Tensor) -> tuple[float, Tensor]:
        xp, wrong = self.xp, self.signs * margins
        # In place, since with many tags these passes are a good part of an iteration.
        lesser_odds = xp.abs(wrong)
        losses = wrong + lesser_odds
        losses /= 2
        lesser_odds *= -1
        xp.exp(xp.clip(lesser_odds, LEAST_LOG_PROBABILITY, None, out=lesser_odds), out=lesser_odds)
        losses += xp.log1p(lesser_odds)
        residuals = xp.maximum(lesser_odds, xp.astype(wrong > 0, wrong.dtype))
        lesser_odds += 1
        residuals /= lesser_odds
        residuals *= self.signs
        return float(xp.sum(self.weighted(losses), dtype=xp.float64)), residuals

    def intercept_sums(self, residuals: Tensor) -> tuple[Floats, Floats]:
        xp, slopes = self.xp, self.response(self.probabilities(residuals), 1)
        curvatures, totals = (xp.sum(self.weighted(each), axis=1, dtype=xp.float64) for each in (slopes, residuals))
        return on_host(curvatures), on_host(totals)

    @staticmethod
    def intercept_step(curvatures: Floats, totals: Floats) -> Floats:
        return -totals / (curvatures + 1e-300)

    def shifted(self, residuals: Tensor, step: Tensor) -> Tensor:
        return residuals + self.response(self.probabilities(residuals), step[:, None])

    def entropies(self, residuals: Tensor) -> Tensor | None:
        xp, wrong, limits = self.xp, self.probabilities(residuals), self.xp.finfo(residuals.dtype)
        if not (xp.min(wrong) >= 0 and xp.max(wrong) <= 1 + ROUNDING_UNITS * limits.eps):
            return None
        return -wrong * xp.log(wrong + limits.tiny) - (1 - wrong) * xp.log1p(-xp.clip(wrong, None, 1 - limits.eps))


class TagObjective(LogisticObjective):
    """C * the log losses of every row and tag + |W|^2 / 2, at a `point` of shape (tags, features + 1).

    The labels are flags, (rows, tags), and each tag must be on in some rows and off in others.
    """

    loss_type, curvature_type = TagLoss, TagCurvature
    # Every tag has many rows near its boundary, so a refresh costs several iterations.
    skipped_refreshes = (1, 4, 16)

    def _first_intercepts(self, labels: Array, sample_weight: Floats | None) -> Floats:
        weights = 1 if sample_weight is None else sample_weight
        on, off = (np.sum(side * weights, axis=0) for side in (labels, ~labels))
        return np.asarray(np.log(on / off))

    def strength_for(self, C: float) -> float:
        return C

    def stiffness(self, strength: float) -> float:
        return float(strength * self.rows.spread * self.rows.count / 4)
