"""Mean errors and paired differences, with intervals that cover the seeds and the units that were scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from libnbl.arrays import Array, Flags, Floats

LEVEL = 0.95
# Under cross-validation each row helps to predict the others, so mistakes are correlated. benchmarks/coverage.py
# measures the coverage that this factor on the variance gives.
_CROSS_VALIDATION_FACTOR = 1.4


@dataclass(frozen=True)
class Estimate:
    """A value, and the ends of its interval."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below, and 0 if it holds zero."""
        return int(self.low > 0) - int(self.high < 0)


class Scoring:
    """How the scored rows add up to a metric, and which of them are not independent.

    Rows with the same value in `units`, such as one patient's, count as one observation. With `classes`, each class
    has the same total weight, which gives the balanced error. Otherwise each row has the same weight. With tags, a
    row here is one answer; `questions` then numbers its tag, and each tag has the same total weight.
    """

    def __init__(
        self,
        units: Array,
        classes: Array | None = None,
        *,
        questions: Array | None = None,
        is_cross_validated: bool = False,
    ) -> None:
        self.units, self.is_cross_validated = np.unique(units, return_inverse=True)[1], is_cross_validated
        self.weights = np.full(len(units), 1 / len(units))
        if classes is not None:
            _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
            self.weights = 1 / (len(counts) * counts[codes])
        if questions is not None:
            self.weights /= np.bincount(questions, self.weights)[questions] * (questions.max() + 1)
        # Each unit's share of the total weight.
        self.shares = shares = np.bincount(self.units, self.weights)
        self.is_simple = classes is None and len(shares) == len(units) and not is_cross_validated
        # The variance of the mean over that of one mistake: if rows are independent, and if a unit's rows all agree.
        self.row_factor, self.unit_factor = float(self.weights @ self.weights), float(shares @ shares)
        # The same ratio for each unit's own mean, if its rows are independent: 1 / their number, if they are equal.
        self.unit_noise = np.bincount(self.units, (self.weights / shares[self.units]) ** 2)
        self.inflation = _CROSS_VALIDATION_FACTOR if is_cross_validated else 1.0
        # Satterthwaite's degrees of freedom. They are one less than the units if those are equal, and fewer if not.
        self.freedom = max(1.0, self.unit_factor**2 / float(np.sum(shares**4)) - 1)

    @classmethod
    def of(cls, units: Array, answers: Array, *, is_balanced: bool, is_cross_validated: bool) -> "Scoring":
        """Score rows that have these right `answers`, (rows, questions). Each answer belongs to its row's unit."""
        rows, width = answers.shape
        questions = np.tile(np.arange(width), rows)
        classes = answers.ravel() * width + questions if is_balanced else None
        several = questions if width > 1 else None
        return cls(units.repeat(width), classes, questions=several, is_cross_validated=is_cross_validated)


@dataclass(frozen=True)
class Errors:
    """The two margins of a seeds-by-units table of errors, or of a difference of such tables.

    Seeds share one test set, so their spread alone says nothing of its sampling error. Taking both as random, the
    mean's variance is at most the sum of the variance over seeds and the cluster-robust variance over units.
    """

    by_seed: Floats
    by_unit: Floats
    scoring: Scoring

    @classmethod
    def of(cls, mistakes: Flags, scoring: Scoring | None = None) -> "Errors":
        """Reduce a seeds-by-rows table of mistakes. By default the rows are independent and count the same."""
        scoring = scoring or Scoring(np.arange(mistakes.shape[1]))
        by_unit = np.bincount(scoring.units, scoring.weights * mistakes.mean(axis=0)) / scoring.shares
        # Rounding makes equal counts of mistakes equal errors, wherever in the rows they fall.
        by_seed = np.array([scoring.weights[row].sum() for row in mistakes]).round(14)
        return cls(by_seed, by_unit.astype(np.float32), scoring)

    @classmethod
    def average(cls, several: Sequence["Errors"]) -> "Errors":
        by_seed, by_unit = zip(*((errors.by_seed, errors.by_unit) for errors in several), strict=True)
        return cls(np.mean(by_seed, axis=0), np.mean(by_unit, axis=0), several[0].scoring)

    def __sub__(self, other: "Errors") -> "Errors":
        return Errors(self.by_seed - other.by_seed, self.by_unit - other.by_unit, self.scoring)

    @property
    def mean(self) -> float:
        return float(self.by_seed.mean())

    def difference(self, level: float = LEVEL) -> Estimate:
        """Give Student's interval for a paired difference."""
        # A few units that happen to agree are no proof, so the variance is at least that of a sign test.
        variance = max(self._unit_variance(), self.mean**2 * self.scoring.unit_factor)
        reach = np.sqrt(self._squared_reach(self.scoring.inflation * variance, self.scoring.freedom, level))
        return Estimate(self.mean, self.mean - float(reach), self.mean + float(reach))

    def rate(self) -> Estimate:
        """Give Wilson's interval at the effective sample size. It lies within 0 to 1, and is never empty."""
        p, scoring = self.mean, self.scoring
        if (spread := p * (1 - p)) <= 0:
            pull = ndtri((1 + LEVEL) / 2) ** 2 * scoring.inflation * scoring.unit_factor
        else:
            variance = self._unit_variance() if scoring.is_simple else spread * self._inverse_sample_size(spread)
            pull = self._squared_reach(scoring.inflation * variance, np.inf, LEVEL) / spread
        centre = (p + pull / 2) / (1 + pull)
        reach = np.sqrt(pull * max(spread, 0) + pull**2 / 4) / (1 + pull)
        return Estimate(p, float(np.clip(centre - reach, 0, p)), float(np.clip(centre + reach, p, 1)))

    def _inverse_sample_size(self, spread: float) -> float:
        """Give 1 / the number of independent rows that would be as informative: between the rows and the units."""
        least, most = self.scoring.row_factor, self.scoring.unit_factor
        observed = self._unit_variance() / spread
        # Below 4 degrees of freedom one large unit would force the widest interval, so the pooled estimate serves.
        cautious = min(most, observed * _allowance(max(4, self.scoring.freedom)))
        return max(observed, cautious, least + self._correlation() * (most - least))

    def _correlation(self) -> float:
        """Estimate, from above, the correlation of mistakes within a unit. Every unit of several rows informs it."""
        is_several = self.scoring.unit_noise < 1
        errors, noise = self.by_unit[is_several].astype(float), self.scoring.unit_noise[is_several]
        # Only units with mistakes show whether mistakes come together. While those are few, assume that they do.
        if (informative := min(int(np.sum(errors > 0)), int(np.sum(errors < 1)))) < 2:
            return 1.0
        weights = (1 - noise) / np.sum(1 - noise)
        mean, mean_noise = weights @ errors, weights @ noise
        ratio = np.cov(errors, aweights=weights) / (mean * (1 - mean)) * _allowance(1 / float(weights @ weights) - 1)
        return float(np.clip((ratio - mean_noise) / (1 - mean_noise) + 1 / informative**2, 0, 1))

    def _unit_variance(self) -> float:
        """Estimate the mean's variance over units, with Bell and McCaffrey's correction for large ones."""
        shares = self.scoring.shares
        if len(shares) < 2:
            return self.mean * (1 - self.mean) if self.mean > 0 else 0.0
        residuals = self.by_unit - np.float32(self.mean)
        return float(np.sum((shares * residuals) ** 2 / (1 - shares)))

    def _squared_reach(self, unit_variance: float, unit_freedom: float, level: float) -> float:
        """Add the variance over seeds, and multiply by the squared quantile at Satterthwaite's degrees of freedom."""
        seeds = len(self.by_seed)
        seed_variance = float(np.var(self.by_seed, ddof=1)) / seeds if seeds > 1 else 0.0
        variance = unit_variance + seed_variance
        noise = unit_variance**2 / unit_freedom + seed_variance**2 / max(1, seeds - 1)
        return variance * float(stdtrit(variance**2 / noise if noise > 0 else np.inf, (1 + level) / 2)) ** 2


def _allowance(freedom: float) -> float:
    """Give Korn and Graubard's factor on a variance that is itself an estimate: (Student's quantile / the normal)^2."""
    return float(stdtrit(freedom, (1 + LEVEL) / 2) / ndtri((1 + LEVEL) / 2)) ** 2
