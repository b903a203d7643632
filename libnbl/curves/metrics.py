"""How good a head's predictions on the test rows are."""

import numpy as np

from libnbl.arrays import Flags, Floats, Integers

_CALIBRATION_BINS = 15
_CONFUSIONS_KEPT = 12


def error_metrics(correct: Flags, truth: Integers) -> dict[str, float]:
    """The balanced error averages over the classes that the test rows have."""
    rows = np.bincount(truth)
    mistakes = np.bincount(truth, weights=~correct)
    return {
        "error": float(mistakes.sum() / len(truth)),
        "balanced_error": float(np.mean(mistakes[rows > 0] / rows[rows > 0])),
    }


def sequence_error(correct: Flags, lengths: Integers) -> float:
    """The share of sequences with any token wrong."""
    return float(1 - np.logical_and.reduceat(correct, np.cumsum(lengths) - lengths).mean())


def top5_error(scores: Floats, truth: Integers) -> float | None:
    """None with five classes or fewer. Ties go to the lower class, as in `argmax`."""
    if scores.shape[1] <= 5:
        return None
    own = scores[np.arange(len(truth)), truth, None]
    ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < truth[:, None]))
    return float(np.mean(np.count_nonzero(ahead, axis=1) >= 5))


def probability_metrics(probabilities: Floats, truth: Integers) -> dict[str, float]:
    """The log loss in nats, clipped as scikit-learn does, and the expected calibration error."""
    own = probabilities[np.arange(len(truth)), truth]
    confidence = probabilities.max(axis=1)
    bins = np.clip(np.ceil(confidence * _CALIBRATION_BINS) - 1, 0, _CALIBRATION_BINS - 1).astype(int)
    gaps = np.bincount(bins, weights=confidence - (probabilities.argmax(axis=1) == truth))
    return {
        "log_loss": float(-np.log(np.maximum(own, np.finfo(np.float64).eps)).mean()),
        "ece": float(np.abs(gaps).sum() / len(truth)),
    }


def commonest_confusions(predicted: Integers, truth: Integers) -> Integers:
    """Rows of true class, predicted class and count."""
    pairs, counts = np.unique_counts((truth.astype(np.int64) << 32 | predicted.astype(np.int64))[predicted != truth])
    kept = np.argsort(-counts, kind="stable")[:_CONFUSIONS_KEPT]
    return np.column_stack([pairs[kept] >> 32, pairs[kept] & 0xFFFFFFFF, counts[kept]]).astype(np.int32)
