"""What the linear heads share: a weight matrix, an intercept, and scaling that the weights absorb."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.blocks.rows import Matrix, subset
from libnbl.errors import InputError
from libnbl.heads.estimator import EstimatorHead
from libnbl.heads.labels import Labels
from libnbl.heads.scaling import Scaling, scaled
from libnbl.heads.scorers import LinearScorer, LinearTagScorer
from libnbl.heads.tag_labels import TagLabels, constant_log_odds, varying
from libnbl.heads.transform import InputTransform

# A score for every row and class is held only while they are few, or within a multiple of the features themselves.
_MOST_SCORES, _MOST_CLASSES_PER_FEATURE = 50_000_000, 16


class LinearHead(EstimatorHead):
    """Class k scores `coef_[k] @ x + intercept_[k]`, and the probabilities are the scores' softmax.

    With two classes `coef_` has one row, the second class's weights less the first's, as in scikit-learn.
    With tags it has a row for each, which scores its log odds. A subclass implements `_solve`, and `_solve_tags` if it
    `takes_tags`. It has `scaling`, which `fit_rows` applies to the features first.
    """

    # Whether fitting holds a score for every row and class, which limits the size.
    holds_all_scores: ClassVar[bool] = False
    works_in_blocks = True
    scaling: Scaling

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        """Fit on these `rows`, scaled by `scaling`. The scaling goes into the weights."""
        return self._fit_scaled(self.fit, subset(features, rows), labels[rows])

    def fit_tag_rows(self, features: Floats, flags: Flags, rows: Integers) -> Self:
        return self._fit_scaled(self._fit_flags, subset(features, rows), flags[rows])

    def _fit_scaled(self, fit: Callable[..., Self], taken: Matrix, labels: Array, **context: Any) -> Self:
        taken, offset, factor = scaled(taken, self.scaling)
        fit(taken, labels, **context)
        if self.scaling != "none":
            self._absorb_scaling(offset, factor)  # Cheaper than rescaling the test set for every fit.
        return self

    def check_size(self, rows: int, features: int, classes: int) -> None:
        if self.holds_all_scores and not can_hold_scores(rows, features, classes):
            raise InputError(
                f"{type(self).__name__} takes at most {_MOST_SCORES:,} rows x classes when there are over "
                f"{_MOST_CLASSES_PER_FEATURE} classes per feature, not {rows:,} x {classes:,}; use nb, ncm, lda or auto"
            )

    def _fit_classes(self, features: Floats, labels: Labels) -> Self:
        return self._keep(*self._solve(features, labels))

    def _fit_tags(self, features: Floats, labels: TagLabels) -> Self:
        is_learned = varying(labels.flags)
        self.coef_: Floats = np.zeros((labels.class_count, features.shape[1]))
        self.intercept_: Floats = constant_log_odds(labels.flags)
        self._start_tags(features)
        if is_learned.any():
            self.coef_[is_learned], self.intercept_[is_learned] = self._solve_tags(features, labels.only(is_learned))
        return self

    def _start_tags(self, features: Floats) -> None:
        """Set the attributes that a fit on tags must have even if no tag varies, and so nothing is solved."""

    def _solve_tags(self, features: Floats, labels: TagLabels) -> tuple[Floats, Floats]:
        """Return the weights, (tags, features), and the intercepts, for tags that some rows have and others lack."""
        raise NotImplementedError

    def _keep(self, weights: Floats, intercepts: Floats) -> Self:
        if len(self.classes_) == 2:
            weights, intercepts = np.diff(weights, axis=0), np.diff(intercepts)
        self.coef_, self.intercept_ = weights, intercepts
        return self

    def _solve(self, features: Floats, labels: Labels) -> tuple[Floats, Floats]:
        """Return the weights, (classes, features), and the intercepts, (classes,)."""
        raise NotImplementedError

    def check_parameters(self) -> None:
        self._check_choice("scaling", get_args(Scaling))
        super().check_parameters()

    def input_transform(self) -> InputTransform:
        """Return what is done to a row before `coef_` acts on it."""
        return InputTransform()

    def _absorb_scaling(self, offset: Floats, factor: Floats) -> None:
        """Make a head fitted on `(x - offset) * factor` take x itself."""
        self.coef_ = self.coef_.astype(np.float64) * factor
        self.intercept_ = self.intercept_ - self.coef_ @ offset

    def scorer(self) -> LinearScorer:
        kind = LinearTagScorer if self.is_multilabel_ else LinearScorer
        steps = vars(self.input_transform()).copy()
        coef = self.coef_ if (factors := steps.pop("factors")) is None else self.coef_ * factors
        return kind(coef=coef, intercept=self.intercept_, **steps)

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the scores, (rows, classes or tags), or for two classes the log odds of the second, (rows,)."""
        scores = self.class_scores(X)
        return scores[:, 1] if len(self.classes_) == 2 and not self.is_multilabel_ else scores


def can_hold_scores(rows: int, features: int, classes: int) -> bool:
    """Say whether a (rows, classes) matrix is small, or at least grows no faster than the features do."""
    return rows * classes <= _MOST_SCORES or classes <= _MOST_CLASSES_PER_FEATURE * features
