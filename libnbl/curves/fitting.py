"""The one fit-and-score step, shared by the library, the Ray tasks and the simulation."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import sklearn
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from libnbl.arrays import Flags, Floats, Integers
from libnbl.curves.metrics import error_metrics, probability_metrics, top5_error
from libnbl.curves.scaling import scale_in_place
from libnbl.errors import first_line
from libnbl.heads.linear import LinearHead, Scaling

FITTING_VERSION = 1
CELL_SCHEMA = pa.schema(
    {"dataset": pa.string(), "backbone": pa.string(), "head": pa.string(), "m": pa.int64(), "seed": pa.int64()}
)
METRIC_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("error", "balanced_error", "top5_error", "log_loss", "ece", "fit_seconds"), pa.float64()),
        "iterations": pa.int64(),
        "converged": pa.bool_(),
    }
)
RESULT_SCHEMA = pa.schema([*CELL_SCHEMA, *METRIC_SCHEMA, pa.field("failure", pa.string())])
NO_BACKBONE = "none"

# A fit's metrics, or its `failure`; and `correct`, a bit per test row.
Outcome = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """Finite features, and labels numbered from 0."""

    train: Floats
    train_codes: Integers
    test: Floats
    test_codes: Integers


def fit_and_score(head: Any, sample: Sample, rows: Integers) -> Outcome:
    """Fit a copy of `head` on these training rows, which hold every class, and score it on the test rows."""
    try:
        with sklearn.config_context(assume_finite=True), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            outcome = _fit_and_score(clone(head, safe=False), sample, rows)
    except Exception as error:  # One bad fit must not cost the others their results.
        return failed(error)
    return outcome | {"converged": not any(issubclass(each.category, ConvergenceWarning) for each in caught)}


def failed(error: BaseException) -> Outcome:
    return {"failure": f"{type(error).__name__}: {first_line(error)}"}


def unpack_correct(bits: bytes, test_rows: int) -> Flags:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=test_rows).view(np.bool_)


def _fit_and_score(head: Any, sample: Sample, rows: Integers) -> Outcome:
    started = time.perf_counter()
    subset = sample.train[rows]
    scaling: Scaling = getattr(head, "scaling", "none")
    offset, factor = scale_in_place(subset, scaling)
    head.fit(subset, sample.train_codes[rows])
    outcome: Outcome = {"fit_seconds": time.perf_counter() - started}
    if (iterations := getattr(head, "n_iter_", None)) is not None:
        outcome["iterations"] = int(np.max(iterations))

    probabilities = None
    if isinstance(head, LinearHead):
        # Cheaper than rescaling the test set for every fit.
        head.absorb_scaling(offset, factor)
        scores = head.class_scores(sample.test)
        predicted, probabilities = scores.argmax(axis=1), softmax(scores, axis=1)
    else:
        test = sample.test if scaling == "none" else (sample.test - offset) * factor
        predicted = head.predict(test)
        if hasattr(head, "predict_proba"):
            scores = probabilities = head.predict_proba(test)
    if probabilities is not None:
        if not np.isfinite(probabilities).all():
            raise FloatingPointError("the probabilities are not finite")
        outcome["top5_error"] = top5_error(scores, sample.test_codes)
        outcome |= probability_metrics(probabilities, sample.test_codes)
    correct = predicted == sample.test_codes
    return outcome | error_metrics(correct, sample.test_codes) | {"correct": np.packbits(correct).tobytes()}
