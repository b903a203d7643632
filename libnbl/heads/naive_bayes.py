"""Naive Bayes as Zheng et al. 2023 define it, which is linear in the features."""

from typing import Literal

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.heads.linear import LinearHead, Scaling, is_number
from libnbl.heads.transform import InputTransform

PAPER_VARIANCE_FLOOR = 1e-9
_BLOCK_VALUES = 1 << 18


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

    def _solve(self, features: Floats, codes: Integers, class_count: int) -> tuple[Floats, Floats]:
        counts = np.bincount(codes, minlength=class_count)
        self.class_prior_ = counts / len(codes)
        is_bernoulli = is_binary(features) if self.distribution == "auto" else self.distribution == "bernoulli"
        self.thresholds_ = np.full(features.shape[1], self.threshold, features.dtype) if is_bernoulli else None
        self.means_, self.variances_ = class_moments(self.input_transform()(features), codes, class_count)
        weights, offsets = self._bernoulli(counts) if is_bernoulli else self._gaussian(counts)
        return weights, offsets + np.log(self.class_prior_)

    def _gaussian(self, counts: Integers) -> tuple[Floats, Floats]:
        # Any origin gives the same posterior. The median keeps a large weight to the classes it is about.
        origin = np.sort(self.means_, axis=0)[len(counts) // 2]
        shifts = self.means_ - origin
        weights = shifts * self._precisions(shifts, counts.sum() - len(counts))
        return weights, -np.vecdot(weights, shifts / 2 + origin)

    def _precisions(self, shifts: Floats, degrees_of_freedom: int) -> Floats:
        within = self.variances_
        if self.variance_floor != "auto":
            return 1 / (within + self.variance_floor)
        total = within + self.class_prior_ @ (shifts - self.class_prior_ @ shifts) ** 2
        # If nothing varies within classes, as with one row each, this is the nearest mean in standard units.
        used = within > 0 if within.any() else total > 0
        variances = np.maximum(within, total / (degrees_of_freedom + 1))
        return np.divide(1, variances, out=np.zeros_like(variances), where=used)

    def _bernoulli(self, counts: Integers) -> tuple[Floats, Floats]:
        rows = counts[:, None]
        on = np.rint(self.means_ * rows)
        log_on, log_off = (np.log((count + self.alpha) / (rows + 2 * self.alpha)) for count in (on, rows - on))
        return log_on - log_off, log_off.sum(axis=1)

    def input_transform(self) -> InputTransform:
        return InputTransform(thresholds=self.thresholds_)

    def absorb_scaling(self, offset: Floats, factor: Floats) -> None:
        if self.thresholds_ is not None:
            self.thresholds_ = offset + self.thresholds_ / factor
        else:
            super().absorb_scaling(offset, factor)


def is_binary(features: Floats) -> bool:
    return bool(((features == 0) | (features == 1)).all())


def class_moments(features: Floats, codes: Integers, class_count: int) -> tuple[Floats, Floats]:
    """The class means (classes, features), and each feature's pooled within-class variance, over m."""
    width = features.shape[1]
    means, squares = np.empty((class_count, width)), np.zeros(width)
    block_rows = max(1, _BLOCK_VALUES // width)
    by_class = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for mean, rows in zip(means, by_class, strict=True):
        # Measured from a row of the class, a constant feature has exactly zero variance, and none cancels.
        anchor = features[rows[0]]
        total = np.zeros(width)
        for start in range(0, len(rows), block_rows):
            block = features[rows[start : start + block_rows]]
            block -= anchor
            total += block.sum(axis=0)
            squares += np.einsum("ij,ij->j", block, block)
        squares -= total**2 / len(rows)
        mean[:] = anchor + total / len(rows)
    return means, np.maximum(squares, 0) / len(codes)
