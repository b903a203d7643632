"""A generative head that also learns from unlabelled rows."""

from typing import Self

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
_TRUST_IN_SHARES = 0.8  # 1 would force the labels' class shares on the pool, and 0 ignore them.
_POOL_ROW_WORTH = 0.15  # In labels.
_POOL_COVARIANCE_WORTH = 400  # In labels.
_EXPLAINED = 0.7  # The part of the class means' spread that is taken out of the pool's covariance.
_USUAL_SPREAD = 3.6  # Of the logits, times ln K, for when there is no label to hold out.


class SemiSupervised(CalibratedHead):
    """Classes with one covariance, whose means are refined on the pool by a few rounds of soft assignment.

    Rows are assigned by their coordinates smoothed over the pool's neighbour graph. The pool's class shares are
    estimated along the way: they are drawn toward those of the labels, and not held to them.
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

        def fit(rows: Integers) -> tuple[Floats, Floats]:
            directions = _directions(pool, coordinates[rows], smoothed[rows], codes[rows], len(self.classes_))
            weights = directions @ pool.basis.T
            return weights, -weights @ pool.mean

        return cross_fitted(fit, inputs, held_out)


def _directions(pool: Pool, coordinates: Floats, smoothed: Floats, codes: Integers, class_count: int) -> Floats:
    """A row of weights per class, on the pool's coordinates."""
    counts = np.bincount(codes)
    means, _ = class_moments(coordinates, codes, class_count)
    residuals = coordinates - means[codes]
    total = np.diag(pool.variances)
    within = (residuals.T @ residuals + _POOL_COVARIANCE_WORTH * total) / (
        len(codes) - class_count + _POOL_COVARIANCE_WORTH
    )
    # The class means fill about the first K directions, which whitening must not flatten.
    floor = pool.variances[min(2 * class_count, len(total) - 1)] or 1
    whiten = _whitener(within, floor).astype(pool.smoothed.dtype)

    points = unit_rows(pool.smoothed @ whiten)
    anchors = class_moments(unit_rows(smoothed @ whiten), codes, class_count)[0]
    centres = anchors
    for _ in range(_ROUNDS):
        assigned = _assign(_SHARPNESS * points @ unit_rows(centres.astype(points.dtype)).T, counts / len(codes))
        centres = counts[:, None] * anchors + _POOL_ROW_WORTH * (assigned.T @ points)

    mass = assigned.sum(axis=0)[:, None]
    sums = assigned.T @ pool.coordinates
    between = sums.T @ (sums / np.maximum(mass, 1e-12)) / len(assigned)
    whiten = _whitener((1 - _EXPLAINED) * within + _EXPLAINED * (total - between), floor)
    directions = unit_rows((counts[:, None] * means + _POOL_ROW_WORTH * sums) @ whiten) @ whiten.T
    spread = np.sqrt(np.mean(directions**2 @ pool.variances))
    return np.asarray(directions * (_USUAL_SPREAD / np.log(max(class_count, 5)) / (spread or 1)))


def _whitener(covariance: Floats, floor: float) -> Floats:
    identity = np.eye(len(covariance))
    factor = np.linalg.cholesky(covariance + (floor + 1e-6 * covariance.trace()) * identity)
    return np.asarray(solve_triangular(factor, identity, lower=True, check_finite=False).T)


def _assign(logits: Floats, shares: Floats) -> Floats:
    """Soft labels, by Sinkhorn's scaling with the class totals only drawn toward `shares`; doubtful rows count less."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    boosts = np.ones(len(shares), odds.dtype)
    for _ in range(_BALANCING_STEPS):
        boosts = ((shares * len(odds) / ((1 / (odds @ boosts)) @ odds)) ** _TRUST_IN_SHARES).astype(odds.dtype)
    odds *= boosts
    odds /= odds.sum(axis=1, keepdims=True)
    return np.asarray(odds * odds.max(axis=1, keepdims=True))
