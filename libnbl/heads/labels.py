"""Labels as the heads use them: numbered from 0, weighted, and told apart from the mark for "unlabelled"."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight

from libnbl.arrays import Array, Flags, Floats, Integers, on_host
from libnbl.errors import InputError
from libnbl.solvers.fold_path import FoldPath
from libnbl.solvers.logistic_path import LogisticPath

ClassWeight = Literal["balanced"] | Mapping[Any, float] | None


class Labels(NamedTuple):
    """Each row's class number, and its positive weight unless all rows count once. Every class has a row."""

    codes: Integers
    weights: Floats | None = None

    def take(self, rows: Integers) -> "Labels":
        return Labels(self.codes[rows], None if self.weights is None else self.weights[rows])

    @property
    def class_count(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def totals(self) -> Array:
        """The weight of each class, which is its count of rows if there are no weights."""
        return np.bincount(self.codes, self.weights)

    @property
    def shares(self) -> Floats:
        totals = self.totals
        return np.asarray(totals / totals.sum())

    @property
    def log_priors(self) -> Floats:
        return np.log(self.shares)

    def logistic_path(self, features: Floats) -> LogisticPath:
        return LogisticPath(features, self.codes, self.class_count, self.weights)

    def fold_path(self, features: Floats, is_training: Flags, expected_fits: int) -> LogisticPath:
        """Pose a problem for each column of `is_training`, (rows, folds). A solution has each class's folds in turn."""
        weights = is_training * (1.0 if self.weights is None else self.weights[:, None])
        return FoldPath(features, self.codes, self.class_count, weights, expected_fits)


def checked_sample_weight(sample_weight: ArrayLike | None, rows: int) -> Floats | None:
    """Return a float64 weight for each row. A single number weights all rows alike."""
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if isinstance(sample_weight, Real) else on_host(sample_weight)
    weights: Floats = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight must have one number for each of the {rows:,} rows, not shape {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight must have no negative weight, and its weights must not all be zero")
    return weights


def row_weights(
    classes: Array, codes: Integers, class_weight: ClassWeight, sample_weight: Floats | None
) -> Floats | None:
    """Multiply each row's weight by its class's. "balanced" gives all classes the same total, and keeps the sum."""
    if class_weight is None:
        return sample_weight
    if class_weight == "balanced":
        totals = np.bincount(codes, sample_weight)
        by_class = totals.mean() / totals
    else:
        by_class = compute_class_weight(dict(class_weight), classes=classes, y=classes)
    return np.asarray(by_class[codes] * (1.0 if sample_weight is None else sample_weight))


def is_unlabelled(labels: Array, classes: Array | None = None) -> Flags:
    """Find the rows labelled -1, unless -1 is a class: beside 1 alone, or beside other negative numbers.

    NumPy turns a -1 in a list of texts into "-1", so that counts too. Known `classes` settle the question.
    """
    is_text = labels.dtype.kind in "OU"
    marked: Flags = np.asarray((labels == -1) | (labels == "-1") if is_text else labels == -1)
    if classes is not None:
        return marked & (not {-1, "-1"} & set(classes.tolist()))
    others = set(labels[~marked].tolist()) if marked.any() else set()
    is_class = others in ({1}, {"1"}) or any(isinstance(label, Real) and label < 0 for label in others)
    return marked & (not is_class)


def without_objects(labels: Array) -> Array:
    """Give an object array of numbers a numeric type, which scikit-learn asks of class labels."""
    is_numeric = labels.dtype == object and all(isinstance(label, Real) for label in labels)
    return np.array(labels.tolist()) if is_numeric else labels
