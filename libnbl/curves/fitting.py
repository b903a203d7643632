"""The one fit-and-score step, shared by `learning_curve` and by every study."""

import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import sklearn
from sklearn.exceptions import ConvergenceWarning

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import Matrix, Rows, each_block, subset
from libnbl.curves.design import Trial
from libnbl.curves.metrics import METRIC_SCHEMA
from libnbl.curves.targets import Predictions, RowStatistics, Target
from libnbl.errors import first_line
from libnbl.heads.head import Head
from libnbl.heads.pool import Pool

CELL_SCHEMA = pa.schema(
    {"dataset": pa.string(), "backbone": pa.string(), "head": pa.string(), "m": pa.int64(), "seed": pa.int64()}
)
RESULT_SCHEMA = pa.schema([*CELL_SCHEMA, *METRIC_SCHEMA, pa.field("failure", pa.string())])
NO_BACKBONE = "none"

# What a piece of work found, such as a fit's metrics, or else its `failure`.
Outcome = dict[str, Any]


def failed(error: BaseException) -> Outcome:
    """Describe an error as an outcome, so that one bad fit does not cost the others their results."""
    cause = f"{type(error).__name__}: {first_line(error)}"
    return {"failure": cause, "traceback": "".join(traceback.format_exception(error))}


def predict_blocks[Kept](
    fitted: Head, features: Matrix, target: Target, rows: Integers, keep: Callable[[Integers, Predictions], Kept]
) -> Iterator[Kept]:
    """Predict these rows a block at a time, and yield what `keep` makes of each block's rows and predictions.

    It runs where the block is, so that only its results travel and add up.
    """
    predict = partial(_predict, fitted, target, keep)
    if isinstance(features, Rows):
        yield from each_block(subset(features, rows), predict, rows)
        return
    for block in target.blocks(rows, features.shape[1]):
        is_range = block[-1] - block[0] + 1 == len(block)  # A slice needs no copy.
        yield predict(features[block[0] : block[-1] + 1] if is_range else features[block], block)


def _predict[Kept](
    fitted: Head, target: Target, keep: Callable[[Integers, Predictions], Kept], inputs: Floats, rows: Integers
) -> Kept:
    return keep(rows, target.predict(fitted, inputs, rows))


def fit_and_score(
    head: Head, features: Matrix, target: Target, trials: Sequence[Trial], pools: Sequence[Pool | None] = ()
) -> tuple[Outcome, Head]:
    """Fit the head once for each trial, and score all the trials' test rows together, in the order of the rows.

    Returns the metrics and the last of the fitted heads.
    """
    tested = np.concatenate([trial.test for trial in trials])
    seconds, iterations, blocks = 0.0, [], list[RowStatistics]()
    with sklearn.config_context(assume_finite=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        for trial, pool in zip(trials, pools or [None] * len(trials), strict=True):
            started = time.perf_counter()
            fitted = target.fit(head, features, trial.train, pool)
            seconds += time.perf_counter() - started
            if (count := getattr(fitted, "n_iter_", None)) is not None:
                iterations.append(int(np.max(count)))
            keep = partial(target.row_statistics, scored_count=len(tested))
            blocks += predict_blocks(fitted, features, target, trial.test, keep)
    order = np.argsort(tested) if trials[1:] else slice(None)
    shared = set.intersection(*map(set, blocks))  # A fold in which nothing varies may give more.
    statistics = {name: np.concatenate([block.pop(name) for block in blocks])[order] for name in shared}
    return target.metrics(tested[order], statistics) | {
        "fit_seconds": seconds / len(trials),
        "iterations": max(iterations, default=None),
        "converged": not any(issubclass(each.category, ConvergenceWarning) for each in caught),
    }, fitted
