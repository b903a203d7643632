"""A lower bound on the minimum of logistic regression, which proves how near a fit is to it.

Take any probabilities Q, one distribution per row, whose weighted class totals equal those of the one-hot labels Y.
No weights and intercepts have an objective below

    D(Q) = sum_i c_i entropy(q_i) - |sum_i c_i (q_i - y_i) x_i'|^2 / 2,

where c_i is C times the row's weight. The minimum's own probabilities make D equal to it. See docs/solver.md.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from libnbl.arrays import Floats, Tensor, inner
from libnbl.blocks.rows import Range
from libnbl.solvers.logistic_loss import ROUNDING_UNITS, Keyed, LogisticLoss
from libnbl.solvers.logistic_objective import LogisticObjective, keyed

_SLICE_VALUES = 1 << 20

# Gives Q - Y for the rows of one block, (classes, rows).
Residuals = Callable[[LogisticLoss], Tensor]


def lower_bound(
    objective: LogisticObjective, point: Tensor, residuals: Residuals, *, allow_rounding: bool = False
) -> float:
    """Return D near the probabilities Y + `residuals`, or minus infinity if they are far from valid.

    `point` is the solution that it will be compared with, in the coordinates of the given rows. With `allow_rounding`,
    the part of each weight's gradient that is below the rounding error of its own sum is ignored. The bound then holds
    for features that differ from the given ones in their last bits.
    """
    xp, weights, strength = objective.xp, point[:, :-1], objective.strength
    step = objective.as_tensor(objective.loss_type.intercept_step(*objective.total(_intercept_sums, residuals)))
    entropy, sums, sizes = objective.total(_dual_sums, residuals, step, allow_rounding)
    if entropy == -math.inf:
        return -math.inf
    sums *= strength
    gradient = sums[:, :-1] + weights
    if allow_rounding:
        noise = ROUNDING_UNITS * xp.finfo(point.dtype).eps * strength * sizes
        gradient -= np.clip(gradient, -noise, noise)
    dual_weights = weights - gradient
    # Rounding leaves the class totals a little out of balance, which the intercepts could exploit.
    imbalance = float(xp.sum(xp.abs(sums[:, -1] * point[:, -1])))
    return float(strength * entropy - inner(dual_weights, dual_weights) / 2 - imbalance)


def _intercept_sums(loss: LogisticLoss, residuals: Residuals) -> tuple[Floats, Floats]:
    return loss.intercept_sums(residuals(loss))


def _dual_sums(
    loss: LogisticLoss, residuals: Residuals, step: Tensor, with_sizes: bool
) -> tuple[float, Tensor, Tensor]:
    """Return a block's entropy, its gradient and, if asked, its `_absolute_sums`, after the intercepts' `step`."""
    balanced = loss.shifted(residuals(loss), step)
    if (entropies := loss.entropies(balanced)) is None:
        return -math.inf, 0.0, 0.0
    entropy = float(loss.xp.sum(loss.weighted(entropies), dtype=loss.xp.float64))
    return entropy, loss.gradient_of(balanced, loss.given), _absolute_sums(loss, balanced) if with_sizes else 0.0


def relaxed_residuals(objective: LogisticObjective) -> Residuals:
    """Return the residuals after the linear effect of a step in the preconditioner's principal directions.

    Those stiff directions hold most of the gradient and little of the remaining gain, so this tightens the bound.
    """
    gradient = objective.curvature.inside(objective.last_gradient)
    step = -objective.curvature.solve_inside(gradient)
    move = objective.basis, keyed(step)
    of_loss, margins = objective.total(_bend, *move)
    bend = objective.strength * of_loss + inner(step[:, :-1], step[:, :-1])
    length = -inner(gradient, step) / bend if bend > 0 else 0.0
    # No probability turns negative while the margins change by less than a half.
    return partial(_relaxed, *move, min(length, 0.4 / (float(margins.high) or 1)))


def _effect(loss: LogisticLoss, basis: Keyed, step: Keyed) -> tuple[Tensor, float, Range]:
    """Return the change that a step makes to the probabilities, the loss's curvature along it, and its reach."""

    def compute(values: Tensor) -> tuple[Tensor, float, Range]:
        margins = loss.relative(values @ loss.projection(basis).projected.T)
        change = loss.response(loss.probabilities(loss.residuals), margins)
        return change, inner(loss.weighted(change), margins), Range(0.0, float(loss.xp.max(abs(margins))))

    effect: tuple[Tensor, float, Range] = loss.remember("change", step, compute)
    return effect


def _bend(loss: LogisticLoss, basis: Keyed, step: Keyed) -> tuple[float, Range]:
    return _effect(loss, basis, step)[1:]


def _relaxed(basis: Keyed, step: Keyed, length: float, loss: LogisticLoss) -> Tensor:
    return loss.residuals + _effect(loss, basis, step)[0] * length


def _absolute_sums(loss: LogisticLoss, residuals: Tensor) -> Tensor:
    """Return |residuals| @ |features|, (classes, features), which scales the rounding error of a gradient."""
    features, sizes = loss.given.read(), np.abs(loss.weighted(residuals))
    rows = 1 + _SLICE_VALUES // features.shape[1]
    return sum(sizes[:, at : at + rows] @ np.abs(features[at : at + rows]) for at in range(0, len(features), rows))
