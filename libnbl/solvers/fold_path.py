"""One logistic regression for each fold of a cross-validation, all solved together.

The folds share one matrix of rows, and each gives the weight 0 to the rows that it holds out. The sum of their
objectives is minimised as one problem, so one product with the features and one step of L-BFGS serve them all. That
matters most for small fits, whose time is the interpreter's and not the arithmetic's.

Row `k * folds + f` of a point belongs to class k in fold f. Scores of shape (classes * folds, rows) are then also
the scores, (classes, folds * rows), of a single fit that has every row once for each fold.
"""

import numpy as np

from libnbl.arrays import Array, Floats, Integers, Tensor
from libnbl.solvers.centred import Centred, CentredBlock
from libnbl.solvers.logistic_loss import LogisticLoss
from libnbl.solvers.logistic_objective import LogisticObjective
from libnbl.solvers.logistic_path import LogisticPath


class FoldLoss(LogisticLoss):
    """The log losses of a block of rows in every fold, whose weights are (rows, folds)."""

    def _take_labels(self, labels: Array) -> None:
        assert self.sample_weight is not None
        self.folds, self.row_count = self.sample_weight.shape
        self.count, self.sample_weight = self.folds * self.row_count, self.xp.reshape(self.sample_weight, (-1,))
        super()._take_labels(np.tile(labels, self.folds))

    def _scores_of(self, intercepts: Tensor) -> Tensor:
        return self.xp.repeat(self.xp.reshape(intercepts, (-1, self.folds)), self.row_count, axis=1)

    def margins_of(self, point: Tensor, rows: CentredBlock | None = None) -> Tensor:
        xp = self.xp
        free = xp.reshape(self._free(xp.reshape(point, (len(point) // self.folds, -1))), (-1, point.shape[1]))
        scores = self.rows.scores(free[:, :-1], free[:, -1])
        return self.relative(self._for_every_class(xp.reshape(scores, (-1, self.count))))

    def gradient_of(self, residuals: Tensor, rows: CentredBlock | None = None) -> Tensor:
        xp, free = self.xp, self.weighted(self._free(residuals))
        sums = self.rows.sums(xp.reshape(free, (-1, self.row_count)))
        return xp.reshape(self._for_every_class(xp.reshape(sums, (len(free), -1))), (-1, sums.shape[1]))


class FoldObjective(LogisticObjective):
    """The sum of the folds' objectives, at a `point` of shape (classes * folds, features + 1)."""

    loss_type = FoldLoss

    def _first_intercepts(self, labels: Array, sample_weight: Floats | None) -> Floats:
        assert sample_weight is not None
        of_one_fold = super()._first_intercepts
        return np.column_stack([of_one_fold(labels, weights) for weights in sample_weight.T]).ravel()


class FoldPath(LogisticPath):
    """`weights` is (rows, folds), with every class in every fold. It has no proof, so use only `approximate`."""

    def __init__(
        self, features: Tensor, codes: Integers, class_count: int, weights: Floats, expected_fits: int
    ) -> None:
        self.labels = codes, class_count, weights
        self._start(features, class_count * weights.shape[1], expected_fits)

    def _objective_on(self, rows: Centred, given: Centred | None) -> FoldObjective:
        return FoldObjective(rows, *self.labels)
