"""A feature matrix less its mean, without a copy where that loses no digits, and its products."""

from collections.abc import Callable
from functools import partial

import numpy as np

from libnbl.arrays import Tensor, namespace
from libnbl.blocks.rows import Matrix, Rows, mapped, total

_SAMPLE_ROWS = 256
_MOST_DEVIATIONS_FROM_ZERO = 16  # Taking the mean out of a product then costs about four bits.
# With few classes OpenBLAS spends longer repacking X than multiplying; it does not repack below this size.
_UNPACKED_PRODUCT, _FEW_CLASSES, _LEAST_SLICE_ROWS = 1_000_000, 16, 16


class Centred:
    """The matrix `features - mean`, (rows, features), held as `stored - offset`.

    `spread` estimates the mean squared length of a centred row. A given `origin` takes the place of the mean, and is
    subtracted in a copy. `is_whole` says that `stored` is one array, and not `Rows`.
    """

    def __init__(self, features: Matrix, origin: Tensor | None = None) -> None:
        self.xp = xp = namespace(features)
        (self.count, self.width), self.is_whole = features.shape, not isinstance(features, Rows)
        sample = features[:: 1 + self.count // _SAMPLE_ROWS]
        rough_mean = xp.mean(sample, axis=0)
        variances = xp.mean((sample - rough_mean) ** 2, axis=0)
        self.spread = float(xp.sum(variances))
        is_far = rough_mean**2 > _MOST_DEVIATIONS_FROM_ZERO**2 * variances
        if origin is not None:
            self.stored, self.mean = mapped(features, partial(_less, origin)), origin
            self.offset = xp.zeros_like(origin)
        elif xp.any(is_far):
            origin = rough_mean * is_far  # Shifting a heavy-tailed feature would round its small values away.
            self.stored = mapped(features, partial(_less, origin))
            self.mean = origin + total(self.stored, _column_sums) / self.count
            self.offset = self.mean - origin  # As it was rounded.
        else:
            self.stored = features
            self.mean = self.offset = total(features, _column_sums) / self.count

    def take(self, rows: Tensor) -> Tensor:
        taken = self.stored[rows]
        taken -= self.offset
        return taken

    def as_one_block(self) -> "CentredBlock":
        stored = self.stored
        return CentredBlock(self.offset, lambda: stored)


def _less(origin: Tensor, rows: Tensor) -> Tensor:
    return rows - origin


def _column_sums(rows: Tensor) -> Tensor:
    return namespace(rows).ones_like(rows[:, 0]) @ rows


class CentredBlock:
    """Some rows of a `Centred` matrix, which are `read() - offset`, and their products."""

    def __init__(self, offset: Tensor, read: Callable[[], Tensor]) -> None:
        self.offset, self.read, self.xp = offset, read, namespace(offset)

    def project(self, basis: Tensor) -> Tensor:
        projected = self.read() @ basis
        projected -= self.offset @ basis
        return projected

    def scores(self, weights: Tensor, intercepts: Tensor) -> Tensor:
        """Return each class's score for each centred row, (classes, rows)."""
        weights, stored = self.xp.asarray(weights, copy=True), self.read()
        if len(slices := self._slices(stored, len(weights))) == 1:
            scores = weights @ stored.T
        else:
            scores = np.concatenate([stored[rows] @ weights.T for rows in slices]).T.copy()
        scores += (intercepts - weights @ self.offset)[:, None]
        return scores

    def sums(self, weights: Tensor) -> Tensor:
        """Return `weights @ [centred rows, 1]`, (classes, features + 1), for `weights` of shape (classes, rows)."""
        first, *others = self._slices(stored := self.read(), len(weights))
        sums, totals = weights[:, first] @ stored[first], self.xp.sum(weights, axis=1, keepdims=True)
        for rows in others:
            sums += weights[:, rows] @ stored[rows]
        sums -= totals * self.offset
        return self.xp.concat([sums, totals], axis=1)

    def _slices(self, stored: Tensor, classes: int) -> list[slice]:
        count, width = stored.shape
        rows = _UNPACKED_PRODUCT // (classes * width)
        rows = rows if self.xp is np and 1 < classes <= _FEW_CLASSES and rows >= _LEAST_SLICE_ROWS else count
        return [slice(start, start + rows) for start in range(0, count, rows)]
