"""Newton's method in float64, for the badly scaled logistic regressions on which L-BFGS stalls."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.linalg import cho_factor, cho_solve, qr

from libnbl.arrays import Floats, Integers, inner
from libnbl.blocks.rows import Matrix, Rows, on_cpus
from libnbl.solvers.centred import Centred
from libnbl.solvers.duality import lower_bound
from libnbl.solvers.lbfgs import search_line
from libnbl.solvers.logistic_loss import Keyed, LogisticLoss
from libnbl.solvers.logistic_objective import LogisticObjective

_MOST_DENSE_PARAMETERS = 4096
_MOST_BLOCK_VALUES = 1 << 26
_MOST_SHARED_VALUES = 1 << 24  # With rows in blocks, each thread has Hessian blocks of its own.
_ROW_BLOCK = 1024
_MOST_CG_ITERATIONS = 200
_MOST_FAILED_SEARCHES = 3
_INTERCEPT_DAMPING = 1e-10
_LEAST_SLOPE = 1e-26  # As a share of the value. Anything less is rounding.
_LEAST_LOG_PROBABILITY = -300  # Products of two such probabilities are still normal numbers.


def has_cheap_steps(rows: Centred, class_count: int) -> bool:
    """Say whether at least a Hessian block per class fits in memory, without which Newton has little advantage."""
    most = _MOST_BLOCK_VALUES if rows.is_whole else _MOST_SHARED_VALUES
    return bool(class_count * min(rows.count, rows.width) ** 2 <= most)


class Newton:
    """Minimises the logistic objective of `features`, (rows, features), from given weights.

    The origin is the median, which outlying rows do not move. With fewer rows than features, the steps are taken in
    an orthonormal basis of the rows' span.
    """

    def __init__(self, features: Matrix, codes: Integers, class_count: int, sample_weight: Floats | None) -> None:
        sample = features = on_cpus(features)
        if isinstance(features, Rows):
            sample = features[:: 1 + len(features) // features.block_rows]
        self.origin = np.median(sample, axis=0).astype(np.float64)
        rows = Centred(features, self.origin)

        def objective(rows: Centred) -> LogisticObjective:
            return LogisticObjective(rows, codes, class_count, sample_weight, _LEAST_LOG_PROBABILITY)

        self.given = self.objective = objective(rows)
        self.basis: Floats | None = None
        if rows.is_whole and rows.count < rows.width:
            # Sorting and pivoting keep the digits of small features beside large ones.
            order = np.argsort(-np.abs(rows.stored).max(axis=0))
            basis, triangle, pivots = qr(rows.stored.T[order], mode="economic", pivoting=True)
            self.basis = basis[np.argsort(order)]
            self.objective = objective(Centred(triangle.T[np.argsort(pivots)], np.zeros(rows.count)))

    def solve(
        self, strength: float, weights: Floats, intercepts: Floats, tolerance: float, max_iterations: int
    ) -> tuple[Floats, Floats]:
        """Return better weights and intercepts, and set `iterations` and `converged`."""
        objective = self.objective
        inside = weights if self.basis is None else weights @ self.basis
        warm = np.column_stack([inside, intercepts + weights @ self.origin])
        warm -= warm.mean(axis=0)

        def value_at(point: Floats) -> float:
            objective.move_to(point, strength)
            return objective.value

        # L-BFGS may have parted the classes with weights many orders of magnitude too large.
        objective.move_to(min([objective.point, *(warm / 10.0**power for power in range(16))], key=value_at), strength)
        self.iterations, self.converged, failures, bound = 0, False, 0, 0.0
        while self.iterations < max_iterations and failures < _MOST_FAILED_SEARCHES and not self.converged:
            self.iterations += 1
            objective.aim(_newton_step(objective, objective.plain_gradient()))
            slope = objective.try_step(0)[1]
            if -slope <= tolerance * objective.value:
                predicted = partial(_predicted_residuals, objective.direction)
                bound = max(bound, lower_bound(objective, objective.point, predicted, allow_rounding=True))
            if -slope > _LEAST_SLOPE * objective.value and search_line(objective, slope, flat_enough=0.01):
                objective.move_to(objective.trial.values, strength)
            else:
                failures += 1
            if objective.value - bound <= tolerance * bound:
                self.given.move_to(self._in_given_features(), strength)
                self.converged = abs(self.given.value - bound) <= tolerance * bound
                failures += not self.converged
        point = self._in_given_features()
        return point[:, :-1], point[:, -1] - point[:, :-1] @ self.origin

    def _in_given_features(self) -> Floats:
        point: Floats = self.objective.point
        return point if self.basis is None else np.column_stack([point[:, :-1] @ self.basis.T, point[:, -1]])


def _predicted_residuals(step: Keyed, loss: LogisticLoss) -> Floats:
    """Return the residuals that a Newton step predicts.

    They have no gradient left, so their bound is tight, unless some turn negative and have to be clipped.
    """
    predicted: Floats = loss.residuals + loss.response(loss.probabilities(loss.residuals), loss.slopes_along(step))
    predicted[loss.own] = 0
    predicted[loss.own] = -np.maximum(predicted, 0, out=predicted).sum(axis=0)
    return predicted


def _hessian_product(loss: LogisticLoss, direction: Floats) -> Floats:
    return np.asarray(loss.gradient_of(loss.response(loss.probabilities(loss.residuals), loss.margins_of(direction))))


def _newton_step(objective: LogisticObjective, gradient: Floats) -> Floats:
    """Solve Hessian @ step = -gradient by preconditioned conjugate gradients. Both are (classes, features + 1)."""
    # A class set far apart leaves its intercept with no curvature, and its step would have no bound.
    medians = objective.total(lambda loss: [np.median(loss.margins**2)])
    damping = _INTERCEPT_DAMPING * objective.value / (1 + np.median(medians))
    penalty = np.append(np.ones(objective.rows.width), damping)
    precondition = _preconditioner(objective, penalty)
    step, direction, remainder = np.zeros_like(gradient), np.zeros_like(gradient), -gradient
    size = first_size = math.inf
    for _ in range(_MOST_CG_ITERATIONS):
        # Adding one vector to every class changes no probability, so the classes are kept summing to zero.
        remainder = remainder - remainder.mean(axis=0)
        solved = precondition(remainder)
        solved -= solved.mean(axis=0)
        last_size, size = size, inner(remainder, solved)
        first_size = size if first_size == math.inf else first_size
        if not size > 1e-24 * first_size:
            break
        direction = solved + size / last_size * direction
        product = objective.strength * objective.total(_hessian_product, direction)
        product += penalty * direction
        if not (curvature := inner(direction, product)) > 0:
            break
        step += size / curvature * direction
        remainder = remainder - size / curvature * product
    return step


def _preconditioner(objective: LogisticObjective, penalty: Floats) -> Callable[[Floats], Floats]:
    """Invert as much of the Hessian as is affordable: all of it, a block per class, or its diagonal."""
    (classes, width), strength = objective.point.shape, objective.strength
    if not has_cheap_steps(objective.rows, classes):
        diagonal = penalty + strength * objective.total(_diagonal)
        return lambda vector: vector / diagonal
    blocks = objective.total(_class_blocks)
    blocks *= strength
    blocks += np.diag(penalty)
    if classes * width > _MOST_DENSE_PARAMETERS:
        inverses = [_inverse(block) for block in blocks]
        return lambda vector: np.array([inverse(row) for inverse, row in zip(inverses, vector, strict=True)])
    hessian = objective.total(_couplings)
    hessian *= -strength
    hessian.reshape(classes, width, classes, width)[np.arange(classes), :, np.arange(classes)] = blocks
    inverse = _inverse(hessian)
    return lambda vector: inverse(vector.ravel()).reshape(vector.shape)


def _inputs(loss: LogisticLoss) -> Iterator[tuple[slice, Floats]]:
    """Yield a block's rows a few at a time, with a column of ones for the intercept."""
    features = loss.rows.read()
    for part in (slice(start, start + _ROW_BLOCK) for start in range(0, len(features), _ROW_BLOCK)):
        yield part, np.pad(features[part], ((0, 0), (0, 1)), constant_values=1)


def _variances(loss: LogisticLoss) -> Floats:
    """Return the weighted p (1 - p) of every class and row."""
    probabilities = loss.probabilities(loss.residuals)
    # 1 - p would lose its digits for a row's likeliest class, so there it is the sum of the other classes.
    likeliest = probabilities == probabilities.max(axis=0)
    rest = np.where(likeliest, 0, probabilities).sum(axis=0) + (likeliest.sum(axis=0) - 1) * probabilities
    return np.asarray(loss.weighted(probabilities * np.where(likeliest, rest, 1 - probabilities)))


def _diagonal(loss: LogisticLoss) -> Floats:
    variances = _variances(loss)
    return np.asarray(sum(variances[:, part] @ rows**2 for part, rows in _inputs(loss)))


def _class_blocks(loss: LogisticLoss) -> Floats:
    variances, width = _variances(loss), len(loss.rows.offset) + 1
    blocks = np.zeros((len(variances), width, width))
    for part, rows in _inputs(loss):
        for block, variance in zip(blocks, variances[:, part], strict=True):
            scaled = np.sqrt(variance)[:, None] * rows
            block += scaled.T @ scaled
    return blocks


def _couplings(loss: LogisticLoss) -> Floats:
    """Return the sum of (p x)(p x)' over the rows, which is minus the Hessian outside each class's own block."""
    roots = loss.probabilities(loss.residuals) * np.sqrt(loss.weighted(np.ones(loss.count)))
    size = len(roots) * (len(loss.rows.offset) + 1)
    couplings = np.zeros((size, size))
    for part, rows in _inputs(loss):
        scaled = (roots[:, part].T[:, :, None] * rows[:, None]).reshape(-1, size)
        couplings += scaled.T @ scaled
    return couplings


def _inverse(matrix: Floats) -> Callable[[Floats], Floats]:
    """Factorise a positive semi-definite matrix in place. A slightly larger diagonal outweighs its rounding errors."""
    matrix[np.diag_indices_from(matrix)] *= 1 + 1e-14 * (10 + len(matrix))
    factor = cho_factor(matrix.T, overwrite_a=True, check_finite=False)
    return lambda vector: cho_solve(factor, vector, check_finite=False)
