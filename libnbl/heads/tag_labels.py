"""Tags as the heads use them: a yes or a no for every row and tag."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from libnbl.arrays import Flags, Floats, Integers, on_host
from libnbl.errors import InputError, unknown_name
from libnbl.heads.labels import ClassWeight, Labels
from libnbl.solvers.tag_path import TagPath


class TagLabels(NamedTuple):
    """Whether each row has each tag, and the positive weight of that answer unless all count once: (rows, tags)."""

    flags: Flags
    weights: Floats | None = None

    @classmethod
    def weighted(cls, flags: Flags, class_weight: ClassWeight, sample_weight: Floats | None) -> "TagLabels":
        """A dict weights the rows that have a tag. "balanced" gives them the same total as those that lack it."""
        if class_weight is None and sample_weight is None:
            return cls(flags)
        weights = np.ones(flags.shape) * (1 if sample_weight is None else sample_weight[:, None])
        if isinstance(class_weight, Mapping):
            for tag in class_weight.keys() - set(range(flags.shape[1])):
                raise unknown_name("column of y in class_weight", str(tag), map(str, range(flags.shape[1])))
            weights *= np.where(flags, [class_weight.get(tag, 1) for tag in range(flags.shape[1])], 1)
        elif class_weight:
            off, on = totals = cls(flags, weights).totals
            weights *= totals.mean(axis=0) / np.where(flags, on, off)
        return cls(flags, weights)

    def take(self, rows: Integers) -> "TagLabels":
        return TagLabels(self.flags[rows], None if self.weights is None else self.weights[rows])

    def only(self, tags: Flags) -> "TagLabels":
        return TagLabels(self.flags[:, tags], None if self.weights is None else self.weights[:, tags])

    def of_tag(self, tag: int) -> Labels:
        """Return one tag as two classes: 0 for the rows that lack it, and 1 for those that have it."""
        return Labels(self.flags[:, tag].astype(int), None if self.weights is None else self.weights[:, tag])

    @property
    def class_count(self) -> int:
        return int(self.flags.shape[1])

    @property
    def sides(self) -> Floats:
        """The weight of each row as one that lacks each tag, and as one that has it: (2, rows, tags)."""
        return np.array([~self.flags, self.flags]) * (1.0 if self.weights is None else self.weights)

    @property
    def totals(self) -> Floats:
        """The weight of the rows that lack each tag, and of those that have it: (2, tags)."""
        return np.asarray(self.sides.sum(axis=1))

    @property
    def log_priors(self) -> Floats:
        """The log odds of each tag."""
        return np.asarray(np.diff(np.log(self.totals), axis=0)[0])

    def logistic_path(self, features: Floats) -> TagPath:
        return TagPath(features, self.flags, self.weights)

    def fold_path(self, features: Floats, is_training: Flags, expected_fits: int) -> TagPath:
        """Pose a problem for each column of `is_training`, (rows, folds). A solution has each tag's folds in turn."""
        folds = is_training.shape[1]
        weights = np.tile(is_training, self.class_count) * (
            np.float32(1) if self.weights is None else self.weights.repeat(folds, axis=1)
        )
        return TagPath(features, self.flags.repeat(folds, axis=1), weights, expected_fits)


def tag_flags(y: Any) -> Flags | None:
    """Return a `y` of several columns as flags, or None if it has one label for each row."""
    values = y.toarray() if sparse.issparse(y) else np.asarray(on_host(y))
    if values.ndim != 2 or values.shape[1] < 2:
        return None
    if values.dtype.kind not in "biufO" or not ((values == 0) | (values == 1)).all():
        raise InputError("a y with several columns holds tags, so each of its values must be 0 or 1")
    return np.asarray(values == 1)


def varying(flags: Flags) -> Flags:
    """Find the tags that some rows have and others lack, which alone can be learned."""
    return np.asarray(flags.any(axis=0) & ~flags.all(axis=0))


def constant_log_odds(flags: Flags) -> Floats:
    """Give the log odds of tags that all of these rows have, or none, with half a row added to each side."""
    return np.asarray(np.where(flags[0], 1, -1) * np.log(2 * len(flags) + 1.0))


def rarest_tags(flags: Flags, counts: Integers) -> Integers:
    """Number the rows from 0 by their tag of least count, which are the strata. Rows with no tag form one more."""
    order = np.argsort(counts, kind="stable")
    rarest = np.where(flags.any(axis=1), order[flags[:, order].argmax(axis=1)], -1)
    return np.unique(rarest, return_inverse=True)[1]
