"""Logistic regression that picks its own C."""

from collections.abc import Sequence

import numpy as np

from libnbl.arrays import Floats
from libnbl.blocks.rows import mean_squared_length, subset
from libnbl.heads.calibrated import CalibratedHead, Member, scores_of
from libnbl.heads.calibration import HeldOut
from libnbl.heads.head import is_number
from libnbl.heads.labels import ClassWeight, Labels
from libnbl.heads.logistic import LogisticRegression
from libnbl.heads.tag_labels import TagLabels

USUAL_CS = (1.0, 4.0, 16.0, 64.0)
_WIDENING, _MOST_WIDENINGS = 4, 8
_LEAST_GAIN = 2e-3  # Nats a row. The loss levels off at both ends of the path.
_PATH_TOLERANCE, _FINAL_TOLERANCE, _MOST_ITERATIONS = 1e-2, 1e-3, 1000


class LogisticRegressionCV(CalibratedHead):
    """Logistic regression at the C whose tempered scores have the least log loss on inner folds of the labels.

    Rows are centred and normalised first. Tags share one C.

    Parameters
    ----------
    Cs : sequence of float
        The path, in units of 1 / the mean squared length of a row, which is 1 for normalised rows.
        While the best C is at an end, the path is widened there.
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
    C_ : float
        The chosen C.
    transform_ : InputTransform
        The centring and normalising that a row gets before `coef_` acts on it.

    Examples
    --------
    >>> from libnbl import LogisticRegressionCV
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], ["cat", "cat", "cat", "dog", "dog", "dog"]
    >>> head = LogisticRegressionCV().fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    ['cat', 'dog']
    """

    version = 3
    depends_on = (LogisticRegression,)
    holds_all_scores = True
    uses_solver = True
    takes_tags = True
    cost = 8.0

    def __init__(self, Cs: Sequence[float] = USUAL_CS, *, class_weight: ClassWeight = None) -> None:
        super().__init__(class_weight=class_weight)
        self.Cs = Cs

    def check_parameters(self) -> None:
        super().check_parameters()
        is_list = isinstance(self.Cs, list | tuple | np.ndarray) and len(self.Cs) > 0
        self._check("Cs", is_list and all(is_number(C) and C > 0 for C in self.Cs), "a list of numbers above 0")

    def _member(self, inputs: Floats, labels: Labels | TagLabels, held_out: HeldOut) -> Member:
        member, self.C_ = logistic_member(inputs, labels, held_out, self.Cs)
        return member

    _tag_member = _member


def logistic_member(
    inputs: Floats, labels: Labels | TagLabels, held_out: HeldOut, Cs: Sequence[float]
) -> tuple[Member, float]:
    """Return the tempered fit at the best C, and that C. If no row can be held out, the largest is taken."""
    unit = 1 / (mean_squared_length(inputs) or 1)
    Cs = sorted(float(C) * unit for C in Cs)
    scores: Floats = np.empty((0, labels.class_count))
    factor: float | Floats
    C, factor = Cs[-1], 1.0
    if held_out.folds:
        C, factor, scores = _best_on_path(inputs, labels, held_out, Cs)
    weights, intercepts = labels.logistic_path(inputs).solve(C, _FINAL_TOLERANCE, _MOST_ITERATIONS)
    return Member(weights, intercepts - held_out.log_shares, scores).times(factor), C


def _best_on_path(
    inputs: Floats, labels: Labels | TagLabels, held_out: HeldOut, Cs: list[float]
) -> tuple[float, float | Floats, Floats]:
    """Return the best C, its temperature's factor, and its held-out scores."""
    folds = len(held_out.folds)
    is_training = np.zeros((len(inputs), folds), bool)
    for fold, (training, _) in enumerate(held_out.folds):
        is_training[training, fold] = True
    used = np.flatnonzero(is_training.any(axis=1))
    path = labels.take(used).fold_path(subset(inputs, used), is_training[used], len(Cs))
    log_shares = [labels.take(training).log_priors for training, _ in held_out.folds]

    def trial(C: float) -> tuple[float, float, float | Floats, Floats]:
        weights, intercepts = path.approximate(C, _PATH_TOLERANCE, _MOST_ITERATIONS)
        scores = np.concatenate(
            [
                scores_of(inputs, rows, weights[fold::folds], intercepts[fold::folds] - log_shares[fold])
                for fold, (_, rows) in enumerate(held_out.folds)
            ]
        )
        factor, loss = held_out.temper(scores)
        return loss, C, factor, scores

    best = min(map(trial, Cs), key=lambda tried: tried[0])
    for edge, step in ((Cs[-1], _WIDENING), (Cs[0], 1 / _WIDENING)):
        for _ in range(_MOST_WIDENINGS if best[1] == edge else 0):
            further = trial(best[1] * step)
            if further[0] > best[0] - _LEAST_GAIN:
                break
            best = further
    return best[1:]
