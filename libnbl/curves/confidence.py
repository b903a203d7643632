"""Turns any head's scores into probabilities that held-out rows bear out."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from libnbl.arrays import Flags, Floats, Integers

GAP_RANGE = (1e-12, 1e30)
# A class is then e^-55 times as likely as the best, and smaller numbers would only be slow.
MOST_LOG_PENALTY = 4.0
# Normal priors on the log sharpness, the log power and the weight of the class shares, as means and deviations.
_PRIOR_MEANS, _PRIOR_DEVIATIONS = np.array([0.7, 0.0, 0.0]), np.array([1.5, 0.4, 1.0])
# The prior on the noise, as rows seen with a random label and with a true one.
_NOISY_ROWS, _CLEAN_ROWS = 0.25, 3.0


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling, widened so that it also suits naive Bayes, class weights and wrong labels.

    With g_k the gap from a row's best score down to that of class k, the row is of that class with probability
    q_k = softmax(offsets_k - (g_k / scale) ** power). Its label is drawn at random with probability `noise`, so it is
    labelled k with probability (1 - noise) q_k + noise / classes.
    """

    scale: float
    power: float
    offsets: list[float]
    noise: float

    @classmethod
    def fit(cls, scores: Floats, truth: Integers, class_counts: Integers) -> Self:
        """Find the likeliest values for these held-out scores. The offsets are a multiple of the log class shares."""
        if not len(truth):
            return cls(1.0, 1.0, [0.0] * len(class_counts), 0.0)
        own, log_shares, log_gaps = (np.arange(len(truth)), truth), np.log(class_counts), _log_gaps(scores)
        log_shares -= log_shares.mean()
        margins = np.partition(log_gaps, 1, axis=1)[:, 1]
        margins = margins[(margins > np.log(2 * GAP_RANGE[0])) & (margins < np.log(GAP_RANGE[1] / 2))]
        typical = float(np.median(margins)) if len(margins) else 0.0
        log_gaps = log_gaps.astype(np.float64) - typical

        def objective(values: Floats) -> tuple[float, Floats]:
            power, noise, classes = np.exp(values[1]), expit(values[3]), len(class_counts)
            penalties = np.exp(np.minimum(values[0] + power * log_gaps, MOST_LOG_PENALTY))
            clean = softmax(values[2] * log_shares - penalties, axis=1)
            likelihoods = (1 - noise) * clean[own] + noise / classes
            is_clean = (1 - noise) * clean[own] / likelihoods
            clean[own] -= 1
            residuals = clean * is_clean[:, None]  # The slope of the loss in each logit.
            slopes = -residuals * penalties
            deviations = (values[:3] - _PRIOR_MEANS) / _PRIOR_DEVIATIONS
            prior = deviations @ deviations / 2 - _NOISY_ROWS * np.log(noise) - _CLEAN_ROWS * np.log1p(-noise)
            gradient = [slopes.sum(), power * np.vdot(slopes, log_gaps), residuals.sum(axis=0) @ log_shares]
            in_noise = noise * (len(truth) + _NOISY_ROWS + _CLEAN_ROWS) - (1 - is_clean).sum() - _NOISY_ROWS
            return prior - np.log(likelihoods).sum(), np.append(gradient + deviations / _PRIOR_DEVIATIONS, in_noise)

        bounds = [(-8, 8), (-2.5, 1.5), (-3, 3), (-14, 5)]
        start = [*_PRIOR_MEANS, -3]
        best = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6}).x
        power = float(np.exp(best[1]))
        scale = float(np.exp(typical - best[0] / power))
        return cls(scale, power, (best[2] * log_shares).tolist(), float(expit(best[3])))

    def probabilities(self, scores: Floats) -> Floats:
        """Give the probability of each label, (rows, classes). It is float32, since there may be many classes."""
        log_penalties = self.power * (_log_gaps(scores) - np.float32(np.log(self.scale)))
        offsets = np.asarray(self.offsets, np.float32)
        odds = np.exp(offsets - offsets.mean() - np.exp(np.minimum(log_penalties, MOST_LOG_PENALTY)))
        odds *= (1 - self.noise) / odds.sum(axis=1, keepdims=True)
        return np.asarray(odds + self.noise / len(offsets))


def _log_gaps(scores: Floats) -> Floats:
    return np.asarray(np.log(np.clip(scores.max(axis=1, keepdims=True) - scores, *GAP_RANGE).astype(np.float32)))


@dataclass(frozen=True)
class TagCalibration:
    """A `Calibration` of two classes for each tag. None has an offset, so a score of 0 keeps the probability 1/2."""

    scales: list[float]
    powers: list[float]
    noises: list[float]

    @classmethod
    def fit_tags(cls, scores: Floats, truth: Flags, is_used: Flags) -> Self:
        """Fit to those held-out scores that `is_used` marks. All three are (rows, tags)."""
        by_tag = [
            Calibration.fit(_two_classes(own[used]), flags[used].astype(int), np.ones(2, int))
            for own, flags, used in zip(scores.T, truth.T, is_used.T, strict=True)
        ]
        return cls(*([getattr(each, name) for each in by_tag] for name in ("scale", "power", "noise")))

    @property
    def by_tag(self) -> list[Calibration]:
        values = zip(self.scales, self.powers, self.noises, strict=True)
        return [Calibration(scale, power, [0.0, 0.0], noise) for scale, power, noise in values]

    def probabilities(self, scores: Floats) -> Floats:
        """Give the probability of each tag, (rows, tags)."""
        pairs = zip(self.by_tag, scores.T, strict=True)
        return np.column_stack([each.probabilities(_two_classes(own))[:, 1] for each, own in pairs]).astype(float)


def _two_classes(log_odds: Floats) -> Floats:
    return np.column_stack([np.zeros(len(log_odds)), log_odds])
