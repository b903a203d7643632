"""Logistic regression on one set of rows, for one C after another. A larger C starts from the last solution."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ClassVar

import numpy as np
from scipy.linalg import solve_triangular

from libnbl.arrays import Floats, Integers, Tensor, on_host
from libnbl.solvers.centred import Centred
from libnbl.solvers.duality import lower_bound, relaxed_residuals
from libnbl.solvers.lbfgs import LEAST_TOLERANCE, minimise, warn_unconverged
from libnbl.solvers.logistic_objective import LogisticObjective, penalty
from libnbl.solvers.newton import Newton, has_cheap_steps

_USUAL_ITERATIONS = 15
_LEAST_ITERATIONS_BEFORE_NEWTON = 100
_OVERLAPPING = 12  # The objective, over its penalty.
_SPAN_BLOCK = 1024
_STAGE_RATIO, _STAGE_TOLERANCE, _LEAST_STAGE_STIFFNESS, _MOST_STAGES = 30, 0.5, 1000, 20
# While set, it is given each problem's features and class count, and returns the features where they are to be solved.
PLACEMENT: ContextVar[Callable[[Floats, int], Tensor] | None] = ContextVar("placement", default=None)


class LogisticPath:
    """Minimises C * the sum of the rows' weighted log losses + |weights|^2 / 2.

    `features` is an array, a tensor or `Rows`, (rows, features), and `codes` numbers the classes from 0.
    """

    # Part of the identity of every head that uses this solver: raise it when the same inputs would give other weights.
    version: ClassVar[int] = 2

    def __init__(
        self, features: Tensor, codes: Integers, class_count: int, sample_weight: Floats | None = None
    ) -> None:
        self.labels = codes, class_count, sample_weight
        self._start(features, class_count, 1)

    def _start(self, features: Tensor, class_count: int, expected_fits: int) -> None:
        """`expected_fits` says how much a change of coordinates may cost and still repay itself."""
        self.features = features
        if move := PLACEMENT.get():
            features = move(features, class_count)
        with np.errstate(over="ignore", invalid="ignore"):  # `minimise` raises on what is not finite.
            self.rows = rows = Centred(features)  # That changes only the intercept, which is not penalised.
            is_array = isinstance(features, np.ndarray)
            in_span = is_array and _span_is_cheaper(rows.count, rows.width, class_count, expected_fits)
            self.mean, self.span = on_host(rows.mean), _RowSpan(rows) if in_span else None
            self.objective = self._objective_on(*((Centred(self.span.rows), rows) if self.span else (rows, None)))
        self.reached, self.iterations, self.converged = 0.0, 0, False

    def _objective_on(self, rows: Centred, given: Centred | None) -> LogisticObjective:
        return LogisticObjective(rows, *self.labels, given=given)

    @property
    def _newton_classes(self) -> int:
        return len(self.objective.point)

    def _finish(
        self, weights: Floats, intercepts: Floats, tolerance: float, max_iterations: int
    ) -> tuple[Floats, Floats, int, bool]:
        """Go on by Newton's method. Returns the weights, the intercepts, the steps taken, and whether it converged."""
        newton = Newton(self.features, *self.labels)
        solution = newton.solve(self.reached, weights, intercepts, tolerance, max_iterations)
        return *solution, newton.iterations, newton.converged

    def approximate(self, C: float, tolerance: float, max_iterations: int) -> tuple[Floats, Floats]:
        """Return weights and intercepts that are probably within `tolerance`, which is enough to compare Cs."""
        self._descend(C, tolerance, max_iterations, None)
        return self._uncentred(self._centred_solution())

    def solve(self, C: float, tolerance: float, max_iterations: int) -> tuple[Floats, Floats]:
        """Return the weights, (classes, features), and the intercepts, and set `iterations` and `converged`.

        `converged` is true only if a duality gap proves the objective to be within `tolerance` of its minimum.
        Where L-BFGS cannot close the gap, Newton's method takes over.
        """
        classes, budget = self._newton_classes, max_iterations
        if has_cheap_steps(self.rows, classes):
            # A Newton step costs about a quarter as many L-BFGS iterations as there are parameters.
            parameters = classes * min(self.rows.count, self.rows.width)
            budget = min(budget, max(_LEAST_ITERATIONS_BEFORE_NEWTON, min(parameters, budget // 2)))
        self._descend(C, tolerance, budget, self._proved_gap)
        weights, intercepts = self._uncentred(self.checked if self.converged else self._centred_solution())
        if not self.converged and self.iterations < max_iterations:
            limits = max(tolerance, LEAST_TOLERANCE), max_iterations - self.iterations
            with np.errstate(over="ignore", invalid="ignore"):
                weights, intercepts, steps, self.converged = self._finish(weights, intercepts, *limits)
            self.iterations += steps
        if not self.converged:
            warn_unconverged("logistic regression", self.iterations, C)
        return weights, intercepts

    @np.errstate(over="ignore", invalid="ignore")
    def _descend(self, C: float, tolerance: float, max_iterations: int, proved_gap: Callable[[], float] | None) -> None:
        strength = self.objective.strength_for(C)
        if strength < self.reached:
            # The tolerance is a share of what the search has gained. Shrinking large weights gains so much that it
            # would stop with the small ones still wrong, and a temperature then magnifies their errors.
            self.objective.restart()
            self.reached = 0.0
        self.objective.prepare_for(strength)
        self.iterations = 0
        for stage in self._stages(strength):
            self.objective.begin(stage)
            enough, proof = (tolerance, proved_gap) if stage == strength else (_STAGE_TOLERANCE, None)
            iterations, self.converged = minimise(self.objective, enough, max_iterations - self.iterations, proof)
            self.iterations += iterations
        self.reached = strength

    def _proved_gap(self) -> float:
        """Check the current solution against the given features, so that no rounding on the way to it goes unseen."""
        self.checked = self._centred_solution()
        objective, xp = self.objective, self.objective.xp
        point = objective.as_tensor(self.checked)
        value: float = objective.strength * objective.total(objective.loss_type.given_value, point) + penalty(point)
        eps = float(xp.finfo(point.dtype).eps)
        # An outlier can make the mean huge, and taking it out of the scores then shifts them. The value is nearly flat
        # in such a shift.
        shift = 2 * eps * float(xp.max(abs(point[:, :-1]) @ abs(self.rows.offset)))
        rounding = value * (10 * eps + shift * (shift + 0.03))
        return abs(value - lower_bound(objective, point, relaxed_residuals(objective))) + rounding

    def _centred_solution(self) -> Floats:
        point: Floats = on_host(self.objective.point).astype(np.float64)
        return np.column_stack([self.span.expand(point[:, :-1]), point[:, -1]]) if self.span else point

    def _uncentred(self, point: Floats) -> tuple[Floats, Floats]:
        return point[:, :-1], point[:, -1] - point[:, :-1] @ self.mean

    def _stages(self, strength: float) -> Iterator[float]:
        """A weak penalty is approached through stronger ones. From afar, one step can part the classes with weights
        far too large, where the loss is flat and the way back is slow. Classes that overlap run no such risk.
        """
        for stage in (strength / _STAGE_RATIO**power for power in range(_MOST_STAGES, 0, -1)):
            if stage > self.reached and self.objective.stiffness(stage) >= _LEAST_STAGE_STIFFNESS:
                yield stage
                if self.objective.value > _OVERLAPPING * penalty(self.objective.point):
                    break
        yield strength


class _RowSpan:
    """The best weights lie in the span of the m rows. With XX' = LL', the rows of L are their coordinates."""

    def __init__(self, centred: Centred) -> None:
        self.centred = centred
        gram = np.zeros((centred.count, centred.count))
        for block in self._blocks():
            gram += block @ block.T
        # Centring and repeated rows make it singular.
        gram[np.diag_indices_from(gram)] += 1e-13 * gram.trace() or 1e-30
        self.factor = np.linalg.cholesky(gram)
        self.rows = self.factor.astype(centred.stored.dtype)

    def _blocks(self) -> Iterator[Floats]:
        """Yield centred blocks of columns in float64, since XX' squares the condition number."""
        stored = self.centred.stored
        for start in range(0, self.centred.width, _SPAN_BLOCK):
            block = stored[:, start : start + _SPAN_BLOCK].astype(np.float64)
            block -= block.mean(axis=0)
            yield block

    def expand(self, weights: Floats) -> Floats:
        shares: Floats = solve_triangular(self.factor.T, weights.T, check_finite=False)
        return np.hstack([shares.T @ block for block in self._blocks()])


def _span_is_cheaper(rows: int, width: int, class_count: int, fits: int) -> bool:
    """Compare the multiplications. A weight costs two products and its upkeep in the optimiser, per iteration."""
    factorising = 2 * rows**2 * (width + rows / 3)
    per_feature = 4 * rows * max(class_count, 20) + 2500 * class_count
    return factorising < fits * _USUAL_ITERATIONS * (width - rows) * per_feature
