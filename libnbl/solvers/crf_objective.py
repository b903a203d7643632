"""C * sum of the sequences' log losses + |all parameters|^2 / 2, for the optimiser of logistic regression."""

import numpy as np

from libnbl.arrays import Floats, Integers, inner
from libnbl.solvers.centred import Centred
from libnbl.solvers.chains import Chains, Posterior
from libnbl.solvers.curvature import Curvature, Projection

_LEAST_RANK = 16
_PAIR_CURVATURE = 0.125  # Of a transition, per count and per unit of its labels' variance; found by trial.


class CRFObjective:
    """The objective at a current `point`, which has a row per label.

    A row holds the label's weights, its start score, its intercept, and the transitions into it. The start is one more
    feature, and features are centred, so the intercept here is not the one that is penalised.
    """

    def __init__(self, features: Floats, codes: Integers, chains: Chains, strength: float) -> None:
        self.chains, self.strength, labels = chains, strength, codes[chains.rows]
        centred = Centred(np.column_stack([features[chains.rows], np.arange(len(codes)) < chains.count]))
        self.rows, self.mean = centred.as_one_block(), centred.mean
        self.own = (labels, np.arange(len(labels)))
        classes, self.width = labels.max() + 1, len(self.mean)
        self.pairs = np.zeros((classes, classes), features.dtype)
        np.add.at(self.pairs, (labels[chains.previous], labels[chains.count :]), 1)
        self.curvature = Curvature(centred, max(_LEAST_RANK, round((features.size / 2) ** (1 / 3))))
        self.projection = Projection(self.rows, self.curvature.basis)
        self.iteration = 0
        self.point = np.zeros((classes, self.width + 1 + classes), features.dtype)
        self.margins = np.zeros((classes, len(labels)), features.dtype)
        self.value, self.posterior = self._evaluate(self.point, self.margins)

    def parts(self, point: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the weights, intercepts, start scores and transitions, for features as they were given."""
        raw = self._uncentred(point)
        return raw[:, : self.width - 1], raw[:, self.width], raw[:, self.width - 1], self._transitions(raw)

    def _uncentred(self, point: Floats) -> Floats:
        raw = point.copy()
        raw[:, self.width] -= raw[:, : self.width] @ self.mean
        return raw

    def _transitions(self, point: Floats) -> Floats:
        return point[:, self.width + 1 :].T

    def _evaluate(self, point: Floats, margins: Floats) -> tuple[float, Posterior]:
        """`margins` is each label's score less that of the token's own, so the true labels score only transitions."""
        posterior, raw = self.chains.posterior(margins, self._transitions(point)), self._uncentred(point)
        loss = posterior.log_shares.sum(dtype=np.float64) - inner(self.pairs, self._transitions(point))
        return self.strength * float(loss) + inner(raw, raw) / 2, posterior

    def gradient(self) -> Floats:
        self._update_curvature()
        return self._gradient(self.posterior)

    def estimate_gap(self, gradient: Floats) -> float:
        """Return |gradient|^2 / 2 in the penalised parameters. As all are penalised, it bounds the value's excess."""
        raw = gradient.copy()
        raw[:, : self.width] += np.outer(raw[:, self.width], self.mean)
        return inner(raw, raw) / 2

    def proved_gap(self) -> float:
        """Bound the value's excess with margins computed afresh, since those that are carried along gather rounding."""
        return self.estimate_gap(self._gradient(self._evaluate(self.point, self._margins_of(self.point))[1]))

    def move_to(self, point: Floats) -> None:
        """Jump to `point`. Its linear part is made to sum to zero over the labels, as the minimum's does."""
        self.point, self.iteration = point.copy(), 1
        self.point[:, : self.width + 1] -= point[:, : self.width + 1].mean(axis=0)
        self.margins = self._margins_of(self.point)
        self.value, self.posterior = self._evaluate(self.point, self.margins)

    def _margins_of(self, point: Floats) -> Floats:
        margins: Floats = self.rows.scores(point[:, : self.width], point[:, self.width])
        margins -= margins[self.own]
        return margins

    def _residuals(self, posterior: Posterior) -> Floats:
        residuals = posterior.marginals.copy()
        residuals[self.own] -= 1
        return residuals

    def _gradient(self, posterior: Posterior) -> Floats:
        of_loss = [self.rows.sums(self._residuals(posterior)), (posterior.pairs - self.pairs).T]
        gradient = self._uncentred(self.point)
        gradient[:, : self.width] -= np.outer(gradient[:, self.width], self.mean)
        gradient += self.strength * np.column_stack(of_loss)
        return gradient

    def _update_curvature(self) -> None:
        """Refresh the preconditioner at iterations 0, 1, 2, 4, 8 ..., as if the tokens were independent."""
        iteration, self.iteration = self.iteration, self.iteration + 1
        if iteration.bit_count() > 1:
            return
        residuals = self._residuals(self.posterior)
        sums = self.projection.hessians(self.strength, residuals, None, residuals.shape[1], alike=not iteration)
        self.curvature.update(self.strength, len(residuals), *sums)
        variances = self.curvature.totals[:, 0] / np.maximum(self.posterior.marginals.sum(axis=1), 1)
        counts = self.posterior.pairs + self.pairs
        self.pair_scales = 1 / (1 + counts * (variances[:, None] + variances) * _PAIR_CURVATURE)

    def precondition(self, vector: Floats) -> Floats:
        linear = self.curvature.solve(vector[:, : self.width + 1])
        return np.column_stack([linear, (self._transitions(vector) * self.pair_scales).T])

    def aim(self, direction: Floats) -> None:
        self.direction, self.margin_slopes = direction, self._margins_of(direction)

    def try_step(self, step: float) -> tuple[float, float]:
        point, margins = self.point + step * self.direction, self.margins + step * self.margin_slopes
        value, posterior = self._evaluate(point, margins)
        self.trial = point, margins, value, posterior
        of_loss = inner(posterior.marginals, self.margin_slopes)
        of_loss += inner(posterior.pairs - self.pairs, self._transitions(self.direction))
        return value, self.strength * of_loss + inner(self._uncentred(point), self._uncentred(self.direction))

    def accept(self) -> None:
        self.point, self.margins, self.value, self.posterior = self.trial
