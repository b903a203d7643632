"""Inner folds for tags, and the temperature of each tag that the held-out scores ask for."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from libnbl.arrays import Flags, Floats, Integers
from libnbl.heads.calibration import HeldOut, inner_folds
from libnbl.heads.tag_labels import TagLabels, rarest_tags, varying

_TEMPERATURE_SPREAD = 0.5  # The prior's deviation of a tag's ln t from the tags' common one.


class HeldOutTags(HeldOut):
    """Scores are log odds without the priors, (held-out rows, tags), and the loss is summed over the tags.

    Every fold trains on rows with and without each tag. A tag whose held-out rows are all alike adds no loss.
    """

    def __init__(self, labels: TagLabels) -> None:
        flags, self.log_shares = labels.flags, labels.log_priors
        spared = (_spared(flags, rows) for _, rows in inner_folds(rarest_tags(flags, flags.sum(axis=0))))
        self.folds = [(np.setdiff1d(np.arange(len(flags)), rows), rows) for rows in spared if len(rows)]
        self.truth, weights = labels.take(np.concatenate([np.arange(0), *(rows for _, rows in self.folds)]))
        self.weights = varying(self.truth) * (np.ones(self.truth.shape) if weights is None else weights)
        if not self.weights.any():
            self.folds = []

    def _loss_and_residuals(self, scores: Floats) -> tuple[float, Floats]:
        logits = scores + self.log_shares
        losses = np.maximum(logits, 0) - logits * self.truth + np.log1p(np.exp(-np.abs(logits)))
        return float(np.vdot(self.weights, losses)), self.weights * (expit(logits) - self.truth)

    def class_offsets(self, scores: Floats) -> Floats:
        """Return the offset per tag that gives the scores the least loss, under a unit normal prior."""

        def objective(offsets: Floats) -> tuple[float, Floats]:
            loss, residuals = self._loss_and_residuals(scores + offsets)
            return loss + float(offsets @ offsets) / 2, residuals.sum(axis=0) + offsets

        start = np.zeros(scores.shape[1])
        return np.asarray(minimize(objective, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x)

    def temper(self, scores: Floats) -> tuple[Floats, float]:
        """Return a factor for each tag, and the loss per row and tag. A rare tag keeps near the others' factor."""

        def objective(logs: Floats) -> tuple[float, Floats]:
            tempered = scores * np.exp(logs)
            loss, residuals = self._loss_and_residuals(tempered)
            common, pulls = logs.mean(), (logs - logs.mean()) / _TEMPERATURE_SPREAD**2
            prior = float(common**2 + pulls @ logs) / 2
            return loss + prior, np.vecdot(residuals.T, tempered.T) + pulls + common / len(logs)

        start = np.zeros(scores.shape[1])
        best = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=[(-15, 15)] * len(start), options={"ftol": 1e-5}
        )
        factors = np.exp(best.x)
        return factors, self._loss_and_residuals(scores * factors)[0] / np.count_nonzero(self.weights)


def _spared(flags: Flags, rows: Integers) -> Integers:
    """Keep those of a fold's rows that can be held out, while the rest has rows with and without each tag."""
    for side in (flags, ~flags):
        is_emptied = side[rows].sum(axis=0) == side.sum(axis=0)
        rows = np.delete(rows, side[rows][:, is_emptied].argmax(axis=0)) if is_emptied.any() else rows
    return rows
