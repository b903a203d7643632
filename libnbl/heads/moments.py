"""Class means, pooled variances and scatter matrices, each in one pass over the rows."""

from functools import partial

import numpy as np
from sklearn.utils import gen_batches

from libnbl.arrays import Flags, Floats, Integers
from libnbl.blocks.rows import Matrix, Range, subset, total
from libnbl.blocks.team import added
from libnbl.heads.labels import Labels
from libnbl.heads.tag_labels import TagLabels

_CACHED_VALUES = 1 << 17
_SCATTERED_ROWS = 8192


def class_moments(features: Matrix, labels: Labels, rows: Integers | None = None) -> tuple[Floats, Floats]:
    """Return the class means, (classes, features), and each feature's mean squared distance from its class's mean.

    `labels` are those of `rows`, by default all rows.
    """
    return moments_and_range(features, labels, rows, with_range=False)[:2]


def moments_and_range(
    features: Matrix, labels: Labels, rows: Integers | None, *, with_range: bool
) -> tuple[Floats, Floats, Range]:
    """Return `class_moments` and, from the same pass, each feature's range. Without `with_range` that is empty."""
    if rows is not None and not isinstance(features, np.ndarray):  # An array's rows are read without a copy of all.
        features, rows = subset(features, rows), None
    # Measured from a row of the class, a constant feature has exactly zero variance, and none cancels.
    firsts, totals = np.unique(labels.codes, return_index=True)[1], labels.totals[:, None]
    anchors = features[firsts if rows is None else rows[firsts]]
    sums, squares, found = total(features, partial(_class_sums, anchors, with_range), *labels, rows)
    squares -= np.sum(sums**2 / totals, axis=0)
    return anchors + sums / totals, np.maximum(squares, 0) / totals.sum(), found


def _class_sums(
    anchors: Floats, with_range: bool, block: Floats, codes: Integers, weights: Floats | None, rows: Integers | None
) -> tuple[Floats, Floats, Range]:
    """Sum the distances from each class's anchor by class, and their squares over all classes."""
    sums, squares, found = np.zeros(anchors.shape), np.zeros(block.shape[1]), Range(anchors[0], anchors[0])
    rows = np.arange(len(block)) if rows is None else rows
    weights = (np.ones(len(rows)) if weights is None else weights).astype(block.dtype)
    at_once = max(1, _CACHED_VALUES // block.shape[1])
    by_class = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for class_sums, members, anchor in zip(sums, by_class, anchors, strict=False):
        for start in range(0, len(members), at_once):
            chosen = members[start : start + at_once]
            part, part_weights = block[rows[chosen]], weights[chosen]
            if with_range:
                found += Range.of_columns(part)
            part -= anchor
            class_sums += part_weights @ part
            squares += part_weights @ np.square(part, out=part)
    return sums, squares, found


def residuals(centres: Floats, block: Floats, codes: Integers, scales: Floats | None) -> Floats:
    """Return each row less the centre of its class, times its entry of `scales`, in the precision of the centres."""
    rows: Floats = centres[codes]
    np.subtract(block, rows, out=rows)
    if scales is not None:
        rows *= scales[:, None]
    return rows


def scatter(features: Matrix, centres: Floats, codes: Integers, scales: Floats | None) -> Floats:
    """Return R'R, (features, features), for the `residuals` R."""
    return np.asarray(total(features, partial(_scatter, centres), codes, scales))


def _scatter(centres: Floats, block: Floats, codes: Integers, scales: Floats | None) -> Floats:
    def of_slice(part: slice) -> Floats:
        rows = residuals(centres, block[part], codes[part], None if scales is None else scales[part])
        return rows.T @ rows

    return np.asarray(added(map(of_slice, gen_batches(len(block), _SCATTERED_ROWS))))


def tag_moments(features: Matrix, labels: TagLabels) -> tuple[Floats, Floats]:
    """Return `class_moments` for every tag: the means, (tags, 2, features), and the variances, (tags, features)."""
    anchor = features[0].astype(np.float64)
    totals, sums, squares = total(features, partial(_tag_sums, anchor), *labels)
    means = sums / totals
    within = squares - np.sum(totals * np.square(means), axis=0)
    # A feature that is constant on both sides must have no variance, and not what rounding leaves.
    return (means + anchor).swapaxes(0, 1), np.where(within > 1e-12 * squares, within, 0) / totals.sum(axis=0)


def _tag_sums(anchor: Floats, block: Floats, flags: Flags, weights: Floats | None) -> tuple[Floats, Matrix, Matrix]:
    sides, sums, squares = TagLabels(flags, weights).sides, 0.0, 0.0
    for rows in gen_batches(len(block), 1 + _CACHED_VALUES // block.shape[1]):
        part = block[rows] - anchor
        sums = sums + sides[:, rows].mT @ part
        squares = squares + (np.ones((1, len(part))) if weights is None else weights[rows].T) @ np.square(
            part, out=part
        )
    return sides.sum(axis=1)[:, :, None], sums, squares
