"""L2-regularised multinomial logistic regression."""

from numbers import Integral
from typing import Self

from array_api_compat import is_torch_array
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from libnbl.arrays import Floats, Tensor, namespace, on_host
from libnbl.blocks.rows import mapped
from libnbl.errors import InputError
from libnbl.heads.labels import ClassWeight, Labels
from libnbl.heads.linear import LinearHead
from libnbl.heads.scaling import Scaling
from libnbl.heads.tag_labels import TagLabels, tag_flags
from libnbl.solvers.logistic_path import LogisticPath
from libnbl.solvers.tag_path import TagPath

_LEAST_FLOAT32_TOLERANCE = 1e-5  # A smaller gap is lost in the rounding of float32.


class LogisticRegression(LinearHead):
    """Minimises scikit-learn's objective, C * the sum of the rows' weighted log losses + |coef_|^2 / 2.

    The intercept is not penalised. Arithmetic is in the precision of X, and on its device if it is a torch tensor.
    With tags, it minimises the sum of their two-class objectives.

    Parameters
    ----------
    C : float
        The inverse strength of the penalty.
    tol : float
        The fit stops when it has proved the objective to be within this share of its minimum.
    max_iter : int
        A fit that needs more iterations warns, and sets `converged_` to False.
    scaling : "min-max", "standard" or "none"
        How `fit_rows`, and so a learning curve, scales the features first. `fit` scales nothing.
    class_weight : None, "balanced" or dict
        A weight for each class's rows. With "balanced" all classes count the same, so the head decides for the least
        balanced error.

    Attributes
    ----------
    classes_ : array of shape (classes,)
        The sorted labels. If `y` has a column of 0s and 1s for each tag, the columns' numbers.
    coef_ : array of shape (classes, features), or (1, features) for two classes
        The weights.
    intercept_ : array of shape (classes,), or (1,) for two classes
        The intercepts.
    n_iter_ : int
        The number of iterations.
    converged_ : bool
        Whether the objective was proved to be within `tol` of its minimum.

    Examples
    --------
    >>> from libnbl import LogisticRegression
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], ["cat", "cat", "cat", "dog", "dog", "dog"]
    >>> head = LogisticRegression(C=10).fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    ['cat', 'dog']
    >>> head.converged_
    True
    """

    depends_on = (LogisticPath, TagPath)
    holds_all_scores = True
    takes_tags = True
    uses_solver = True

    def __init__(
        self,
        C: float = 1.0,
        *,
        tol: float = 1e-4,
        max_iter: int = 1000,
        scaling: Scaling = "min-max",
        class_weight: ClassWeight = None,
    ) -> None:
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.scaling = scaling
        self.class_weight = class_weight

    def check_parameters(self) -> None:
        super().check_parameters()
        self._check_positive("C")
        self._check_positive("tol")
        self._check("max_iter", isinstance(self.max_iter, Integral) and self.max_iter > 0, "a whole number above 0")

    def fit(self, X: Tensor, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit on `X`, (rows, features), which may be a torch tensor. A row of weight 0 is left out."""
        if not is_torch_array(X) or tag_flags(y) is not None:
            return super().fit(X, y, sample_weight)
        self.check_parameters()
        xp, labels = namespace(X), column_or_1d(on_host(y))
        features = xp.astype(X.detach(), xp.float64 if X.dtype == xp.float64 else xp.float32, copy=False)
        if features.ndim != 2 or len(features) != len(labels) or not xp.all(xp.isfinite(features)):
            raise InputError(
                f"X must be finite, with a row for each of the {len(labels)} labels; it is {tuple(X.shape)}"
            )
        self.n_features_in_ = features.shape[1]
        return self._keep(*self._solve(*self._prepare(features, labels, sample_weight)))

    def _solve(self, features: Floats, labels: Labels | TagLabels) -> tuple[Floats, Floats]:
        if self.tol < _LEAST_FLOAT32_TOLERANCE:
            features = mapped(features, lambda rows: namespace(rows).astype(rows, namespace(rows).float64, copy=False))
        path = labels.logistic_path(features)
        solution = path.solve(float(self.C), self.tol, self.max_iter)
        self.n_iter_, self.converged_ = path.iterations, path.converged
        return solution

    def _start_tags(self, features: Floats) -> None:
        self.n_iter_, self.converged_ = 0, True

    def _solve_tags(self, features: Floats, labels: TagLabels) -> tuple[Floats, Floats]:
        return self._solve(features, labels)
