"""`SavedHead.predict` as ONNX nodes, for one row of features."""

from collections.abc import Callable
from typing import Any

import numpy as np

from libnbl.curves.confidence import GAP_RANGE, MOST_LOG_PENALTY, Calibration, TagCalibration
from libnbl.graphs import Value
from libnbl.heads.scorers import (
    MOST_LOG_ODDS,
    LinearScorer,
    LinearTagScorer,
    NeighbourScorer,
    NeighbourTagScorer,
    Scorer,
    TagScorer,
)
from libnbl.results.saved_head import SavedHead

# Enough to put one probability ahead of an equal one in float32.
_TIE_BREAK = 1e-6


def can_export(scorer: Scorer) -> bool:
    return type(scorer) in _SCORES


def probabilities(features: Value, head: SavedHead) -> Value:
    """Take float32 features to a float64 probability for each class or tag."""
    op, scores = features.graph, _SCORES[type(head.scorer)](features, head.scorer)
    if isinstance(head.scorer, TagScorer):
        scores = op.Unsqueeze(scores, [1]) * [0.0, 1.0]  # Each tag is a choice between two classes.
        return op.Gather(_calibrated(scores, head.calibration), 1, axis=1)
    return _with_choice_first(_calibrated(scores, head.calibration), scores, len(head.about["classes"]))


def _calibrated(scores: Value, calibration: Calibration | TagCalibration | None) -> Value:
    op = scores.graph
    if calibration is None:
        return op.Softmax(scores)
    if isinstance(calibration, TagCalibration):
        scale, power, noise = np.array([calibration.scales, calibration.powers, calibration.noises])[..., None]
        offsets = [0.0, 0.0]
    else:
        scale, power, noise = np.array([calibration.scale, calibration.power, calibration.noise])
        offsets = calibration.offsets
    log_gaps = op.Log(op.Clip(op.ReduceMax(scores, [-1]) - scores, *GAP_RANGE))
    penalties = op.Exp(op.Min((log_gaps - np.log(scale)) * power, MOST_LOG_PENALTY))
    return op.Add(op.Softmax(op.Sub(offsets, penalties)) * (1 - noise), noise / len(offsets))


def _with_choice_first(chances: Value, scores: Value, classes: int) -> Value:
    """Return the nearest probabilities in which the head's own choice, its best score, is the likeliest.

    With class weights it may not be. It is then levelled with the classes above it, at the highest mean that it has
    with any number of the likeliest others. In the usual case that mean is its own probability, and nothing changes.
    """
    op = chances.graph
    is_chosen = op.Equal(op.Range(0, classes, 1), op.ArgMax(scores))
    ranked, _ = op.largest(op.Where(is_chosen, 2.0, chances), classes)
    sums = op.CumSum(ranked, 0) - 2.0 + op.ReduceSum(op.Where(is_chosen, chances, 0.0))
    level = op.ReduceMax(sums / np.arange(1.0, classes + 1))
    return op.Where(is_chosen, level, op.Min(chances, level * (1 - _TIE_BREAK)))


def _unit_length(row: Value) -> Value:
    length = row.graph.ReduceL2(row)
    return row / row.graph.Where(length > np.float32(0), length, np.float32(1))


def _linear(row: Value, scorer: LinearScorer) -> Value:
    if scorer.thresholds is not None:
        row = (row.to(float) > scorer.thresholds.astype(float)).to(np.float32)
    elif scorer.centre is not None:
        row = row - scorer.centre.astype(np.float32)
        row = _unit_length(row) if scorer.normalise else row
    return row.graph.MatMul(scorer.coef.astype(np.float32), row).to(float) + scorer.intercept.astype(float)


def _linear_classes(row: Value, scorer: LinearScorer) -> Value:
    scores = _linear(row, scorer)
    return scores * [0.0, 1.0] if len(scorer.intercept) == 1 else scores


def _votes(row: Value, scorer: NeighbourScorer) -> tuple[Value, Value]:
    """Return the nearest rows' votes, and their labels."""
    op = row.graph
    cosines = op.MatMul(scorer.rows.astype(np.float32), _unit_length(row)).to(float)
    cosines, nearest = op.largest(cosines, min(scorer.k, len(scorer.rows)))
    votes = op.Exp((cosines - op.ReduceMax(cosines)) / float(scorer.temperature))
    return votes * op.Gather(scorer.weights.astype(float), nearest), op.Gather(scorer.labels, nearest)


def _neighbours(row: Value, scorer: NeighbourScorer) -> Value:
    op, (votes, labels) = row.graph, _votes(row, scorer)
    ballots = op.Equal(op.Unsqueeze(labels.to(np.int64), [1]), np.arange(int(scorer.labels.max()) + 1))
    return op.Log(votes @ ballots.to(float))


def _neighbour_tags(row: Value, scorer: NeighbourTagScorer) -> Value:
    op, (votes, labels) = row.graph, _votes(row, scorer)
    on, off = (op.Log(votes @ op.Max(labels.to(float) * sign, 0.0)) for sign in (1.0, -1.0))
    return op.Clip(on - off, -MOST_LOG_ODDS, MOST_LOG_ODDS)


_SCORES: dict[type[Scorer], Callable[[Value, Any], Value]] = {
    LinearScorer: _linear_classes,
    LinearTagScorer: _linear,
    NeighbourScorer: _neighbours,
    NeighbourTagScorer: _neighbour_tags,
}
