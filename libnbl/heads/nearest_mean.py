"""The nearest class mean."""

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import subset
from libnbl.heads.calibrated import CalibratedHead, Member, cross_fitted, each_on_cosine_scale, on_cosine_scale
from libnbl.heads.calibration import HeldOut
from libnbl.heads.labels import Labels
from libnbl.heads.moments import class_moments, tag_moments
from libnbl.heads.tag_labels import TagLabels


class NearestMean(CalibratedHead):
    """Scores a class by minus half the squared distance to its mean.

    Rows are centred and normalised, and the probabilities are calibrated on inner folds of the labels.

    Parameters
    ----------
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
    transform_ : InputTransform
        The centring and normalising that a row gets before `coef_` acts on it.

    Examples
    --------
    >>> from libnbl import NearestMean
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], ["cat", "cat", "cat", "dog", "dog", "dog"]
    >>> head = NearestMean().fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    ['cat', 'dog']
    """

    takes_tags = True
    cost = 0.2

    def _member(self, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        def fit(rows: Integers) -> tuple[Floats, Floats]:
            means, _ = class_moments(inputs, labels.take(rows), rows)
            return on_cosine_scale(means, -np.vecdot(means, means) / 2, inputs)

        return cross_fitted(fit, inputs, held_out)

    def _tag_member(self, inputs: Floats, labels: TagLabels, held_out: HeldOut) -> Member:
        def fit(rows: Integers) -> tuple[Floats, Floats]:
            means = tag_moments(subset(inputs, rows), labels.take(rows))[0]
            weights = means[:, 1] - means[:, 0]
            return each_on_cosine_scale(weights, -np.vecdot(weights, means.mean(axis=1)), inputs)

        return cross_fitted(fit, inputs, held_out)
