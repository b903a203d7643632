"""The confidence above which held-out rows support a promised accuracy."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv

from libnbl.arrays import Array, Flags, Floats, Integers

_CUTOFFS = 50
# The chance that one bound is too high. It is below 5 %, since the best of several bounds is used.
_RISK = 0.02


@dataclass(frozen=True)
class Acceptance:
    """The familiar rows with at least the confidence `cutoffs[i]` are `shares[i]` of all rows, and their accuracy is
    at least `accuracies[i]`, by the Clopper-Pearson bound. The cutoffs fall.
    """

    cutoffs: list[float]
    accuracies: list[float]
    shares: list[float]

    @classmethod
    def fit(cls, confidence: Floats, is_right: Flags, is_familiar: Flags, units: Integers) -> Self:
        """Bound the accuracies from held-out predictions for a random sample. Rows of one unit count for less."""
        if not is_familiar.any():
            return cls([], [], [])
        correlation, accuracies, shares = correlation_within(is_right, units), [], []
        cutoffs = np.unique(np.quantile(confidence[is_familiar], np.arange(_CUTOFFS) / _CUTOFFS, method="lower"))[::-1]
        for cutoff in cutoffs:
            is_above = is_familiar & (confidence >= cutoff)
            rows, accuracy = effective_rows(units[is_above], correlation), is_right[is_above].mean()
            accuracies.append(float(betaincinv(rows * accuracy, rows * (1 - accuracy) + 1, _RISK)) if accuracy else 0.0)
            shares.append(float(is_above.mean()))
        return cls(cutoffs.tolist(), accuracies, shares)

    def allowing_for(self, passed_over: float) -> "Acceptance":
        """Lower the bounds for a share of the sample that got no label, all of which may be accepted and wrong."""
        known = np.array(self.shares) * (1 - passed_over)
        return Acceptance(self.cutoffs, (known * self.accuracies / (known + passed_over)).tolist(), self.shares)

    def at(self, accuracy: float) -> tuple[float, float]:
        """Give the lowest cutoff that supports this accuracy, and its share of rows; or else infinity and 0."""
        entries = zip(self.cutoffs, self.shares, self.accuracies, strict=True)
        return min(((cutoff, share) for cutoff, share, bound in entries if bound >= accuracy), default=(np.inf, 0.0))


def correlation_within(values: Array, units: Integers) -> float:
    """Estimate the correlation of two values of one unit. If nothing shows it, it is taken to be 1."""
    units = np.unique(units, return_inverse=True)[1]
    residuals, sizes = values - values.mean(), np.bincount(units)
    squares, pairs = residuals @ residuals, sizes @ (sizes - 1)
    if not squares or not pairs or len(sizes) < 2:
        return 1.0
    totals = np.bincount(units, residuals)
    # The mean was taken from the same units, which shrinks their totals.
    between = totals @ totals / (1 - sizes @ sizes / len(units) ** 2)
    return float(np.clip((between / squares - 1) * len(units) / pairs, 0, 1))


def effective_rows(units: Integers, correlation: float) -> float:
    """Count the independent rows that would tell as much as these, by Kish's design effect."""
    sizes = np.unique_counts(units).counts
    return float(len(units) / (1 + correlation * (sizes @ sizes / len(units) - 1)))
