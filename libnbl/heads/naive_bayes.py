"""Naive Bayes as Zheng et al. 2023 define it, which is linear in the features."""

from copy import copy
from typing import Any, Literal, Self

import numpy as np

from libnbl.arrays import Array, Floats, Integers
from libnbl.blocks.rows import Matrix, total
from libnbl.heads.head import is_number
from libnbl.heads.labels import ClassWeight, Labels
from libnbl.heads.linear import LinearHead
from libnbl.heads.moments import class_moments, moments_and_range, tag_moments
from libnbl.heads.scaling import Scaling
from libnbl.heads.tag_labels import TagLabels
from libnbl.heads.transform import InputTransform

PAPER_VARIANCE_FLOOR = 1e-9


class NaiveBayes(LinearHead):
    """Naive Bayes with the class shares as priors.

    Gaussian: a mean per class and feature, and one variance per feature, pooled over the classes.
    (scikit-learn's `GaussianNB` has a variance per class too, and is not linear.)
    Bernoulli: P(x_j is on | class k) = (count + alpha) / (rows of k + 2 alpha).

    Parameters
    ----------
    distribution : "gaussian", "bernoulli" or "auto"
        "auto" is Bernoulli if every value is 0 or 1.
    variance_floor : "auto" or float
        A number is added to every variance; the paper adds 1e-9, under which a feature that happens to be
        constant within classes outweighs all others. "auto" ignores such a feature, and keeps every other
        variance at or above the feature's total variance / (m - K + 1).
    alpha : float
        Laplace smoothing of the Bernoulli form.
    threshold : float
        The Bernoulli form counts a feature as on above this value.
    scaling : "min-max", "standard" or "none"
        How `fit_rows`, and so a learning curve, scales the features first. `fit` scales nothing.
    class_weight : None, "balanced" or dict
        A weight for each class's rows. With "balanced" all classes count the same, so the head decides for the least
        balanced error.

    Attributes
    ----------
    classes_ : array of shape (classes,)
        The sorted labels. If `y` has a column of 0s and 1s for each tag, the columns' numbers.
    coef_ : array of shape (classes, features), or (1, features) for two classes
        The weights.
    intercept_ : array of shape (classes,), or (1,) for two classes
        The intercepts.
    class_prior_ : array of shape (classes,)
        The weighted share of each class. A fit on tags keeps neither this nor the moments.
    means_ : array of shape (classes, features)
        The class means.
    variances_ : array of shape (features,)
        The pooled variances, before any floor.
    thresholds_ : array of shape (features,), or None
        Where the Bernoulli form counts each feature as on.

    Examples
    --------
    >>> from libnbl import NaiveBayes
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], ["cat", "cat", "cat", "dog", "dog", "dog"]
    >>> head = NaiveBayes().fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    ['cat', 'dog']
    """

    takes_tags = True
    cost = 0.0
    thresholds_: Floats | None

    def __init__(
        self,
        distribution: Literal["auto", "gaussian", "bernoulli"] = "gaussian",
        *,
        variance_floor: float | Literal["auto"] = "auto",
        alpha: float = 1.0,
        threshold: float = 0.0,
        scaling: Scaling = "min-max",
        class_weight: ClassWeight = None,
    ) -> None:
        self.distribution = distribution
        self.variance_floor = variance_floor
        self.alpha = alpha
        self.threshold = threshold
        self.scaling = scaling
        self.class_weight = class_weight

    def check_parameters(self) -> None:
        super().check_parameters()
        self._check_choice("distribution", ("gaussian", "bernoulli", "auto"))
        floor = self.variance_floor
        self._check("variance_floor", floor == "auto" or (is_number(floor) and floor > 0), '"auto" or above 0')
        self._check_positive("alpha")
        self._check("threshold", is_number(self.threshold), "a number")

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        """Fit as if the rows were scaled. In the Gaussian form only a fixed floor feels that, so no copy is made."""
        if self.distribution != "gaussian" or (self.class_weight is not None and self.scaling == "standard"):
            return super().fit_rows(features, labels, rows)
        self.check_parameters()
        numbered, self.n_features_in_ = self._prepare(features, labels[rows])[1], features.shape[1]
        needs_ranges = self.scaling == "min-max" and self.variance_floor != "auto"
        self.class_prior_, self.thresholds_ = numbered.shares, None
        self.means_, self.variances_, found = moments_and_range(features, numbered, rows, with_range=needs_ranges)
        ranges = found.high - found.low.astype(np.float64)
        units = self._total_variances() if self.scaling == "standard" else ranges**2
        return self._keep(*self._gaussian(numbered, np.where(units > 0, units, 1)))

    def _solve(self, features: Floats, labels: Labels) -> tuple[Floats, Floats]:
        self._set_thresholds(features)
        self.means_, self.variances_ = class_moments(self.input_transform()(features), labels)
        return self._from_moments(labels)

    def _set_thresholds(self, features: Floats) -> None:
        is_bernoulli = is_binary(features) if self.distribution == "auto" else self.distribution == "bernoulli"
        self.thresholds_ = np.full(features.shape[1], self.threshold, features.dtype) if is_bernoulli else None

    _start_tags = _set_thresholds

    def _solve_tags(self, features: Floats, labels: TagLabels) -> tuple[Floats, Floats]:
        one, pairs = copy(self), []
        for tag, moments in enumerate(zip(*tag_moments(self.input_transform()(features), labels), strict=True)):
            one.means_, one.variances_ = moments
            pairs.append(one._from_moments(labels.of_tag(tag)))
        weights, intercepts = (np.diff(part, axis=1)[:, 0] for part in zip(*pairs, strict=True))
        return weights, intercepts

    def _from_moments(self, labels: Labels) -> tuple[Floats, Floats]:
        self.class_prior_ = labels.shares
        return self._gaussian(labels, 1.0) if self.thresholds_ is None else self._bernoulli(labels)

    def _gaussian(self, labels: Labels, floor_units: Floats | float) -> tuple[Floats, Floats]:
        # Any origin gives the same posterior. The median keeps a large weight to the classes it is about.
        origin = np.sort(self.means_, axis=0)[len(self.means_) // 2]
        shifts = self.means_ - origin
        if self.variance_floor == "auto":
            m = max(len(labels.codes), labels.totals.sum())  # A weight above 1 counts as repeated rows.
            weights = shifts * self._guarded_precisions(m - len(shifts))
        else:
            weights = shifts / (self.variances_ + self.variance_floor * floor_units)
        return weights, np.log(self.class_prior_) - np.vecdot(weights, shifts / 2 + origin)

    def _total_variances(self) -> Floats:
        shifts = self.means_ - self.means_[0]  # Exactly zero for a constant feature.
        return np.asarray(self.variances_ + self.class_prior_ @ (shifts - self.class_prior_ @ shifts) ** 2)

    def _guarded_precisions(self, degrees_of_freedom: float) -> Floats:
        within, total = self.variances_, self._total_variances()
        # If nothing varies within classes, as with one row each, this is the nearest mean in standard units.
        used = within > 0 if within.any() else total > 0
        variances = np.maximum(within, total / (degrees_of_freedom + 1))
        return np.asarray(np.divide(1, variances, out=np.zeros_like(variances), where=used))

    def _bernoulli(self, labels: Labels) -> tuple[Floats, Floats]:
        rows = labels.totals[:, None]
        on = np.rint(self.means_ * rows) if labels.weights is None else np.clip(self.means_, 0, 1) * rows
        log_on, log_off = (np.log((count + self.alpha) / (rows + 2 * self.alpha)) for count in (on, rows - on))
        return log_on - log_off, log_off.sum(axis=1) + np.log(self.class_prior_)

    def input_transform(self) -> InputTransform:
        return InputTransform(thresholds=self.thresholds_)

    def _absorb_scaling(self, offset: Floats, factor: Floats) -> None:
        if self.thresholds_ is not None:
            self.thresholds_ = offset + self.thresholds_ / factor
        else:
            super()._absorb_scaling(offset, factor)


def is_binary(features: Matrix) -> bool:
    return not total(features, lambda block: np.count_nonzero((block != 0) & (block != 1)))
