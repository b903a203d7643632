"""A prediction for every labelled row, by a copy of the head that saw neither the row nor the rest of its unit."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.curves.acceptance import Acceptance
from libnbl.curves.confidence import Calibration, TagCalibration
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import predict_blocks
from libnbl.curves.suspects import suspect_labels
from libnbl.curves.targets import Predictions
from libnbl.heads.head import Head

_CALIBRATION_SCORES, _LEAST_CALIBRATION_ROWS = 1 << 19, 200


class RowPredictions(NamedTuple):
    """Arrays with an entry for each labelled row. `label_probability` is NaN if no other fold has the row's class."""

    predicted: Array
    confidence: Floats
    label_probability: Floats
    suspect: Flags


def _with_scores(class_count: int, rows: Integers, found: Predictions) -> tuple[Integers, Array, Floats]:
    """Return the rows, their classes and their scores. A head that has no scores gives its answer 1 and the rest 0."""
    if found.scores is None:
        return rows, found.codes, np.asarray(found.codes[:, None] == np.arange(class_count), float)
    return rows, found.codes, found.scores


def _with_probabilities(
    calibration: Calibration, codes: Integers, rows: Integers, found: Predictions
) -> tuple[Integers, Array, Floats, Floats]:
    """Return the rows, their classes, and the calibrated probabilities of those classes and of the rows' labels."""
    probabilities = calibration.probabilities(_with_scores(len(calibration.offsets), rows, found)[2])
    places = np.arange(len(rows))
    return rows, found.codes, probabilities[places, found.codes], probabilities[places, codes[rows]]


class CrossPrediction:
    """The head, fitted once without each fold of the labelled rows. `folds` has each row's fold."""

    def __init__(self, evaluation: Evaluation, head: Head) -> None:
        self.evaluation, self.design, self.target = evaluation, evaluation.design, evaluation.design.target
        self.folds, codes = self.design.labelled_folds, self.target.codes
        self.is_class_known = np.zeros(len(codes), bool)
        self._heads: dict[int, Head | None] = {}
        for fold in np.unique(self.folds).tolist():
            train = np.flatnonzero(self.folds != fold)
            known = np.unique(codes[train])
            self._heads[fold] = evaluation.fit_on(head, train) if len(known) > 1 else None
            self.is_class_known |= (self.folds == fold) & np.isin(codes, known) & (len(known) > 1)

    def predict(self, fold: int, rows: Integers) -> Iterator[tuple[Integers, Array, Floats]]:
        """Yield blocks of these rows, with the classes and the scores that one fold's head gives them."""
        return self._predict(fold, rows, partial(_with_scores, len(self.target.classes)))

    def _predict[Kept](
        self, fold: int, rows: Integers, keep: Callable[[Integers, Predictions], Kept]
    ) -> Iterator[Kept]:
        if (head := self._heads[fold]) is None:  # The other folds have one class between them, or no rows.
            only = np.append(self.target.codes[self.folds != fold], 0)[0]
            return (keep(block, Predictions(np.full(len(block), only), None)) for block in self.target.blocks(rows))
        return predict_blocks(head, self.evaluation.features, self.target, rows, keep)

    def _held_out(self, is_wanted: Flags) -> Iterator[tuple[Integers, Array, Floats]]:
        for fold in np.unique(self.folds[is_wanted]).tolist():
            yield from self.predict(fold, np.flatnonzero(is_wanted & (self.folds == fold)))

    @cached_property
    def calibration(self) -> Calibration | TagCalibration:
        """The calibration of the held-out scores, from a sample of the rows if there are many scores."""
        return self._class_calibration

    @cached_property
    def _class_calibration(self) -> Calibration:
        codes = self.target.codes
        most = max(_LEAST_CALIBRATION_ROWS, _CALIBRATION_SCORES // len(self.target.classes))
        # Rows are sampled by key, which keeps a sequence whole.
        keys = self.target.keys[: len(codes)]
        last_key = np.sort(keys[self.is_class_known])[:most].max(initial=0)
        is_sampled = np.isin(keys, keys[self.is_class_known & (keys <= last_key)])
        scores: list[Floats] = [np.empty((0, len(self.target.classes)))]
        truth = [codes[:0]]
        for rows, _, block in self._held_out(is_sampled):
            scores.append(block[self.is_class_known[rows]])
            truth.append(codes[rows[self.is_class_known[rows]]])
        return Calibration.fit(np.concatenate(scores), np.concatenate(truth), np.bincount(codes))

    @cached_property
    def rows(self) -> RowPredictions:
        codes = self.target.codes
        predicted, confidence, own = np.empty(len(codes), np.int32), np.empty(len(codes)), np.empty(len(codes))
        keep = partial(_with_probabilities, self._class_calibration, codes)
        for fold in np.unique(self.folds).tolist():
            for rows, *found in self._predict(fold, np.flatnonzero(self.folds == fold), keep):
                predicted[rows], confidence[rows], own[rows] = found
        own[~self.is_class_known] = np.nan
        suspect = suspect_labels(codes, predicted, confidence, own, self._class_calibration)
        return RowPredictions(predicted, confidence, own, suspect)

    @property
    def is_right(self) -> Flags:
        return np.asarray(self.rows.predicted == self.target.codes)

    def margins(self, scores: Floats) -> Floats:
        """Say how far each row's scores are from giving another answer."""
        best = np.partition(scores, -2, axis=1)
        return best[:, -1] - best[:, -2]

    def strata(self, scores: Floats) -> tuple[Floats, Floats]:
        """Give each row's probability of being in each stratum, here a class, and the strata's shares of the labels."""
        return self.calibration.probabilities(scores), np.bincount(self.target.codes) / len(self.target.codes)

    def acceptance(self, *, is_test_given: bool) -> Acceptance:
        """Find the accuracies that the rows picked at random support.

        If a test part was given, only it is taken to be like new data: the training part may be augmented, or easier.
        """
        rows = self.design.test if is_test_given else self.design.labelled
        rows, is_unfamiliar = rows[self.design.is_random[rows]], self.evaluation.familiarity.is_unfamiliar
        is_right, units = self.is_right, self.design.whole_units
        return Acceptance.fit(self.rows.confidence[rows], is_right[rows], ~is_unfamiliar[rows], units[rows])
