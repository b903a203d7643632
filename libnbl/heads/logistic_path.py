"""Logistic regression on one set of rows, for one C after another, each from the last solution."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np
from scipy.linalg import solve_triangular

from libnbl.arrays import Floats, Integers, Tensor, namespace, on_host
from libnbl.heads.lbfgs import minimise, warn_unconverged
from libnbl.heads.logistic_objective import LogisticObjective

_USUAL_ITERATIONS = 15
# While set, it is given each problem's features and class count, and returns the features where they are to be solved.
PLACEMENT: ContextVar[Callable[[Floats, int], Tensor] | None] = ContextVar("placement", default=None)


class LogisticPath:
    """`expected_fits` says how much a change of coordinates may cost and still repay itself."""

    def __init__(self, features: Tensor, codes: Integers, class_count: int, expected_fits: int = 1) -> None:
        if place := PLACEMENT.get():
            features = place(features, class_count)
        xp = namespace(features)
        # Centring changes only the intercept, which is not penalised.
        mean = xp.astype(xp.sum(features, axis=0, dtype=xp.float64) / len(features), features.dtype)
        self.mean, centred = on_host(mean), features - mean
        in_span = xp is np and _span_is_cheaper(len(features), len(self.mean), class_count, expected_fits)
        self.span = _RowSpan(centred) if in_span else None
        with np.errstate(over="ignore", invalid="ignore"):  # `minimise` raises on what is not finite.
            self.objective = LogisticObjective(self.span.rows if self.span else centred, codes, class_count)

    def solve(self, C: float, tolerance: float, max_iterations: int) -> tuple[Floats, Floats]:
        """Weights and intercepts, a row per class; sets `iterations` and `converged`."""
        # Two classes get the rows -w/2 and w/2, whose penalty is half that of scikit-learn's single row w.
        self.objective.begin(C / 2 if len(self.objective.point) == 2 else C)
        self.iterations, self.converged = minimise(self.objective, tolerance, max_iterations)
        if not self.converged:
            warn_unconverged("logistic regression", self.iterations, C)
        point = on_host(self.objective.point).astype(np.float64)
        weights = self.span.expand(point[:, :-1]) if self.span else point[:, :-1]
        return weights, point[:, -1] - weights @ self.mean


class _RowSpan:
    """The best weights lie in the span of the m rows. With XX' = LL', the rows of L are their coordinates."""

    def __init__(self, centred: Floats) -> None:
        self.centred = centred.astype(np.float64)  # XX' squares the condition number.
        gram = self.centred @ self.centred.T
        # Centring and repeated rows make it singular.
        gram[np.diag_indices_from(gram)] += 1e-13 * gram.trace() or 1e-30
        self.factor = np.linalg.cholesky(gram)
        self.rows = self.factor.astype(centred.dtype)

    def expand(self, weights: Floats) -> Floats:
        shares: Floats = solve_triangular(self.factor.T, weights.T, check_finite=False)
        return shares.T @ self.centred


def _span_is_cheaper(rows: int, width: int, class_count: int, fits: int) -> bool:
    """Compares multiplications. A weight costs two products and its upkeep in the optimiser, per iteration."""
    factorising = 2 * rows**2 * (width + rows / 3)
    per_feature = 4 * rows * max(class_count, 20) + 2500 * class_count
    return factorising < fits * _USUAL_ITERATIONS * (width - rows) * per_feature
