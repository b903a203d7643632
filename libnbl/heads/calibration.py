"""Folds within a head's own labels, and the temperature and blend that the held-out scores ask for."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq, minimize

from libnbl.arrays import Array, Floats, Integers
from libnbl.heads.labels import Labels

_MOST_FOLDS = 5
_ENOUGH_HELD_OUT = 2000
SAMPLED_SCORES = 1 << 23
_MOST_LOG_FACTOR = 15

# Training and held-out row numbers.
Fold = tuple[Integers, Integers]


def folds_needed(rows: int, fold_count: int = _MOST_FOLDS) -> int:
    """Count the folds that hold out enough of these rows between them."""
    return min(fold_count, math.ceil(_ENOUGH_HELD_OUT * fold_count / max(rows, 1)))


def inner_folds(codes: Integers) -> list[Fold]:
    """Return stratified folds. A class's only row is never held out, and with many rows the first folds are enough."""
    counts = np.bincount(codes)
    if counts.max() < 2:
        return []
    # No more folds than most classes have rows: a class that alone loses a row is scored too low.
    fold_count = int(np.clip(np.median(counts[counts > 1]), 2, _MOST_FOLDS))
    shuffled = np.random.default_rng(0).permutation(len(codes))
    # Classes in the order of their first rows, so that their names do not matter.
    first_rows = np.unique(codes, return_index=True)[1]
    dealt = shuffled[np.argsort(first_rows[codes[shuffled]], kind="stable")]
    dealt = dealt[counts[codes[dealt]] > 1]
    held_out = (np.sort(dealt[fold::fold_count]) for fold in range(folds_needed(len(dealt), fold_count)))
    return [(np.delete(np.arange(len(codes)), rows), rows) for rows in held_out]


class HeldOut:
    """The rows that the inner folds hold out, one fold after another, and the weighted log loss of scores for them.

    Where they have over eight million scores, each fold is scored on a seeded sample of its rows.
    """

    truth: Array

    def __init__(self, labels: Labels) -> None:
        self.folds, self.log_shares = inner_folds(labels.codes), labels.log_priors
        if sum(len(rows) for _, rows in self.folds) * labels.class_count > SAMPLED_SCORES:
            random, size = np.random.default_rng(0), 1 + SAMPLED_SCORES // labels.class_count // len(self.folds)
            self.folds = [(training, np.sort(random.permutation(rows)[:size])) for training, rows in self.folds]
        self.truth, weights = labels.take(np.concatenate([labels.codes[:0], *(rows for _, rows in self.folds)]))
        self.weights = np.ones(len(self.truth)) if weights is None else weights

    def _loss_and_residuals(self, scores: Floats) -> tuple[float, Floats]:
        """Return the loss of scores without the class shares, and its slope in each score."""
        logits = scores + self.log_shares
        own = np.arange(len(logits)), self.truth
        logits -= logits.max(axis=1, keepdims=True)
        of_truth, residuals = logits[own], np.exp(logits, out=logits)
        totals = residuals.sum(axis=1)
        residuals *= (self.weights / totals)[:, None]
        residuals[own] -= self.weights
        return float(self.weights @ (np.log(totals) - of_truth)), residuals

    def class_offsets(self, scores: Floats) -> Floats:
        """Return the offset per class that gives the scores the least loss, under a unit normal prior.

        A model fits the few rows of a rare class better than it will fit new ones, so weights alone leave that class
        predicted too seldom. Held-out rows show by how much. A class with none takes the offset of the rarest that has.
        """
        counts = np.bincount(self.truth, minlength=scores.shape[1])
        seen = np.flatnonzero(counts)
        owners = np.where(counts > 0, np.arange(len(counts)), seen[counts[seen].argmin()])

        def objective(offsets: Floats) -> tuple[float, Floats]:
            loss, residuals = self._loss_and_residuals(scores + offsets)
            return loss + float(offsets @ offsets) / 2, np.where(counts > 0, residuals.sum(axis=0) + offsets, 0)

        best = minimize(objective, np.zeros(len(counts)), jac=True, method="L-BFGS-B", options={"ftol": 1e-7})
        return np.asarray(best.x[owners])

    def temper(self, scores: Floats) -> tuple[float | Floats, float]:
        """Return the factor t for which t * scores + log shares has the least loss, and that loss per row.

        A unit normal prior on ln t keeps it finite when the few held-out rows are all right, or all wrong.
        """

        def slope(log_factor: float) -> float:
            if abs(log_factor) == _MOST_LOG_FACTOR:  # So that a minimum beyond a limit is found at that limit.
                return log_factor
            tempered = math.exp(log_factor) * scores
            # The slope grows exponentially. Its asinh has the same root, and is near enough to a line for secants.
            return math.asinh(np.vdot(self._loss_and_residuals(tempered)[1], tempered) + log_factor)

        factor = math.exp(brentq(slope, -_MOST_LOG_FACTOR, _MOST_LOG_FACTOR, xtol=1e-4))
        return factor, self._loss_and_residuals(factor * scores)[0] / len(scores)

    def blend(self, members: Sequence[Floats], prior: Floats, prior_rows: float) -> Floats:
        """Return the positive factors for tempered members' scores whose sum has the least loss.

        A Dirichlet prior with the strength of `prior_rows` rows draws their shares toward `prior`.
        """
        flat = np.reshape(members, (len(members), -1))

        def objective(logs: Floats) -> tuple[float, Floats]:
            factors = np.exp(logs)
            loss, residuals = self._loss_and_residuals((factors @ flat).reshape(members[0].shape))
            total, shares = np.log(factors.sum()), factors / factors.sum()
            penalty = total**2 / 2 - prior_rows * prior @ (logs - total)
            return loss + penalty, flat @ residuals.ravel() * factors + total * shares - prior_rows * (prior - shares)

        bounds = [(-_MOST_LOG_FACTOR, 5)] * len(prior)
        best = minimize(objective, np.log(prior), jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7})
        return np.asarray(np.exp(best.x))
