"""Folds within a head's own labels, and the temperature and blend that the held-out scores ask for."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from libnbl.arrays import Array, Floats, Integers
from libnbl.heads.labels import Labels

_MOST_FOLDS = 5
_ENOUGH_HELD_OUT = 2000
SAMPLED_SCORES = 1 << 23

# Training and held-out row numbers.
Fold = tuple[Integers, Integers]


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
    needed = min(fold_count, -(-_ENOUGH_HELD_OUT * fold_count // len(dealt)))
    held_out = (np.sort(dealt[fold::fold_count]) for fold in range(needed))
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

    def _loss_and_slopes(self, members: Floats, factors: Floats) -> tuple[float, Floats]:
        loss, residuals = self._loss_and_residuals(np.tensordot(factors, members, 1))
        return loss, np.tensordot(members, residuals, 2)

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

        def objective(log_factor: Floats) -> tuple[float, Floats]:
            loss, slopes = self._loss_and_slopes(scores[None], np.exp(log_factor))
            return loss + float(log_factor @ log_factor) / 2, slopes * np.exp(log_factor) + log_factor

        best = minimize(objective, [0.0], jac=True, method="L-BFGS-B", bounds=[(-15, 15)], options={"ftol": 1e-7})
        return float(np.exp(best.x[0])), (best.fun - best.x[0] ** 2 / 2) / len(scores)

    def blend(self, members: Sequence[Floats], prior: Floats, prior_rows: float) -> Floats:
        """Return the positive factors for tempered members' scores whose sum has the least loss.

        A Dirichlet prior with the strength of `prior_rows` rows draws their shares toward `prior`.
        """
        stacked = np.array(members)

        def objective(logs: Floats) -> tuple[float, Floats]:
            loss, slopes = self._loss_and_slopes(stacked, np.exp(logs))
            total, shares = logsumexp(logs), softmax(logs)
            penalty = total**2 / 2 - prior_rows * prior @ (logs - total)
            return loss + penalty, slopes * np.exp(logs) + total * shares - prior_rows * (prior - shares)

        bounds = [(-15, 5)] * len(prior)
        best = minimize(objective, np.log(prior), jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7})
        return np.asarray(np.exp(best.x))
