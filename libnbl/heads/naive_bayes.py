"""Naive Bayes as Zheng et al. 2023 define it, which is linear in the features."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.heads.linear import LinearHead, Scaling, is_number
from libnbl.heads.transform import InputTransform

PAPER_VARIANCE_FLOOR = 1e-9
_BLOCK_VALUES = 1 << 17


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
        What a learning curve does to the features first.
    """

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
    ) -> None:
        self.distribution = distribution
        self.variance_floor = variance_floor
        self.alpha = alpha
        self.threshold = threshold
        self.scaling = scaling

    def check_parameters(self) -> None:
        super().check_parameters()
        self._check_choice("distribution", ("gaussian", "bernoulli", "auto"))
        floor = self.variance_floor
        self._check("variance_floor", floor == "auto" or (is_number(floor) and floor > 0), '"auto" or above 0')
        self._check_positive("alpha")
        self._check("threshold", is_number(self.threshold), "a number")

    def fit_with_scaling(self, features: Floats, labels: Integers, rows: Integers) -> Self:
        """The Gaussian form on these rows, as if scaled first. Only a fixed floor feels that, so one pass is enough."""
        codes, self.n_features_in_ = self._number(labels[rows]), features.shape[1]
        low, high = np.array([features[rows[0]]] * 2)

        def widen(block: Floats) -> None:
            np.minimum(low, block.min(axis=0), out=low)
            np.maximum(high, block.max(axis=0), out=high)

        needs_ranges = self.scaling == "min-max" and self.variance_floor != "auto"
        self.class_prior_, self.thresholds_ = np.bincount(codes) / len(codes), None
        self.means_, self.variances_ = class_moments(
            features, codes, len(self.classes_), rows, widen if needs_ranges else None
        )
        units = self._total_variances() if self.scaling == "standard" else (high - low.astype(np.float64)) ** 2
        return self._keep(*self._gaussian(len(codes), np.where(units > 0, units, 1)))

    def _solve(self, features: Floats, codes: Integers, class_count: int) -> tuple[Floats, Floats]:
        counts = np.bincount(codes, minlength=class_count)
        self.class_prior_ = counts / len(codes)
        is_bernoulli = is_binary(features) if self.distribution == "auto" else self.distribution == "bernoulli"
        self.thresholds_ = np.full(features.shape[1], self.threshold, features.dtype) if is_bernoulli else None
        self.means_, self.variances_ = class_moments(self.input_transform()(features), codes, class_count)
        return self._bernoulli(counts) if is_bernoulli else self._gaussian(len(codes), 1.0)

    def _gaussian(self, m: int, floor_units: Floats | float) -> tuple[Floats, Floats]:
        # Any origin gives the same posterior. The median keeps a large weight to the classes it is about.
        origin = np.sort(self.means_, axis=0)[len(self.means_) // 2]
        shifts = self.means_ - origin
        if self.variance_floor == "auto":
            weights = shifts * self._guarded_precisions(m - len(shifts))
        else:
            weights = shifts / (self.variances_ + self.variance_floor * floor_units)
        return weights, np.log(self.class_prior_) - np.vecdot(weights, shifts / 2 + origin)

    def _total_variances(self) -> Floats:
        shifts = self.means_ - self.means_[0]  # Exactly zero for a constant feature.
        return np.asarray(self.variances_ + self.class_prior_ @ (shifts - self.class_prior_ @ shifts) ** 2)

    def _guarded_precisions(self, degrees_of_freedom: int) -> Floats:
        within, total = self.variances_, self._total_variances()
        # If nothing varies within classes, as with one row each, this is the nearest mean in standard units.
        used = within > 0 if within.any() else total > 0
        variances = np.maximum(within, total / (degrees_of_freedom + 1))
        return np.divide(1, variances, out=np.zeros_like(variances), where=used)

    def _bernoulli(self, counts: Integers) -> tuple[Floats, Floats]:
        rows = counts[:, None]
        on = np.rint(self.means_ * rows)
        log_on, log_off = (np.log((count + self.alpha) / (rows + 2 * self.alpha)) for count in (on, rows - on))
        return log_on - log_off, log_off.sum(axis=1) + np.log(self.class_prior_)

    def input_transform(self) -> InputTransform:
        return InputTransform(thresholds=self.thresholds_)

    def absorb_scaling(self, offset: Floats, factor: Floats) -> None:
        if self.thresholds_ is not None:
            self.thresholds_ = offset + self.thresholds_ / factor
        else:
            super().absorb_scaling(offset, factor)


def is_binary(features: Floats) -> bool:
    return bool(((features == 0) | (features == 1)).all())


def class_moments(
    features: Floats,
    codes: Integers,
    class_count: int,
    rows: Integers | None = None,
    visit: Callable[[Floats], None] | None = None,
) -> tuple[Floats, Floats]:
    """The class means (classes, features), and each feature's pooled within-class variance, over m.

    `codes` are those of `rows`, by default all. `visit` sees each block of them while it is in the cache.
    """
    width, order = features.shape[1], np.argsort(codes, kind="stable")
    means, squares = np.empty((class_count, width)), np.zeros(width)
    ones = np.ones(max(1, _BLOCK_VALUES // width), features.dtype)
    by_class = np.split(order if rows is None else rows[order], np.cumsum(np.bincount(codes))[:-1])
    for mean, members in zip(means, by_class, strict=True):
        # Measured from a row of the class, a constant feature has exactly zero variance, and none cancels.
        anchor = features[members[0]]
        total = np.zeros(width)
        for start in range(0, len(members), len(ones)):
            block = features[members[start : start + len(ones)]]
            if visit:
                visit(block)
            block -= anchor
            total += ones[: len(block)] @ block
            squares += ones[: len(block)] @ np.square(block, out=block)
        squares -= total**2 / len(members)
        mean[:] = anchor + total / len(members)
    return means, np.maximum(squares, 0) / len(codes)
