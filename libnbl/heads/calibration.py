"""Folds within a head's own labels, and the temperature and blend that the held-out scores ask for."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from libnbl.arrays import Floats, Integers

_MOST_FOLDS = 5
_ENOUGH_HELD_OUT = 2000

# Training and held-out row numbers.
Fold = tuple[Integers, Integers]


def inner_folds(codes: Integers) -> list[Fold]:
    """Stratified. A class's only row is never held out, and with many rows the first folds are enough."""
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
    return [(np.setdiff1d(np.arange(len(codes)), rows), rows) for rows in held_out]


class HeldOut:
    """The rows that the folds hold out, one fold after another."""

    def __init__(self, codes: Integers) -> None:
        self.folds = inner_folds(codes)
        self.truth = np.concatenate([codes[:0], *(codes[rows] for _, rows in self.folds)])
        self.log_shares = np.log(np.bincount(codes) / len(codes))

    def _loss_and_slopes(self, members: Floats, factors: Floats) -> tuple[float, Floats]:
        logits = np.tensordot(factors, members, 1) + self.log_shares
        own = np.arange(len(logits)), self.truth
        totals = logsumexp(logits, axis=1, keepdims=True)
        residuals = np.exp(logits - totals)
        residuals[own] -= 1
        return float(totals.sum() - logits[own].sum()), np.tensordot(members, residuals, 2)

    def temper(self, scores: Floats) -> tuple[float, float]:
        """The factor t for which t * scores + log shares has the least loss, and that loss per row.

        A unit normal prior on ln t keeps it finite when the few held-out rows are all right, or all wrong.
        """

        def objective(log_factor: Floats) -> tuple[float, Floats]:
            loss, slopes = self._loss_and_slopes(scores[None], np.exp(log_factor))
            return loss + float(log_factor @ log_factor) / 2, slopes * np.exp(log_factor) + log_factor

        best = minimize(objective, [0.0], jac=True, method="L-BFGS-B", bounds=[(-15, 15)], options={"ftol": 1e-7})
        return float(np.exp(best.x[0])), (best.fun - best.x[0] ** 2 / 2) / len(scores)

    def blend(self, members: Sequence[Floats], usual: Floats, worth: float) -> Floats:
        """Positive factors for tempered members' scores. A Dirichlet prior, `worth` rows, centres on `usual`."""
        stacked = np.array(members)

        def objective(logs: Floats) -> tuple[float, Floats]:
            loss, slopes = self._loss_and_slopes(stacked, np.exp(logs))
            total, shares = logsumexp(logs), softmax(logs)
            penalty = total**2 / 2 - worth * usual @ (logs - total)
            return loss + penalty, slopes * np.exp(logs) + total * shares - worth * (usual - shares)

        bounds = [(-15, 5)] * len(usual)
        best = minimize(objective, np.log(usual), jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7})
        return np.asarray(np.exp(best.x))
