"""Notices labels that are no random sample of the unlabelled rows, whose error says nothing about new data.

Each scored row's held-out margin is ranked among the margins that the same fold's head gives the pool. In a random
sample the mean rank is one half. Two harmless differences are set aside: unfamiliar rows are left out on both sides,
and the difference must remain when the pool is reweighted to the labels' class shares.
"""

from typing import Literal

import numpy as np
from scipy.special import stdtr

from libnbl.arrays import Floats, Integers
from libnbl.curves.acceptance import correlation_within, effective_rows
from libnbl.curves.cross_prediction import CrossPrediction

# The scored rows are harder than the pool, or easier, or most of the pool is unlike them.
Bias = Literal["harder", "easier", "unlike"]

LEAST_POOL_ROWS = 50
_MOST_POOL_ROWS, _MOST_SCORED_ROWS, _LEAST_SCORED_ROWS = 1000, 2000, 10
_MOST_POOL_SCORES = 1 << 22
_MOST_UNFAMILIAR = 0.6
_SIGNIFICANCE = 0.002
# Mean ranks between these do no harm. Foreign rows that pass for familiar raise the rank, so there is more room above.
_FAIR_RANKS, _FAIR_RANKS_IF_GIVEN = (0.46, 0.65), (0.40, 0.75)
_STEPS = 20


def selection_bias(held_out: CrossPrediction, *, is_test_given: bool = False) -> Bias | None:
    """Say how the scored rows differ from the pool, or None if they do not or there are too few rows to tell.

    A given test part says what new data is like. The pool may then come from elsewhere, or have lost its hardest rows
    to the training part, so only a larger difference counts.
    """
    design, evaluation = held_out.design, held_out.evaluation
    # Rows are in the order of their content's digests, so the first ones are a random sample.
    pool = design.unlabelled[~np.isin(design.whole_units[design.unlabelled], design.whole_units[design.labelled])]
    pool = pool[: np.clip(_MOST_POOL_SCORES // len(held_out.target.classes), LEAST_POOL_ROWS, _MOST_POOL_ROWS)]
    if len(pool) < LEAST_POOL_ROWS or not design.is_random.all():
        return None
    familiarity = evaluation.familiarity
    is_familiar = {fold: ~each.is_unfamiliar(evaluation.features[pool]) for fold, each in familiarity.by_fold.items()}
    if not is_test_given and 1 - np.mean(list(is_familiar.values())) > _MOST_UNFAMILIAR:
        return "unlike"

    scored = design.scored[:_MOST_SCORED_ROWS]
    scored = scored[~familiarity.is_unfamiliar[scored] & held_out.is_class_known[scored]]
    if len(scored) < _LEAST_SCORED_ROWS:
        return None
    ranks, pool_sizes = np.empty((2, len(scored))), []
    for fold in np.unique(held_out.folds[scored]).tolist():
        is_in_fold, others = held_out.folds[scored] == fold, pool[is_familiar[fold]]
        if len(others) < _LEAST_SCORED_ROWS:
            return None
        own = np.concatenate([held_out.margins(block) for _, _, block in held_out.predict(fold, scored[is_in_fold])])
        scores = np.concatenate([block for _, _, block in held_out.predict(fold, others)])
        margins = held_out.margins(scores)
        weights = _to_class_shares(*held_out.strata(scores))
        ranks[:, is_in_fold] = [_ranks(own, margins, each) for each in (np.ones(len(others)), weights)]
        size = _independent_rows(_ranks(margins, margins, np.ones(len(others))), design.whole_units[others])
        pool_sizes.append([size, float(size * weights.mean() ** 2 / np.mean(weights**2))])

    # A rank is uniform, with variance 1 / 12. Few units make the variance itself uncertain, hence Student's t.
    means, units = ranks.mean(axis=1), design.whole_units[scored]
    errors = np.sqrt((1 / _independent_rows(ranks[0], units) + 1 / np.mean(pool_sizes, axis=0)) / 12)
    freedom = max(1, min(len(np.unique(units)), len(np.unique(design.whole_units[pool]))) - 1)
    below = stdtr(freedom, (means - 0.5) / errors)
    low, high = _FAIR_RANKS_IF_GIVEN if is_test_given else _FAIR_RANKS
    if means[0] < low and below.max() < _SIGNIFICANCE:
        return "harder"
    return "easier" if means[0] > high and 1 - below.min() < _SIGNIFICANCE else None


def _ranks(values: Floats, among: Floats, weights: Floats) -> Floats:
    """Give the weighted share of `among` that is below each value, with a tie counting half."""
    order = np.argsort(among)
    shares = np.append(0, np.cumsum(weights[order])) / weights.sum()
    return np.asarray(np.mean([shares[among[order].searchsorted(values, side)] for side in ("left", "right")], axis=0))


def _independent_rows(values: Floats, units: Integers) -> float:
    return effective_rows(units, correlation_within(values, units))


def _to_class_shares(probabilities: Floats, shares: Floats) -> Floats:
    """Weight the rows so that their classes have these `shares`, under which the probabilities were calibrated.

    EM finds each class's share of the rows, as a ratio r to `shares`. A row's weight is then 1 / sum_k p_k r_k.
    """
    rows, classes = probabilities.shape
    ratios = np.ones(classes)
    for _ in range(_STEPS):
        counts = ratios * (probabilities.T @ (1 / (probabilities @ ratios)))
        ratios = (counts / shares + classes) / (rows + classes)
    return np.asarray(1 / (probabilities @ ratios))
