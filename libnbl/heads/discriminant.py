"""Linear discriminant analysis with a shrunken covariance."""

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import Matrix, column_means, mapped, mean_squared_length, subset
from libnbl.heads.calibrated import CalibratedHead, Member, cross_fitted, each_on_cosine_scale, on_cosine_scale
from libnbl.heads.calibration import HeldOut
from libnbl.heads.labels import Labels
from libnbl.heads.moments import class_moments, residuals, scatter, tag_moments
from libnbl.heads.tag_labels import TagLabels


class ShrinkageLDA(CalibratedHead):
    """Gaussian classes with one covariance: the pooled one, shrunk toward its mean variance by n / (n + m - K).

    There are m rows, n features and K classes. Rows are centred and normalised, and the probabilities are calibrated
    on inner folds of the labels.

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
    >>> from libnbl import ShrinkageLDA
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], ["cat", "cat", "cat", "dog", "dog", "dog"]
    >>> head = ShrinkageLDA().fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    ['cat', 'dog']
    """

    takes_tags = True
    cost = 2.0

    def _member(self, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        return discriminant_member(inputs, labels, held_out)

    def _tag_member(self, inputs: Floats, labels: TagLabels, held_out: HeldOut) -> Member:
        return tag_discriminant_member(inputs, labels, held_out)


def discriminant_member(inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
    def fit(rows: Integers) -> tuple[Floats, Floats]:
        return on_cosine_scale(*_discriminant(subset(inputs, rows), labels.take(rows)), inputs)

    return cross_fitted(fit, inputs, held_out)


def tag_discriminant_member(inputs: Floats, labels: TagLabels, held_out: HeldOut) -> Member:
    """A tag's pooled scatter is the total scatter less a term along the difference of its two means.

    Both so give the same direction, by Sherman and Morrison, and one factorisation serves every tag.
    """

    def fit(rows: Integers) -> tuple[Floats, Floats]:
        taken = subset(inputs, rows)
        means, centre = tag_moments(taken, labels.take(rows))[0], column_means(taken).astype(taken.dtype)
        ridge = mean_squared_length(mapped(taken, lambda block: block - centre)) * len(rows) / (len(rows) - 1)
        around = centre[None], np.zeros(len(rows), int), None
        weights = _ridge_solve(taken, around, means[:, 1] - means[:, 0], ridge or 1.0)
        return each_on_cosine_scale(weights, -np.vecdot(weights, means.mean(axis=1)), inputs)

    return cross_fitted(fit, inputs, held_out)


def _discriminant(rows: Matrix, labels: Labels) -> tuple[Floats, Floats]:
    """Return the weights and offsets for the covariance R'R + ridge I, where R is the rows less their class means."""
    means, variances = class_moments(rows, labels)
    weights = means
    if variances.any():
        scales = None if labels.weights is None else np.sqrt(labels.weights / labels.weights.mean())
        # (1 - s) R'R + s (trace / n) I with s = n / (n + m - K), divided by 1 - s.
        ridge = len(rows) * float(variances.sum()) / (len(rows) - len(means))
        weights = _ridge_solve(rows, (means.astype(rows.dtype), labels.codes, scales), means, ridge)
    return weights, -np.vecdot(weights, means) / 2


def _ridge_solve(
    features: Matrix, around: tuple[Floats, Integers, Floats | None], vectors: Floats, ridge: float
) -> Floats:
    """Multiply each of the `vectors` by the inverse of R'R + ridge I, up to a common factor.

    `around` has the centres, codes and scales that make R the `residuals` of the features.
    """
    count, width = features.shape
    if count < width:  # In the span of the rows, by Woodbury's identity.
        rows = residuals(around[0], features[:], *around[1:])
        shares = np.linalg.solve(rows @ rows.T + ridge * np.eye(count), rows @ vectors.T.astype(rows.dtype))
        return vectors - shares.T.astype(rows.dtype) @ rows
    return np.linalg.solve(scatter(features, *around) + ridge * np.eye(width), vectors.T).T
