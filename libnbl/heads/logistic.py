"""L2-regularised multinomial logistic regression."""

import warnings
from numbers import Integral

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.exceptions import ConvergenceWarning

from libnbl.arrays import Floats, Integers
from libnbl.heads.lbfgs import minimise
from libnbl.heads.linear import LinearHead, Scaling
from libnbl.heads.logistic_objective import LogisticObjective

_USUAL_ITERATIONS = 15


class LogisticRegression(LinearHead):
    """Minimises scikit-learn's objective, C * sum of the rows' log losses + |coef_|^2 / 2.

    The intercept is not penalised. Arithmetic is in the precision of X.

    Parameters
    ----------
    C : float
        Inverse strength of the penalty.
    tol : float
        The fit stops when it estimates the objective to be within this share of its minimum.
    max_iter : int
        A fit that needs more iterations warns, and sets `converged_` to False.
    scaling : "min-max", "standard" or "none"
        What a learning curve does to the features first.
    """

    def __init__(
        self, C: float = 1.0, *, tol: float = 1e-4, max_iter: int = 1000, scaling: Scaling = "min-max"
    ) -> None:
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.scaling = scaling

    def check_parameters(self) -> None:
        super().check_parameters()
        self._check_positive("C")
        self._check_positive("tol")
        self._check("max_iter", isinstance(self.max_iter, Integral) and self.max_iter > 0, "a whole number above 0")

    def _solve(self, features: Floats, codes: Integers, class_count: int) -> tuple[Floats, Floats]:
        # Centring changes only the intercept, which is not penalised.
        mean = features.mean(axis=0, dtype=np.float64).astype(features.dtype)
        centred = features - mean
        span = _RowSpan(centred) if _span_is_cheaper(len(features), len(mean), class_count) else None
        # Two classes get the rows -w/2 and w/2, whose penalty is half that of scikit-learn's single row w.
        strength = float(self.C) / (2 if class_count == 2 else 1)
        with np.errstate(over="ignore", invalid="ignore"):  # `minimise` raises on what is not finite.
            objective = LogisticObjective(span.rows if span else centred, codes, class_count, strength)
            self.n_iter_, self.converged_ = minimise(objective, self.tol, self.max_iter)
        if not self.converged_:
            message = f"logistic regression did not converge in {self.n_iter_} iterations"
            warnings.warn(f"{message}; raise max_iter or lower C", ConvergenceWarning, stacklevel=3)
        point = objective.point.astype(np.float64)
        weights = span.expand(point[:, :-1]) if span else point[:, :-1]
        return weights, point[:, -1] - weights @ mean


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


def _span_is_cheaper(rows: int, width: int, class_count: int) -> bool:
    """Compares multiplications. A weight costs two products and its upkeep in the optimiser, per iteration."""
    factorising = 2 * rows**2 * (width + rows / 3)
    per_feature = 4 * rows * max(class_count, 20) + 2500 * class_count
    return factorising < _USUAL_ITERATIONS * (width - rows) * per_feature
