"""L2-regularised multinomial logistic regression."""

from numbers import Integral

from libnbl.arrays import Floats, Integers
from libnbl.heads.linear import LinearHead, Scaling
from libnbl.heads.logistic_path import LogisticPath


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
        path = LogisticPath(features, codes, class_count)
        solution = path.solve(float(self.C), self.tol, self.max_iter)
        self.n_iter_, self.converged_ = path.iterations, path.converged
        return solution
