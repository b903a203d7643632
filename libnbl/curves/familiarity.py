"""Tells rows that are unlike any training row, which a head's confidence cannot do."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from libnbl.arrays import Flags, Floats, Integers
from libnbl.blocks.rows import Matrix, Rows, each_row, subset
from libnbl.curves.design import Design
from libnbl.heads.transform import InputTransform, unit_rows

# One prototype for each class, within these limits.
_PROTOTYPES = (64, 256)
_MOST_ROWS, _ROWS_PER_BLOCK = 4096, 4096
_STEPS = 3
# The share of rows like the training rows that is called unfamiliar.
_FALSE_ALARMS = 0.02


@dataclass(frozen=True)
class Familiarity:
    """A row is unfamiliar if its squared distance to the nearest of the `prototypes` is above `limit`.

    A wide embedding is first scaled to unit length, and then `centre` and `spread` are None. A few measurements are
    standardised by those instead.
    """

    prototypes: Floats
    limit: float = np.inf
    centre: Floats | None = None
    spread: Floats | None = None

    def scaled(self, features: Floats) -> Floats:
        if self.centre is None or self.spread is None:
            return unit_rows(features.astype(np.float32))
        return np.asarray((features - self.centre) / self.spread, np.float32)

    def distances(self, features: Floats) -> Floats:
        blocks = (self.scaled(features[block]) for block in gen_batches(len(features), _ROWS_PER_BLOCK))
        return np.concatenate([_squared_distances(block, self.prototypes).min(axis=1) for block in blocks])

    def is_unfamiliar(self, features: Floats) -> Flags:
        return self.distances(features) > self.limit


class HeldOutFamiliarity:
    """Clusters the labelled rows by k-means, and takes the limit from each fold's distances to the others' means.

    `overall` is for new rows, `by_fold` has the prototypes without each fold, and `is_unfamiliar` is the held-out
    verdict on each labelled row.
    """

    def __init__(self, design: Design, features: Matrix) -> None:
        folds, codes = design.labelled_folds, design.target.codes
        rows = _classes_in_turn(codes)[:_MOST_ROWS]
        centre = spread = None
        if not InputTransform.centring(sample := features[rows]).normalise:
            centre, spread = sample.mean(axis=0, dtype=np.float64), sample.std(axis=0, dtype=np.float64)
            spread = np.where(np.ptp(sample, axis=0) > 0, spread, 1)
        sample = Familiarity(sample, np.inf, centre, spread).scaled(sample)
        prototypes = sample[: np.clip(len(design.target.classes), *_PROTOTYPES)]
        for _ in range(_STEPS):
            clusters = _squared_distances(sample, prototypes).argmin(axis=1)
            prototypes = _means(sample, clusters, spread is None)

        others, distances = {}, np.zeros(len(codes))
        for fold in np.unique(folds).tolist():
            is_kept = folds[rows] != fold
            others[fold] = _means(sample[is_kept], clusters[is_kept], spread is None) if is_kept.any() else prototypes
            held_out = np.flatnonzero(folds == fold)
            without = Familiarity(others[fold], np.inf, centre, spread)
            for part in gen_batches(len(held_out), len(held_out) if isinstance(features, Rows) else _ROWS_PER_BLOCK):
                distances[held_out[part]] = each_row(subset(features, held_out[part]), without.distances)
        # The margin covers rounding, for when every row lies on a prototype.
        limit = float(np.quantile(distances, 1 - _FALSE_ALARMS, method="higher")) + 1e-4
        self.overall = Familiarity(prototypes, limit, centre, spread)
        self.by_fold = {fold: Familiarity(means, limit, centre, spread) for fold, means in others.items()}
        self.is_unfamiliar = distances > limit


def _classes_in_turn(codes: Integers) -> Integers:
    """Order the rows at random, but with one row of each class first, so that a rare class gets a prototype."""
    shuffled = np.random.default_rng(0).permutation(len(codes))
    firsts = np.sort(np.unique(codes[shuffled], return_index=True)[1])
    return np.concatenate([shuffled[firsts], np.delete(shuffled, firsts)])


def _means(rows: Floats, clusters: Integers, to_unit_length: bool) -> Floats:
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    means = sparse.csr_array((1 / sizes[clusters], (clusters, np.arange(len(rows)))), dtype=np.float32) @ rows
    return unit_rows(means) if to_unit_length else np.asarray(means)


def _squared_distances(rows: Floats, prototypes: Floats) -> Floats:
    return np.asarray(np.vecdot(rows, rows)[:, None] - 2 * rows @ prototypes.T + np.vecdot(prototypes, prototypes))
