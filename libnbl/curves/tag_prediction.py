"""Held-out predictions for tags. Each tag is calibrated and judged as a question of two classes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.curves.confidence import TagCalibration
from libnbl.curves.cross_prediction import CrossPrediction, RowPredictions
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import predict_blocks
from libnbl.curves.suspects import suspect_labels
from libnbl.curves.targets import Tags, Target
from libnbl.heads.head import Head
from libnbl.heads.tag_labels import varying

_CALIBRATION_ROWS = 20_000


class TagCrossPrediction(CrossPrediction):
    """A row's confidence is the product of those of its answers: the chance that all are right, if independent."""

    target: Tags

    def __init__(self, evaluation: Evaluation, head: Head) -> None:
        self.evaluation, self.design, self.folds = evaluation, evaluation.design, evaluation.design.labelled_folds
        assert isinstance(self.design.target, Tags)
        self.target = self.design.target
        # Whether the other folds could teach each tag, for each row.
        self._is_learned = np.zeros_like(flags := self.target.flags)
        self._heads = {}
        for fold in np.unique(self.folds).tolist():
            train = np.flatnonzero(self.folds != fold)
            self._heads[fold] = evaluation.fit_on(head, train) if len(train) else None
            self._is_learned[self.folds == fold] = varying(flags[train])
        self.is_class_known = np.asarray(self._is_learned.any(axis=1))

    def predict(self, fold: int, rows: Integers) -> Iterator[tuple[Integers, Array, Floats]]:
        if (head := self._heads[fold]) is None:
            scores = np.zeros((len(rows), len(self.target.classes)))
            yield rows, scores > 0, scores
            return
        for block, found in predict_blocks(head, self.evaluation.features, self.target, rows, lambda *both: both):
            yield block, found.codes, 2.0 * found.codes - 1 if found.scores is None else found.scores

    @cached_property
    def _answers(self) -> tuple[Flags, Floats]:
        predicted, scores = np.empty_like(self.target.flags), np.empty(self.target.flags.shape, np.float32)
        for rows, flags, block in self._held_out(np.ones(len(predicted), bool)):
            predicted[rows], scores[rows] = flags, block
        return predicted, scores

    @cached_property
    def calibration(self) -> TagCalibration:
        rows = np.argsort(self.target.keys[: len(self.folds)])[:_CALIBRATION_ROWS]
        return TagCalibration.fit_tags(self._answers[1][rows], self.target.flags[rows], self._is_learned[rows])

    @cached_property
    def rows(self) -> RowPredictions:
        (predicted, scores), flags = self._answers, self.target.flags
        probabilities = self.calibration.probabilities(scores)
        confidence, own = (np.where(each, probabilities, 1 - probabilities) for each in (predicted, flags))
        own[~self._is_learned] = np.nan
        suspect = np.zeros(len(flags), bool)
        for tag, calibration in enumerate(self.calibration.by_tag):
            answers = flags[:, tag].astype(int), predicted[:, tag].astype(int)
            suspect |= suspect_labels(*answers, confidence[:, tag], own[:, tag], calibration)
        label_probability = np.where(self.is_class_known, np.nanprod(own, axis=1), np.nan)
        return RowPredictions(predicted, confidence.prod(axis=1), label_probability, suspect)

    @property
    def is_right(self) -> Flags:
        return np.asarray((self.rows.predicted == self.target.flags).all(axis=1))

    def margins(self, scores: Floats) -> Floats:
        return np.asarray(np.abs(scores).min(axis=1))

    def strata(self, scores: Floats) -> tuple[Floats, Floats]:
        """A row's stratum is its rarest tag, or else that of the rows with no tag."""
        order = np.argsort(self.target.flags.sum(axis=0), kind="stable")

        def chances(by_tag: Floats) -> Floats:
            has_none_so_far = np.cumprod(1 - by_tag[:, order], axis=1)
            return -np.diff(has_none_so_far, prepend=1, append=0)

        shares = chances(self.target.flags.astype(float)).mean(axis=0)
        return chances(self.calibration.probabilities(scores))[:, shares > 0], shares[shares > 0]


_KINDS: dict[type[Target], type[CrossPrediction]] = {Tags: TagCrossPrediction}


def cross_predict(evaluation: Evaluation, head: Head) -> CrossPrediction:
    """Predict every labelled row without it, in the way that suits the design's kind of label."""
    return _KINDS.get(type(evaluation.design.target), CrossPrediction)(evaluation, head)
