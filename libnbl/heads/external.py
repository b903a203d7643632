"""Any classifier with `fit` and `predict`, made to serve as a head."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.heads.head import Head, NotSavable, parameters_called
from libnbl.heads.one_vs_rest import OneVsRest
from libnbl.heads.scaling import Scaling, scaled
from libnbl.heads.scorers import LinearScorer

SEED = 0
_CHECKED_ROWS = 500
_SCORE_TOLERANCE = 1e-4  # As a share of the largest score.


@contextmanager
def _seeded_global_generator() -> Iterator[None]:
    """Make a classifier with no `random_state` repeat itself, and leave the host program's generator as it was."""
    hosts = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
    np.random.set_bit_generator(np.random.MT19937(SEED))  # type: ignore[attr-defined,unused-ignore]
    try:
        yield
    finally:
        np.random.set_bit_generator(hosts)  # type: ignore[attr-defined,unused-ignore]


class ExternalHead(Head):
    """Fits a copy of `classifier`, in which every `random_state` that is None gets a fixed seed.

    The features are scaled by `scaling`, or else by the classifier's attribute of that name, or else not at all.
    The scores come from `predict_proba` or else `decision_function`; with `by_weights`, from `coef_` if it has that.
    """

    takes_tags = True

    def __init__(self, classifier: Any, scaling: Scaling | None = None, by_weights: bool = False) -> None:
        self.classifier = classifier
        self.scaling = scaling
        self.by_weights = by_weights

    def __sklearn_clone__(self) -> Self:
        # The classifier may be a plain object, which the usual `clone` refuses.
        return type(self)(clone(self.classifier, safe=False), self.scaling, self.by_weights)

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        subset, self.classes_ = features[rows], np.unique(labels[rows])
        self.sample_ = subset[:: 1 + len(subset) // _CHECKED_ROWS].copy()
        scaling = self.scaling or getattr(self.classifier, "scaling", "none")
        subset, self.offset_, self.factor_ = scaled(subset, scaling if scaling in ("min-max", "standard") else "none")
        copy = clone(self)
        copy.set_params(**{key: SEED for key, seed in parameters_called(copy, "random_state").items() if seed is None})
        self.fitted_ = copy.classifier
        # A deprecated parameter would be reported again by each of a study's many fits.
        with _seeded_global_generator(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.fitted_.fit(subset, labels[rows])
        self.n_iter_ = getattr(self.fitted_, "n_iter_", None)
        return self

    def fit_tag_rows(self, features: Floats, flags: Flags, rows: Integers) -> Head:
        return OneVsRest(self).fit_tag_rows(features, flags, rows)

    @property
    def gives_probabilities(self) -> bool:
        return hasattr(self.fitted_, "predict_proba") and not self.by_weights

    def predict_rows(self, features: Floats, lengths: Integers | None = None) -> tuple[Integers, Floats | None]:
        if self.by_weights and (linear := self._weights()):
            return linear.predict(features)
        inputs = self._scaled(features)
        if not self.gives_probabilities:
            return self._indices(inputs), self._margins(inputs)
        with np.errstate(divide="ignore"):
            return self._indices(inputs), np.log(self.fitted_.predict_proba(inputs), dtype=np.float64)

    def scorer(self) -> LinearScorer:
        """Return the classifier's weights, once they are shown to decide as it does, on and between training rows."""
        if linear := self._weights():
            rows = np.vstack([self.sample_, (2 * self.sample_ + np.roll(self.sample_, 1, axis=0)) / 3])
            scores, inputs = linear.scores(rows), self._scaled(rows)
            margins, slack = self._margins(inputs), _SCORE_TOLERANCE * np.abs(scores).max()
            shortfalls = scores.max(axis=1) - scores[np.arange(len(rows)), self._indices(inputs)]
            if shortfalls.max() <= slack and (margins is None or np.abs(margins - scores).max() <= slack):
                return linear
        raise NotSavable(f"{type(self.fitted_).__name__} is not one linear map, so only a pickle could store it")

    def scored_as_saved(self) -> Self:
        return type(self)(self.classifier, self.scaling, by_weights=True)

    def _scaled(self, features: Floats) -> Floats:
        return (features - self.offset_) * self.factor_

    def _indices(self, inputs: Floats) -> Integers:
        return np.searchsorted(self.classes_, np.ravel(self.fitted_.predict(inputs)))

    def _margins(self, inputs: Floats) -> Floats | None:
        """Return `decision_function` with a column per class, unless it is missing or scores pairs of classes."""
        is_by_pair = getattr(self.fitted_, "decision_function_shape", None) == "ovo" and len(self.classes_) > 2
        if is_by_pair or not hasattr(self.fitted_, "decision_function"):
            return None
        margins = np.asarray(self.fitted_.decision_function(inputs), np.float64).reshape(len(inputs), -1)
        margins = np.hstack([np.zeros_like(margins), margins]) if margins.shape[1] == 1 else margins
        return margins if margins.shape[1] == len(self.classes_) else None

    def _weights(self) -> LinearScorer | None:
        """Return `coef_` and `intercept_` with the scaling absorbed, if they have the shapes of a linear classifier."""
        if not hasattr(self.fitted_, "coef_") or not hasattr(self.fitted_, "intercept_"):
            return None
        coef, count = np.atleast_2d(self.fitted_.coef_), len(self.classes_)
        if coef.shape != (1 if count == 2 else count, len(self.factor_)):
            return None
        coef = coef.astype(np.float64) * self.factor_
        return LinearScorer(coef=coef, intercept=np.ravel(self.fitted_.intercept_) - coef @ self.offset_)
