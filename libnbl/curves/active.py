"""Which rows to label next: mostly those that cover the rows in doubt, and some at random."""

from typing import Any, NamedTuple

import numpy as np
import sklearn
from numpy.typing import ArrayLike
from scipy.special import softmax

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.curves.guide import Guide, NamedGuide, narrowed
from libnbl.curves.herding import herd
from libnbl.curves.subsets import seeded_draws
from libnbl.errors import InputError
from libnbl.heads.linear import LinearHead
from libnbl.heads.names import ClassVectors
from libnbl.heads.pool import Pool
from libnbl.heads.transform import unit_rows

# Names stored choices. Raise the number when the same inputs would give other rows.
CHOOSER_IDENTITY = (2, NamedGuide().identity())
# One row in this many is picked at random.
RANDOM_EVERY = 4
# These caps keep the cost of a batch the same however many rows there are.
_MOST_POOL_ROWS, _MOST_COVERED_ROWS = 10_000, 3_000
_LEAST_BATCH = 10
_LEAST_DOUBT = 1e-3
# The doubts are raised to a power, which grows from the first to the second as the labels per class do.
_LABELS_PER_CLASS, _DOUBT_POWERS = (1, 10), (1, 6)
_SAMPLED_ROWS = 200


class Batch(NamedTuple):
    """The rows to label next, the most useful first, and whether each was picked at random.

    `guesses` has the current head's label for each row, and `confidences` its probability. Both are None until there
    is a head, which takes labels of two classes or else class names.
    """

    rows: Integers
    is_random: Flags
    guesses: Array | None
    confidences: Floats | None


class Chooser:
    """Chooses the rows to label, by uncertainty herding. It is built once, and keeps nothing from batch to batch.

    A seeded quarter of the rows is set aside for the random picks, and the model never takes from it. So the random
    picks are a uniform sample of all rows, and not just of the easy rows that the model left.

    Parameters
    ----------
    features : array of shape (rows, features)
        Every row, labelled or not. It is only indexed by row numbers, so it may be mapped from disk.
    keys : array of shape (rows,), optional
        A lasting 64-bit identity for each row, such as a hash of its content or path. With keys, a row stays in or out
        of the random quarter when rows are added or reordered. The default is the row's number.
    rows : array of int, optional
        The only rows of `features` to use. All other row numbers then count within these.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> chooser = Chooser(X)
    >>> first = chooser.next_batch([], [], 20)
    >>> int(first.is_random.sum()), first.guesses
    (5, None)
    >>> chooser.next_batch(first.rows, y[first.rows], 20).guesses.shape
    (20,)
    """

    def __init__(self, features: Any, *, keys: ArrayLike | None = None, rows: Integers | None = None) -> None:
        self.features, self._rows = features, np.arange(len(features)) if rows is None else rows
        if not len(self._rows):
            raise InputError("there are no rows to choose from")
        self.keys = np.asarray(np.arange(len(self._rows)) if keys is None else keys).astype(np.uint64)
        self._pool_rows = np.sort(np.argsort(seeded_draws(self.keys, 0, 0))[:_MOST_POOL_ROWS])
        self._pool = narrowed(Pool.of(self._take(self._pool_rows)))
        self._points = self._on_sphere(self._pool.smoothed)

    def next_batch(
        self,
        labelled_rows: ArrayLike,
        labels: ArrayLike,
        count: int,
        *,
        excluded: ArrayLike = (),
        seed: int = 0,
        class_vectors: ClassVectors | None = None,
    ) -> Batch:
        """Choose `count` rows that are neither labelled nor `excluded`, or all that are left if they are fewer.

        `labels` has a text or a number for each of the `labelled_rows`. Keep the `seed` the same from batch to batch,
        because it decides which rows are set aside for the random picks. `class_vectors` has the vector of each class's
        name, labelled yet or not, as `libnbl.engine.class_names.class_vectors` gives them.
        """
        labelled, given = np.asarray(labelled_rows, np.intp), np.asarray(labels)
        if labelled.shape != given.shape:
            raise InputError(f"there are {labelled.size:,} labelled rows and {given.size:,} labels")
        order = np.argsort(labelled)  # The order in which rows were labelled must not matter.
        labelled, given = labelled[order], given[order]
        is_open = np.ones(len(self.keys), bool)
        is_open[labelled] = is_open[np.asarray(excluded, np.intp)] = False

        draws = seeded_draws(self.keys, seed)
        is_set_aside = draws % RANDOM_EVERY == 0
        waiting = np.flatnonzero(is_open)
        waiting = waiting[np.argsort(draws[waiting], kind="stable")]
        at_random, others = waiting[is_set_aside[waiting]], waiting[~is_set_aside[waiting]]
        count = int(np.clip(count, 0, len(waiting)))
        turns = (len(labelled) + np.arange(1, count + 1)) % RANDOM_EVERY == 0
        at_random = at_random[: np.clip(turns.sum(), count - len(others), len(at_random))]
        is_random = np.zeros(count, bool)
        is_random[np.argsort(~turns, kind="stable")[: len(at_random)]] = True

        classes, head = self._fit(labelled, given, class_vectors)
        wanted, known = count - len(at_random), np.concatenate([labelled, at_random])
        chosen = self._herd(head if len(labelled) else None, known, is_open, ~is_set_aside, wanted, seed)
        rows = np.empty(count, np.intp)
        rows[is_random] = at_random
        # If the sampled candidates run out, any other rows fill the batch.
        rows[~is_random] = np.concatenate([chosen, others[~np.isin(others, chosen)]])[:wanted]
        if head is None or not count:
            return Batch(rows, is_random, None, None)
        probabilities = self._probabilities(head, rows)
        return Batch(rows, is_random, classes[probabilities.argmax(axis=1)], probabilities.max(axis=1))

    def _fit(self, rows: Integers, labels: Array, vectors: ClassVectors | None) -> tuple[Array, LinearHead | None]:
        """Return the classes, and the head that scores them in that order if there can be one."""
        with sklearn.config_context(assume_finite=True):
            if vectors and len(vectors) > 1 and vectors.keys() >= set(labels.tolist()):
                classes = np.array(sorted(vectors))
                head = NamedGuide({code: vectors[label] for code, label in enumerate(classes.tolist())})
                if len(rows):
                    return classes, head.fit(self._take(rows), np.searchsorted(classes, labels), self._pool)
                sample = self._take(self._pool_rows[:: 1 + len(self._pool_rows) // _SAMPLED_ROWS])
                return classes, head.fit(sample, np.full(len(sample), -1), self._pool)
            classes, codes = np.unique(labels, return_inverse=True)
            return classes, Guide().fit(self._take(rows), codes, self._pool) if len(classes) > 1 else None

    def _probabilities(self, head: LinearHead, rows: Integers) -> Floats:
        return np.asarray(softmax(head.scorer().scores(self._take(rows)), axis=1))

    def _herd(
        self, head: LinearHead | None, known: Integers, is_open: Flags, may_pick: Flags, count: int, seed: int
    ) -> Integers:
        """Pick rows of the pool that cover its open rows, given that the `known` rows have labels or soon will."""
        places = np.flatnonzero(is_open[self._pool_rows])
        doubts = np.ones(len(places))
        if head is not None and len(places):
            second, first = np.partition(self._probabilities(head, self._pool_rows[places]), -2, axis=1)[:, -2:].T
            power = np.interp(len(known) / len(head.classes_), _LABELS_PER_CLASS, _DOUBT_POWERS)
            doubts = np.maximum(1 - (first - second), _LEAST_DOUBT) ** power
        if len(places) > (most := _MOST_COVERED_ROWS):
            # Priority sampling: rows in doubt are likelier to stay, and the new weights keep every sum unbiased.
            draws = seeded_draws(self.keys[self._pool_rows[places]], seed, len(known))
            priorities = doubts / ((draws + 1.0) / 2.0**64)
            order = np.argsort(-priorities)
            places, doubts = places[order[:most]], np.maximum(doubts[order[:most]], priorities[order[most]])
        candidates = places[may_pick[self._pool_rows[places]]]
        picked = herd(self._points[places], doubts, self._points_of(known), self._points[candidates], count)
        return self._pool_rows[candidates[picked]]

    def _points_of(self, rows: Integers) -> Floats:
        points = self._points[np.isin(self._pool_rows, rows)]
        if not len(outside := rows[~np.isin(rows, self._pool_rows)]):
            return points
        coordinates = self._pool.project(self._pool.transform(self._take(outside)))
        return np.vstack([points, self._on_sphere(self._pool.smooth(coordinates))])

    def _on_sphere(self, coordinates: Floats) -> Floats:
        """Whiten the pool's coordinates partly, so that no few directions decide, and scale them to unit length."""
        variances = self._pool.variances
        return unit_rows(coordinates / np.sqrt(variances + (variances.mean() or 1)))

    def _take(self, rows: Integers) -> Floats:
        return np.asarray(self.features[self._rows[rows]], np.float32)


def usual_batch_size(labelled: int) -> int:
    """Say how many rows a simulated labeller asks for next: a quarter of the labels so far, and at least ten."""
    return max(_LEAST_BATCH, labelled // 4)


def choosing_seconds(rows: int, count: int, classes: int) -> float:
    """Estimate the time on one core to build a `Chooser`, and to ask it for `count` rows in the usual batches."""
    pool, batches = min(rows, _MOST_POOL_ROWS), np.log1p(count / 16) / np.log(1.25)
    return float(3e-8 * pool**2 + batches * (0.02 + pool * (2e-5 + 2e-7 * classes)))
