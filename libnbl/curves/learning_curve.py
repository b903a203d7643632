"""Learning curves in this process, from arrays."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_X_y

from libnbl.arrays import Array, Flags
from libnbl.curves.active_design import DESIGNS
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import NO_BACKBONE, RESULT_SCHEMA, Outcome, failed
from libnbl.curves.subsets import Sampling
from libnbl.curves.targets import Sequences, Tags, Target
from libnbl.errors import InputError, some
from libnbl.hashing import digest_bytes
from libnbl.heads.external import ExternalHead
from libnbl.heads.head import Head
from libnbl.heads.labels import is_unlabelled
from libnbl.heads.tag_labels import tag_flags
from libnbl.solvers.chains import checked_lengths

_log = logging.getLogger(__name__)


def learning_curve(
    heads: Mapping[str, Any],
    X: ArrayLike,
    y: ArrayLike,
    X_test: ArrayLike,
    y_test: ArrayLike,
    *,
    sizes: Sequence[int] | None = None,
    shots: Sequence[int] | None = None,
    seeds: int = 5,
    sampling: Sampling = "stratified",
    unlabelled: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    test_lengths: ArrayLike | None = None,
    dataset: str = "data",
    backbone: str = NO_BACKBONE,
) -> pa.Table:
    """Fit every head at every size and seed, and return a row of test metrics for each fit.

    Unless the sampling is active, the subsets depend on `y` and not on `X`, so curves for two backbones' features of
    the same rows are paired.

    Parameters
    ----------
    heads : dict
        Maps a name to any classifier with `fit` and `predict`. One with a `scaling` attribute gets its features
        scaled that way, by the statistics of each subset. A `class_weight` dict is keyed by the labels of `y`.
    X, y : array-like of shape (rows, features) and (rows,)
        The rows that subsets are drawn from. Among classes numbered from 0, the label -1 marks an unlabelled row.
        For tags, `y` has a column of 0s and 1s for each, and the error is the Hamming loss.
    X_test, y_test : array-like
        The rows that every fit is scored on. If both are data frames, `X_test` is matched to `X` by column name.
    sizes, shots : list of int, optional
        The numbers of labels, in all or per class. The default runs from one label per class to all rows.
    seeds : int, default=5
        The number of subsets drawn at each size.
    sampling : "stratified", "uniform" or "active", default="stratified"
        Whether subsets are nested and keep the classes in proportion, are drawn afresh at each size, or are the rows
        that `nbl suggest` would have asked for.
    unlabelled : array-like of shape (rows, features), optional
        A head that learns from a pool gets these rows and those of `X`, less any copy of a test row.
    lengths, test_lengths : array-like of int, optional
        If given, rows are the tokens of sequences that long, and `sizes` counts sequences.
    dataset, backbone : str
        The values for those two columns of the result.

    Returns
    -------
    pyarrow.Table
        The columns of `results.parquet`. A fit that raises has its cause in `failure`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from libnbl import NaiveBayes, learning_curve
    >>> X, y = load_digits(return_X_y=True)
    >>> table = learning_curve({"nb": NaiveBayes()}, X[:1200], y[:1200], X[1200:], y[1200:], shots=[2, 50], seeds=1)
    >>> table["m"].to_pylist(), round(table["error"][1].as_py(), 2)
    ([20, 500], 0.16)
    """
    if sizes is not None and shots is not None:
        raise InputError("give sizes or shots, not both")
    if seeds < 1:
        raise InputError(f"seeds must be at least 1, not {seeds}")
    if (lengths is None) != (test_lengths is None):
        raise InputError("give both lengths and test_lengths, or neither")
    models = {name: head if isinstance(head, Head) else ExternalHead(head) for name, head in heads.items()}
    for head in models.values():
        head.check_parameters()
    with_pool = any(head.uses_pool for head in models.values())

    flags = _tag_flags(y, y_test)
    if flags is not None:
        if lengths is not None:
            raise InputError("the tokens of sequences have one label each, and y has several columns")
        y, y_test = np.zeros(np.shape(y)[0]), np.zeros(np.shape(y_test)[0])  # Only their lengths are checked.
    train, train_labels = check_X_y(X, y, dtype=[np.float64, np.float32])
    test, test_labels = check_X_y(_in_order_of(X, X_test, "X_test"), y_test, dtype=train.dtype)
    pool = train[:0]
    if unlabelled is not None and with_pool:
        pool = check_array(_in_order_of(X, unlabelled, "unlabelled"), dtype=train.dtype)
    for name, other in (("X_test", test), ("unlabelled", pool)):
        if other.shape[1] != train.shape[1]:
            raise InputError(f"X has {train.shape[1]} features and {name} has {other.shape[1]}")
    if lengths is None and -1 not in test_labels.tolist() and (hidden := is_unlabelled(train_labels)).any():
        train, train_labels, pool = train[~hidden], train_labels[~hidden], np.vstack([train[hidden], pool])

    features = np.concatenate([train, test, pool])
    keys = np.concatenate([_keys(lengths, len(train)), _keys(test_lengths, len(test))])
    kind, labels = Target if lengths is None else Sequences, [*train_labels.tolist(), *test_labels.tolist()]
    target = kind(labels, len(train), keys) if flags is None else Tags(flags, len(train), keys)
    for name, head in models.items():
        target.check_head(name, head)
    # Equal rows are one unit, which keeps copies of test rows out of the pool.
    units = np.array([digest_bytes(row.tobytes()) for row in features], "S") if with_pool else None
    counts = (len(train), len(test), 0, len(pool))
    design = DESIGNS.get(sampling, Design)(
        target, counts, units, sampling=sampling, sizes=sizes, shots=shots, seeds=seeds
    )
    evaluation = Evaluation(design, np.ascontiguousarray(features), with_pool=with_pool)

    trials = design.trials_on(evaluation.features)
    outcomes: dict[tuple[str, int, int], Outcome] = {}
    for seed, m, (name, head) in product(range(seeds), design.sizes, models.items()):
        # All rows are the same subset for every seed.
        repeats = seed > 0 and m == design.sampler.size and head is heads[name]
        try:
            outcomes[name, m, seed] = (
                outcomes[name, m, 0] if repeats else evaluation.score(head, m, seed, trials(m, seed))[0]
            )
        except Exception as error:
            _log.debug("%s failed with m = %d and seed %d", name, m, seed, exc_info=True)
            outcomes[name, m, seed] = failed(error)
    results = [
        {"dataset": dataset, "backbone": backbone, "head": name, "m": m, "seed": seed, **outcomes[name, m, seed]}
        for name, m, seed in product(heads, design.sizes, range(seeds))
    ]
    return pa.Table.from_pylist(results, RESULT_SCHEMA)


def _tag_flags(y: Any, y_test: Any) -> Flags | None:
    """Stack the flags of both parts if they hold tags, or return None if each row has one label."""
    if (train := tag_flags(y)) is None:
        return None
    if (test := tag_flags(_in_order_of(y, y_test, "y_test", "y"))) is None or test.shape[1] != train.shape[1]:
        raise InputError(f"y has a column for each of {train.shape[1]} tags, so y_test must have too")
    return np.vstack([train, test])


def _keys(lengths: ArrayLike | None, rows: int) -> Array:
    counts = np.ones(rows, int) if lengths is None else checked_lengths(lengths, rows)
    return np.repeat(np.arange(len(counts), dtype=np.uint64), counts)


def _in_order_of(X: Any, other: Any, name: str, first: str = "X") -> Any:
    """Put a data frame's columns in the order of `X`. Where either has no names, columns are taken by their place."""
    wanted, given = (list(getattr(table, "column_names", getattr(table, "columns", ()))) for table in (X, other))
    if not wanted or not given or wanted == given:
        return other
    if len(set(wanted)) < len(wanted) or Counter(wanted) != Counter(given):
        differing = sorted(map(str, set(wanted) ^ set(given))) or ["names that repeat"]
        raise InputError(f"the columns of {name} cannot be matched to those of {first}: {some(differing)}")
    places = {column: place for place, column in enumerate(given)}
    return np.asarray(other)[:, [places[column] for column in wanted]]
