"""How good a head's predictions on the test rows are."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from libnbl.arrays import Array, Flags, Floats, Integers

METRIC_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("error", "balanced_error", "top5_error", "sequence_error"), pa.float64()),
        **dict.fromkeys(
            ("macro_f1", "auroc", "mean_average_precision", "log_loss", "ece", "fit_seconds"), pa.float64()
        ),
        "iterations": pa.int64(),
        "converged": pa.bool_(),
    }
)
# A bit per test row; and the commonest mistakes, as int32 triples of true class, predicted class and count.
DETAIL_SCHEMA = pa.schema({"correct": pa.binary(), "confusions": pa.binary()})
_CALIBRATION_BINS = 15
_CONFUSIONS_KEPT = 12


def error_metrics(predicted: Integers, truth: Integers) -> dict[str, float]:
    """The balanced error averages over the true classes, and macro F1 over those that are true or predicted."""
    size = max(truth.max(), predicted.max()) + 1
    rows, guesses = np.bincount(truth, minlength=size), np.bincount(predicted, minlength=size)
    hits = np.bincount(truth[predicted == truth], minlength=size)
    mistakes, either = rows - hits, rows + guesses
    return {
        "error": float(mistakes.sum() / len(truth)),
        "balanced_error": float(np.mean(mistakes[rows > 0] / rows[rows > 0])),
        "macro_f1": float(np.mean(2 * hits[either > 0] / either[either > 0])),
    }


def sequence_error(correct: Flags, lengths: Integers) -> float:
    """Compute the share of sequences with any token wrong."""
    return float(1 - np.logical_and.reduceat(correct, np.cumsum(lengths) - lengths).mean())


def rank_statistics(scores: Floats, truth: Integers) -> dict[str, Array]:
    """Give each row's scores, and how many classes are ahead of its true one. Ties go to the lower class."""
    if scores.shape[1] <= 5:
        return {"scores": scores}
    mine = scores[np.arange(len(truth)), truth][:, None]
    ahead = (scores > mine) | ((scores == mine) & (np.arange(scores.shape[1]) < truth[:, None]))
    return {"scores": scores, "rank": np.count_nonzero(ahead, axis=1)}


def probability_statistics(scores: Floats, truth: Integers) -> dict[str, Array]:
    """Give each row's probabilities, which replace its scores, and those of its true and top classes."""
    probabilities = softmax(scores, axis=1)
    if not np.isfinite(probabilities).all():
        raise FloatingPointError("the probabilities are not finite")
    own, top = probabilities[np.arange(len(truth)), truth], probabilities.max(axis=1)
    return {"scores": probabilities, "own": own, "top": top, "top_is_right": scores.argmax(axis=1) == truth}


def score_metrics(statistics: Mapping[str, Array], truth: Integers) -> dict[str, float | None]:
    """Compute those metrics that `statistics` allows."""
    found: dict[str, float | None] = {
        "top5_error": float(np.mean(statistics["rank"] >= 5)) if "rank" in statistics else None,
        "auroc": macro_auroc(statistics["scores"], truth) if "scores" in statistics else None,
    }
    if "own" in statistics:
        found |= probability_metrics(statistics["own"], statistics["top"], statistics["top_is_right"])
    return found


def probability_metrics(own: Floats, top: Floats, top_is_right: Flags) -> dict[str, float]:
    """Compute the calibration error and the log loss, which is in nats and clipped as scikit-learn's is."""
    bins = np.clip(np.ceil(top * _CALIBRATION_BINS) - 1, 0, _CALIBRATION_BINS - 1).astype(int)
    return {
        "log_loss": float(-np.log(np.maximum(own, np.finfo(np.float64).eps)).mean()),
        "ece": float(np.abs(np.bincount(bins, weights=top - top_is_right)).sum() / len(own)),
    }


def macro_auroc(scores: Floats, truth: Integers) -> float | None:
    """Average the area under each class's ROC curve against the rest. With two classes, it is the second one's."""
    if len(present := np.unique(truth)) < 2:
        return None
    classes = present[1:] if scores.shape[1] == 2 else present
    return float(np.mean([auroc(scores[:, code], truth == code) for code in classes]))


def auroc(scores: Floats, is_positive: Flags) -> float:
    """Compute the chance that a positive row scores above a negative one, with a tie counting half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.sum() / (2 * len(positives) * len(negatives)))


def commonest_confusions(predicted: Integers, truth: Integers) -> Integers:
    """List the commonest mistakes, as rows of true class, predicted class and count."""
    pairs, counts = np.unique_counts((truth.astype(np.int64) << 32 | predicted.astype(np.int64))[predicted != truth])
    kept = np.argsort(-counts, kind="stable")[:_CONFUSIONS_KEPT]
    return np.column_stack([pairs[kept] >> 32, pairs[kept] & 0xFFFFFFFF, counts[kept]]).astype(np.int32)


def unpack_correct(bits: bytes, test_rows: int) -> Flags:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=test_rows).view(np.bool_)
