"""A generative head that also learns from unlabelled rows."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from sklearn.utils import check_array, column_or_1d

from libnbl.arrays import Array, Floats, Integers, on_host
from libnbl.blocks.rows import Matrix, subset
from libnbl.errors import InputError, some
from libnbl.heads.calibrated import CalibratedHead, Member, cross_fitted
from libnbl.heads.calibration import HeldOut
from libnbl.heads.labels import Labels, checked_sample_weight, is_unlabelled, without_objects
from libnbl.heads.moments import class_moments, scatter
from libnbl.heads.pool import MOST_ROWS, Pool
from libnbl.heads.tag_labels import tag_flags
from libnbl.heads.transform import unit_rows

_ANCHOR_ROWS = 10_000  # Shared out over the classes, once the labelled rows are more than a pool takes.
_ROUNDS, _BALANCING_STEPS = 3, 10
_SHARPNESS = 20  # Logits per unit of cosine, when the pool's rows are assigned.
_BALANCING_EXPONENT = 0.8  # 1 would force the labels' class shares on the pool.
_POOL_ROW_WEIGHT = 0.15  # A labelled row weighs 1.
_POOL_COVARIANCE_WEIGHT = 400  # In labelled rows.
_EXPLAINED = 0.7  # The part of the class means' spread that is taken out of the pool's covariance.
_USUAL_SPREAD = 3.6  # Of the logits, times ln K, for when there is no label to hold out.


class SemiSupervised(CalibratedHead):
    """Classes with one covariance, whose means are refined on the pool by a few rounds of soft assignment.

    Rows are assigned by their coordinates smoothed over the pool's neighbour graph. That is done twice: with the
    pool's class shares drawn toward those of the labels, and with them free. The assignment that cuts fewer of
    the graph's links is kept. Rows are centred and normalised, and the probabilities are calibrated on inner folds.

    Parameters
    ----------
    class_weight : None, "balanced" or dict
        A weight for each class's rows. With "balanced" all classes count the same, so the head decides for the least
        balanced error.

    Attributes
    ----------
    classes_ : array of shape (classes,)
        The sorted labels.
    coef_ : array of shape (classes, features), or (1, features) for two classes
        The weights.
    intercept_ : array of shape (classes,), or (1,) for two classes
        The intercepts.
    pool_shares_ : array of shape (classes,)
        The share of the pool that was assigned to each class.
    transform_ : InputTransform
        The centring and normalising that a row gets before `coef_` acts on it.

    Examples
    --------
    >>> from libnbl import SemiSupervised
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], [0, -1, -1, 1, -1, -1]  # Two labels and a pool.
    >>> head = SemiSupervised().fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    [0, 1]
    >>> head.pool_shares_.tolist()
    [0.5, 0.5]
    """

    uses_pool = True
    holds_all_scores = True
    cost = 3.0

    def fit(  # type: ignore[override]  # `pool` is the third argument, and `sample_weight` is given by name.
        self, X: ArrayLike, y: ArrayLike, pool: ArrayLike | Pool | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit on `X`, (rows, features). Rows whose label is -1 are unlabelled, unless the labels are just -1 and 1.

        `pool` is more unlabelled rows, whose columns are matched to those of `X` by name if both have names. It may
        also be a `Pool` prepared once for many fits, which should include the labelled rows of `X`.
        """
        if tag_flags(y) is not None:
            return super().fit(X, y, sample_weight)
        features, given = self._validate(X, y)
        unlabelled, given, sample_weight = _split_labels(given, sample_weight)
        others = features[unlabelled]
        features, labels = self._prepare(features[~unlabelled] if len(others) else features, given, sample_weight)
        if not isinstance(pool, Pool):
            pool = Pool.of(features, others, others[:0] if pool is None else in_columns_of(X, features, pool))
        elif len(others):
            pool = pool.with_rows(others)
        self.check_size(len(pool.coordinates), features.shape[1], labels.class_count)
        return self._keep(*self._calibrated(pool.transform, features, labels, partial(self._member_with, pool)))

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        return self._fit_scaled(self.fit, subset(features, rows), labels[rows], pool=pool)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the rows that have a label."""
        from sklearn.metrics import accuracy_score  # It loads scipy.stats, which a study has no need of.

        predicted = self.predict(X)
        if self.is_multilabel_:
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        unlabelled, given, sample_weight = _split_labels(column_or_1d(on_host(y)), sample_weight, self.classes_)
        return float(accuracy_score(given, predicted[~unlabelled], sample_weight=sample_weight))

    def _member_with(self, pool: Pool, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        coordinates, anchored = pool.project(inputs), _anchor_rows(labels, held_out)
        smoothed, class_count = pool.smooth(coordinates[anchored]), labels.class_count

        def refine(rows: Integers, *ways: bool) -> list[_Model]:
            is_used, taken = np.isin(anchored, rows), labels.take(rows)
            anchors = smoothed[is_used], labels.take(anchored[is_used])
            moments = _moments(subset(coordinates, rows), taken)
            return [_refine(pool, taken, *moments, *anchors, is_free) for is_free in ways]

        both = refine(np.arange(len(inputs)), False, True)
        best = min(both, key=lambda each: pool.normalised_cut(each.classes, class_count))
        self.pool_shares_ = np.bincount(best.classes, minlength=class_count) / len(best.classes)

        def fit(rows: Integers) -> tuple[Floats, Floats]:
            found = best if len(rows) == len(inputs) else refine(rows, best.is_free)[0]
            weights = found.directions @ pool.basis.T
            return weights, -weights @ pool.mean - found.directions @ found.origin

        return cross_fitted(fit, inputs, held_out)


def _split_labels(
    y: Array, sample_weight: ArrayLike | None, classes: Array | None = None
) -> tuple[Array, Array, Floats | None]:
    """Return which rows are unlabelled, and the labels and weights of the others."""
    unlabelled, weights = is_unlabelled(y, classes), checked_sample_weight(sample_weight, len(y))
    if not unlabelled.any():
        return unlabelled, y, weights
    if unlabelled.all():
        raise InputError("every label is -1, which marks an unlabelled row; label some rows of each class")
    return unlabelled, without_objects(y[~unlabelled]), None if weights is None else weights[~unlabelled]


def in_columns_of(X: Any, features: Floats, pool: Any) -> Floats:
    """Return the rows of `pool` as an array with the columns and type of `features`, which were read from `X`."""
    ours, theirs = (list(getattr(each, "column_names", getattr(each, "columns", []))) for each in (X, pool))
    is_reordered = ours and theirs and ours != theirs
    if is_reordered and (differing := sorted(set(ours) ^ set(theirs), key=str)):
        raise InputError(f"X and the pool must have the same columns, but only one has {some(differing)}")
    if is_reordered and not len(ours) == len(set(ours)) == len(theirs):
        raise InputError("X and the pool repeat a column's name, so their columns must be in the same order")
    rows: Floats = check_array(on_host(pool), dtype=features.dtype, ensure_min_samples=0)
    if rows.shape[1] != features.shape[1]:
        raise InputError(f"X has {features.shape[1]} features and the pool has {rows.shape[1]}")
    positions = {name: position for position, name in enumerate(theirs)}
    return rows[:, [positions[name] for name in ours]] if is_reordered else rows


class _Model(NamedTuple):
    """Class k scores `directions[k] @ (coordinates - origin)`. `classes` has one for each row of the pool."""

    directions: Floats
    origin: Floats
    classes: Integers
    is_free: bool


def _anchor_rows(labels: Labels, held_out: HeldOut) -> Integers:
    """Choose the labelled rows whose neighbours in the pool are searched for: all, or a seeded sample of each class.

    The search is by far the largest cost for each row, and only the class means of its results are used.
    """
    codes = labels.codes
    if len(codes) <= MOST_ROWS:
        return np.arange(len(codes))
    shuffled = np.random.default_rng(0).permutation(len(codes))
    by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
    ranks = np.arange(len(codes)) - codes[by_class].searchsorted(codes[by_class])
    in_each_fold = (rows[np.unique(codes[rows], return_index=True)[1]] for rows, _ in held_out.folds)
    return np.unique(np.concatenate([by_class[ranks < 10 + _ANCHOR_ROWS // labels.class_count], *in_each_fold]))


def _moments(coordinates: Matrix, labels: Labels) -> tuple[Floats, Floats]:
    """Return the class means and the scatter around them. Weights count only within a class."""
    means, _ = class_moments(coordinates, labels)
    by_class = np.bincount(labels.codes) / labels.totals
    scales = None if labels.weights is None else np.sqrt(labels.weights * by_class[labels.codes])
    return means, scatter(coordinates, means.astype(coordinates.dtype), labels.codes, scales)


def _refine(
    pool: Pool, labels: Labels, means: Floats, scattered: Floats, smoothed: Floats, of_smoothed: Labels, is_free: bool
) -> _Model:
    """Refine the labelled rows' class `means` on the pool, as docs/semi.md derives.

    `scattered` is their scatter, and `smoothed` has the smoothed coordinates of some of them. With free shares, angles
    are measured from the middle of the classes, since the pool's mean may lie inside one.
    """
    codes, counts = labels.codes, np.bincount(labels.codes)  # The pool resembles the rows, whatever their weights.
    total = np.diag(pool.variances)
    within = (scattered + _POOL_COVARIANCE_WEIGHT * total) / (len(codes) - len(counts) + _POOL_COVARIANCE_WEIGHT)
    # The class means fill about the first K directions, which whitening must not flatten.
    floor = pool.variances[min(2 * len(counts), len(total) - 1)] or 1
    whiten = _whitener(within, floor).astype(pool.smoothed.dtype)

    def with_pool(of_labels: Floats, assigned: Floats, sums: Floats) -> Floats:
        totals = counts + _POOL_ROW_WEIGHT * assigned.sum(axis=0)
        return np.asarray((counts[:, None] * of_labels + _POOL_ROW_WEIGHT * sums) / totals[:, None])

    points = pool.smoothed @ whiten
    squares = np.vecdot(points, points)
    centres = anchors = class_moments(smoothed @ whiten, of_smoothed)[0]
    for _ in range(_ROUNDS):
        origin: Floats = (is_free * centres.mean(axis=0)).astype(points.dtype)
        towards = unit_rows(centres.astype(points.dtype) - origin)
        lengths = np.sqrt(np.maximum(squares - 2 * (points @ origin) + origin @ origin, 1e-12))
        logits = (points @ towards.T - towards @ origin) * (_SHARPNESS / lengths[:, None])
        assigned = _assign(logits, None if is_free else counts / len(codes))
        centres = with_pool(anchors, assigned, assigned.T @ points)

    sums = assigned.T @ pool.coordinates
    between = sums.T @ (sums / np.maximum(assigned.sum(axis=0), 1e-12)[:, None]) / len(assigned)
    # The variances leave out rows that joined the pool later. Without those, the difference below can be negative.
    joined = pool.coordinates[pool.links.shape[0] :]
    moments = total + (joined.T @ joined - len(joined) * total) / len(assigned)
    whiten = _whitener((1 - _EXPLAINED) * within + _EXPLAINED * (moments - between), floor)
    means = with_pool(means, assigned, sums)
    # The pool's mean is at zero. Weights move it as they move the class shares.
    origin = means.mean(axis=0) if is_free else (labels.shares - counts / len(codes)) @ means
    directions = unit_rows((means - origin) @ whiten) @ whiten.T
    spread = np.sqrt(np.mean(directions**2 @ pool.variances))
    directions *= _USUAL_SPREAD / np.log(max(len(counts), 5)) / (spread or 1)
    return _Model(directions, origin, assigned.argmax(axis=1), is_free)


def _whitener(covariance: Floats, floor: float) -> Floats:
    """Return the matrix that whitens rows with this covariance, once `floor` is added to its variances."""
    identity = np.eye(len(covariance))
    factor = np.linalg.cholesky(covariance + (floor + 1e-6 * covariance.trace()) * identity)
    return np.asarray(solve_triangular(factor, identity, lower=True, check_finite=False).T)


def _assign(logits: Floats, shares: Floats | None) -> Floats:
    """Return soft labels, (rows, classes), each row scaled by its largest probability so that unsure rows count less.

    Sinkhorn's scaling first draws the class totals toward `shares`, if they are given.
    """
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    if shares is not None:
        boosts = np.ones(len(shares), odds.dtype)
        for _ in range(_BALANCING_STEPS):
            boosts = ((shares * len(odds) / ((1 / (odds @ boosts)) @ odds)) ** _BALANCING_EXPONENT).astype(odds.dtype)
        odds *= boosts
    odds /= odds.sum(axis=1, keepdims=True)
    return np.asarray(odds * odds.max(axis=1, keepdims=True))
