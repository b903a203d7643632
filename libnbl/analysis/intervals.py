"""Mean errors and paired differences, with intervals that cover the seeds and the test rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from libnbl.arrays import Flags, Floats

LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 unless the interval excludes zero."""
        return int(self.low > 0) - int(self.high < 0)


@dataclass(frozen=True)
class Errors:
    """The two margins of a seeds-by-test-rows table of mistakes, or of a difference of such tables.

    Seeds share one test set, so their spread alone says nothing of its luck. Taking both as random, the
    mean's variance is at most var(by_seed) / seeds + var(by_row) / rows.
    """

    by_seed: Floats
    by_row: Floats

    @classmethod
    def of(cls, mistakes: Flags, lengths: Sequence[int] | None = None) -> "Errors":
        """A sequence's tokens are not independent, so with `lengths` a row is a sequence: its term in the ratio."""
        by_seed, by_row = mistakes.mean(axis=1), mistakes.mean(axis=0, dtype=np.float32)
        if lengths is not None:
            excess = np.add.reduceat(by_row - by_seed.mean(), np.cumsum(lengths) - lengths)
            by_row = by_seed.mean() + excess / np.mean(lengths)
        return cls(by_seed, by_row)

    @classmethod
    def average(cls, several: Sequence["Errors"]) -> "Errors":
        by_seed, by_row = zip(*((errors.by_seed, errors.by_row) for errors in several), strict=True)
        return cls(np.mean(by_seed, axis=0), np.mean(by_row, axis=0))

    def __sub__(self, other: "Errors") -> "Errors":
        return Errors(self.by_seed - other.by_seed, self.by_row - other.by_row)

    @property
    def mean(self) -> float:
        return float(self.by_seed.mean())

    def difference(self, level: float = LEVEL) -> Estimate:
        """Student's interval, for a paired difference."""
        variance, quantile = self._variance_and_quantile(level)
        reach = quantile * np.sqrt(variance)
        return Estimate(self.mean, self.mean - reach, self.mean + reach)

    def rate(self) -> Estimate:
        """Wilson's interval at the effective sample size: inside 0 to 1, and not empty at no errors."""
        variance, quantile = self._variance_and_quantile(LEVEL)
        p = self.mean
        pull = quantile**2 * (variance / (p * (1 - p)) if variance > 0 else 1 / len(self.by_row))
        centre = (p + pull / 2) / (1 + pull)
        reach = np.sqrt(pull * p * (1 - p) + pull**2 / 4) / (1 + pull)
        return Estimate(p, float(np.clip(centre - reach, 0, p)), float(np.clip(centre + reach, p, 1)))

    def _variance_and_quantile(self, level: float) -> tuple[float, float]:
        parts = [
            (float(np.var(means, ddof=1)) / len(means), len(means) - 1)
            for means in (self.by_seed, self.by_row)
            if len(means) > 1
        ]
        variance = sum(part for part, _ in parts)
        # Satterthwaite's degrees of freedom.
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts) if variance > 0 else np.inf
        return variance, float(stdtrit(freedom, (1 + level) / 2))
