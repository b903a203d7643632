"""A generative head that also learns from unlabelled rows."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from sklearn.utils import check_array

from libnbl.arrays import Floats, Integers
from libnbl.errors import InputError
from libnbl.heads.calibrated import CalibratedHead, Member, cross_fitted
from libnbl.heads.calibration import HeldOut
from libnbl.heads.naive_bayes import class_moments
from libnbl.heads.pool import Pool
from libnbl.heads.transform import unit_rows

_ROUNDS, _BALANCING_STEPS = 3, 10
_SHARPNESS = 20  # Logits per unit of cosine, when the pool's rows are assigned.
_TRUST_IN_SHARES = 0.8  # 1 would force the labels' class shares on the pool.
_POOL_ROW_WORTH = 0.15  # In labels.
_POOL_COVARIANCE_WORTH = 400  # In labels.
_EXPLAINED = 0.7  # The part of the class means' spread that is taken out of the pool's covariance.
_USUAL_SPREAD = 3.6  # Of the logits, times ln K, for when there is no label to hold out.


class SemiSupervised(CalibratedHead):
    """Classes with one covariance, whose means are refined on the pool by a few rounds of soft assignment.

    Rows are assigned by their coordinates smoothed over the pool's neighbour graph. That is done twice: with the
    pool's class shares drawn toward those of the labels, and with them free. The assignment that cuts fewer of
    the graph's links is kept, and `pool_shares_` has its shares.
    """

    uses_pool = True
    cost = 3.0

    def fit(self, X: ArrayLike, y: ArrayLike, pool: ArrayLike | Pool | None = None) -> Self:
        """`pool` is unlabelled rows, or a `Pool` prepared once for many fits, which should include the rows of X."""
        features, codes = self._read(X, y)
        if not isinstance(pool, Pool):
            unlabelled = features[:0] if pool is None else check_array(pool, dtype=features.dtype, ensure_min_samples=0)
            if unlabelled.shape[1] != features.shape[1]:
                raise InputError(f"X has {features.shape[1]} features and the pool has {unlabelled.shape[1]}")
            pool = Pool.of(features, unlabelled)
        self.transform_ = pool.transform
        held_out = HeldOut(codes)
        member = self._member_with(pool, self.transform_(features), codes, held_out)
        return self._keep(member.weights, member.offsets + held_out.log_shares)

    def _member_with(self, pool: Pool, inputs: Floats, codes: Integers, held_out: HeldOut) -> Member:
        coordinates, smoothed = pool.place(inputs)

        def guess(rows: Integers, is_free: bool) -> _Guess:
            return _guess(pool, coordinates[rows], smoothed[rows], codes[rows], is_free)

        everything, class_count = np.arange(len(codes)), len(self.classes_)
        best = min(
            (guess(everything, is_free) for is_free in (False, True)),
            key=lambda each: pool.cut(each.classes, class_count),
        )
        self.pool_shares_ = np.bincount(best.classes, minlength=class_count) / len(best.classes)

        def fit(rows: Integers) -> tuple[Floats, Floats]:
            found = best if len(rows) == len(codes) else guess(rows, best.is_free)
            weights = found.directions @ pool.basis.T
            return weights, -weights @ pool.mean - found.directions @ found.origin

        return cross_fitted(fit, inputs, held_out)


class _Guess(NamedTuple):
    """Class k scores `directions[k] @ (coordinates - origin)`. `classes` has one for each row of the pool."""

    directions: Floats
    origin: Floats
    classes: Integers
    is_free: bool


def _guess(pool: Pool, coordinates: Floats, smoothed: Floats, codes: Integers, is_free: bool) -> _Guess:
    """With free shares, angles are measured from the middle of the classes: the pool's mean may lie inside one."""
    counts = np.bincount(codes)
    means, _ = class_moments(coordinates, codes, len(counts))
    residuals = coordinates - means[codes]
    total = np.diag(pool.variances)
    within = (residuals.T @ residuals + _POOL_COVARIANCE_WORTH * total) / (
        len(codes) - len(counts) + _POOL_COVARIANCE_WORTH
    )
    # The class means fill about the first K directions, which whitening must not flatten.
    floor = pool.variances[min(2 * len(counts), len(total) - 1)] or 1
    whiten = _whitener(within, floor).astype(pool.smoothed.dtype)

    def with_pool(of_labels: Floats, assigned: Floats, sums: Floats) -> Floats:
        worth = counts + _POOL_ROW_WORTH * assigned.sum(axis=0)
        return np.asarray((counts[:, None] * of_labels + _POOL_ROW_WORTH * sums) / worth[:, None])

    points = pool.smoothed @ whiten
    squares = np.vecdot(points, points)
    centres = anchors = class_moments(smoothed @ whiten, codes, len(counts))[0]
    for _ in range(_ROUNDS):
        origin = (is_free * centres.mean(axis=0)).astype(points.dtype)
        towards = unit_rows(centres.astype(points.dtype) - origin)
        lengths = np.sqrt(np.maximum(squares - 2 * (points @ origin) + origin @ origin, 1e-12))
        logits = (points @ towards.T - towards @ origin) * (_SHARPNESS / lengths[:, None])
        assigned = _assign(logits, None if is_free else counts / len(codes))
        centres = with_pool(anchors, assigned, assigned.T @ points)

    sums = assigned.T @ pool.coordinates
    between = sums.T @ (sums / np.maximum(assigned.sum(axis=0), 1e-12)[:, None]) / len(assigned)
    whiten = _whitener((1 - _EXPLAINED) * within + _EXPLAINED * (total - between), floor)
    means = with_pool(means, assigned, sums)
    origin = is_free * means.mean(axis=0)
    directions = unit_rows((means - origin) @ whiten) @ whiten.T
    spread = np.sqrt(np.mean(directions**2 @ pool.variances))
    directions *= _USUAL_SPREAD / np.log(max(len(counts), 5)) / (spread or 1)
    return _Guess(directions, origin, assigned.argmax(axis=1), is_free)


def _whitener(covariance: Floats, floor: float) -> Floats:
    identity = np.eye(len(covariance))
    factor = np.linalg.cholesky(covariance + (floor + 1e-6 * covariance.trace()) * identity)
    return np.asarray(solve_triangular(factor, identity, lower=True, check_finite=False).T)


def _assign(logits: Floats, shares: Floats | None) -> Floats:
    """Soft labels, with the class totals drawn toward any `shares` by Sinkhorn's scaling; doubtful rows count less."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    if shares is not None:
        boosts = np.ones(len(shares), odds.dtype)
        for _ in range(_BALANCING_STEPS):
            boosts = ((shares * len(odds) / ((1 / (odds @ boosts)) @ odds)) ** _TRUST_IN_SHARES).astype(odds.dtype)
        odds *= boosts
    odds /= odds.sum(axis=1, keepdims=True)
    return np.asarray(odds * odds.max(axis=1, keepdims=True))
