"""Every result that applies to one fitted head."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.utils import check_array

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import Matrix, Range, Rows, each_row, mapped, total
from libnbl.heads.chain_head import ChainHead
from libnbl.heads.labels import Labels
from libnbl.heads.linear import LinearHead
from libnbl.heads.logistic import LogisticRegression
from libnbl.heads.moments import class_moments
from libnbl.heads.naive_bayes import PAPER_VARIANCE_FLOOR, NaiveBayes, is_binary
from libnbl.theory import li_liu, zheng
from libnbl.theory.diagnostics import score_moments
from libnbl.theory.factor_graph import FactorGraph
from libnbl.theory.result import Result, require

BOUNDS_VERSION = 1
DELTA = 0.05
# A limit that is read off the data is rounded to this grid, and delta is divided over it.
_GRID = 2 ** (np.arange(-256, 256) / 4)
_MARGIN_QUANTILES = (0.05, 0.25, 0.5)
_MOST_CLASSES_FOR_PAIRS = 200  # zeta and alpha take K^3 time.
_EPSILON = 0.01


def head_bounds(
    head: LinearHead, X: Matrix, y: ArrayLike, lengths: ArrayLike | None = None, delta: float = DELTA
) -> list[Result]:
    """Compute the bounds for a head that was fitted on these independent rows or sequences, with no step before it.

    Each bound holds with probability 1 - delta. A head that scales rows to unit length is not linear, and has none.
    """
    features, labels = X if isinstance(X, Rows) else check_array(X, dtype=[np.float64, np.float32]), np.asarray(y)
    require(
        labels.shape == (len(features),) and bool(np.isin(labels, head.classes_).all()),
        "y has the head's classes, one a row",
    )
    codes = np.searchsorted(head.classes_, labels)
    results: list[Result] = []
    if linear := _linear_map(head, features):
        chain = (
            (head.start_ - head.start_.mean(), head.transitions_ - head.transitions_.mean())
            if isinstance(head, ChainHead)
            else ()
        )
        results += _margin_results(FactorGraph(features, codes, *linear, lengths, *chain), delta)
    if lengths is None and linear and not isinstance(head, ChainHead):
        results.append(_logistic_risk(features, codes, *linear, delta))
    if lengths is None and type(head) is LogisticRegression:
        results.append(zheng.logistic_rate(features.shape[1], len(head.classes_), _EPSILON))
    if lengths is None and type(head) is NaiveBayes:
        results += _naive_bayes_results(head, features, codes, delta)
    return results


def _linear_map(head: LinearHead, features: Matrix) -> tuple[Floats, Floats] | None:
    """Give the head's weights and intercepts on the raw features, or None if it is not linear in them.

    The features must be raw because a scaler depends on the data. Taking out the classes' mean changes no margin.
    """
    transform = head.input_transform()
    weights, intercepts = head.coef_.astype(np.float64), head.intercept_.astype(np.float64)
    if transform.normalise:
        return None
    if transform.centre is not None:
        intercepts = intercepts - weights @ transform.centre
    if transform.thresholds is not None:
        if not is_binary(features):
            return None
        at_zero, at_one = transform(np.array([[0.0], [1.0]]))
        weights, intercepts = weights * (at_one - at_zero), intercepts + weights @ at_zero
    if len(weights) == 1:
        weights, intercepts = np.vstack([np.zeros_like(weights), weights]), np.append(0, intercepts)
    return weights - weights.mean(axis=0), intercepts - intercepts.mean()


def _on_grid(value: float) -> float:
    require(value <= _GRID[-1], f"norms are below {_GRID[-1]:.0e}")
    return float(_GRID[np.searchsorted(_GRID, value)])


def _margin_results(graph: FactorGraph, delta: float) -> Iterator[Result]:
    """Yield the margin bounds. Only Lambda / rho matters, so Lambda is scaled to 1 and rho is taken from the grid."""
    margins = graph.margins()
    if not margins.any():
        return
    summary = graph.summary()
    norm, summary = summary.Lambda, replace(summary, Lambda=1)
    delta /= len(_GRID)
    rhos = sorted(set(map(_on_grid, np.quantile(np.abs(margins[margins != 0]) / norm, _MARGIN_QUANTILES))))
    losses = {rho: float(graph.losses(rho * norm).mean()) for rho in rhos}
    for bound in (li_liu.cortes_bound, li_liu.lipschitz_bound):
        yield min((bound(summary, loss, rho, delta) for rho, loss in losses.items()), key=lambda result: result.value)
    rho = rhos[-1]
    yield li_liu.log_covering_number(summary, rho)
    yield li_liu.smooth_rate(summary, margins / norm, rho, delta)
    yield li_liu.capacity_rate(summary, 1 / rho)
    yield li_liu.excess_risk_rate(summary, 1 / rho)


def _logistic_risk(features: Matrix, codes: Integers, weights: Floats, intercepts: Floats, delta: float) -> Result:
    def losses(rows: Floats, own: Integers) -> Floats:
        return np.asarray(-log_softmax(rows @ weights.T + intercepts, axis=1)[np.arange(len(own)), own])

    loss, lengths = each_row(features, losses, codes).mean(), partial(np.linalg.norm, axis=1)
    W, B, X = (_on_grid(each_row(rows, lengths).max()) for rows in (weights, intercepts[:, None], features))
    return zheng.logistic_risk(float(loss), len(codes), len(weights), W, B, X, delta / len(_GRID) ** 3)


def _naive_bayes_results(head: NaiveBayes, features: Matrix, codes: Integers, delta: float) -> Iterator[Result]:
    """Yield the results for naive Bayes on the features that vary, scaled to [0, 1]. G is taken at half of zeta."""
    inputs, binary = head.input_transform()(features), head.thresholds_ is not None
    found = total(inputs, Range.of_columns)
    ranges = found.high - found.low
    if not (n := int(np.count_nonzero(ranges))):
        return
    yield zheng.naive_bayes_rate(n)
    if len(head.classes_) > _MOST_CLASSES_FOR_PAIRS:
        return
    means, variances = class_moments(
        mapped(inputs, lambda rows: rows[:, ranges > 0] / ranges[ranges > 0]), Labels(codes)
    )
    least = np.minimum(means, 1 - means).min() if binary else variances.min()
    rho0 = float(np.clip(min(least, head.class_prior_.min()), PAPER_VARIANCE_FLOOR, np.nextafter(0.5, 0)))
    joint = each_row(features, head.scorer().scores)
    yield zheng.naive_bayes_excess(joint, n, len(codes), rho0, delta, binary=binary)
    zeta, alpha = math.inf, 0.0
    for k in np.unique(codes):
        centres, spread = score_moments(joint[codes == k])
        zeta, alpha = min(zeta, float(np.diff(np.sort(centres)).min()) / n), max(alpha, float(spread.max()) / n)
    if zeta**2 > 0:
        yield zheng.margin_mass(joint, n, zeta / 2)
        yield zheng.chebyshev_mass(n, zeta / 2, zeta, alpha)
        yield zheng.hoeffding_mass(n, zeta / 2, zeta, rho0, binary=binary)
