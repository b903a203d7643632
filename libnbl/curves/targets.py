"""What a label means: how labels are encoded, how subsets of them are drawn, and how predictions are scored."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.blocks.rows import rows_per_block
from libnbl.curves import metrics
from libnbl.curves.confidence import Calibration, TagCalibration
from libnbl.curves.subsets import Sampler, Sampling, SequenceSampler, TagSampler
from libnbl.curves.tag_metrics import tag_error_metrics, tag_probability_metrics, tag_ranking_metrics
from libnbl.datasets.dataset import split_tags
from libnbl.datasets.labels import MAX_CLASSES
from libnbl.datasets.tags import write_tags, written_tags
from libnbl.errors import InputError, some
from libnbl.hashing import digest_bytes, digest_values
from libnbl.heads.head import Head
from libnbl.heads.one_class import OneClass
from libnbl.heads.pool import Pool
from libnbl.heads.tag_labels import rarest_tags, varying
from libnbl.solvers.chains import run_lengths

MOST_SCORES_FOR_AUROC = 1 << 25
MAX_TAG_ANSWERS = 30_000_000

# Arrays with an entry for each scored row.
RowStatistics = dict[str, Array]


class Predictions(NamedTuple):
    """Each row's predicted class and, if the head gives them, its scores.

    If `has_probabilities`, those are the scores' softmax. Otherwise the scores are margins, which only rank. For tags,
    `codes` has a flag for every row and tag, and the scores are log odds.
    """

    codes: Array
    scores: Floats | None
    has_probabilities: bool = True


class Target:
    """One class for each row. Other kinds of label are subclasses, listed in `TARGETS`.

    `labels` has the training rows first, and every class must occur among those `train_count` rows. `keys` gives
    each row a 64-bit name that is the same for copies of it. `codes` numbers each row's class within `classes`.
    """

    # What a size counts.
    size_unit: ClassVar[str] = "labels"
    # Whether a row can be left out on its own, as when its image has two labels.
    has_independent_rows: ClassVar[bool] = True
    # Whether the metric `auto` may take the balanced error.
    may_balance_classes: ClassVar[bool] = True
    # What `classes` names, and whether a row has exactly one of them. Pools and the papers' theory need that.
    noun: ClassVar[str] = "classes"
    is_single_label: ClassVar[bool] = True
    # What turns a saved head's scores into probabilities.
    calibration: ClassVar[type[Calibration | TagCalibration]] = Calibration

    def __init__(self, labels: Sequence[Any], train_count: int, keys: Array) -> None:
        known = set(labels[:train_count])
        if any(label is None or label != label for label in set(labels)):
            raise InputError("some labels are missing; leave those rows out")
        if not 2 <= len(known) <= MAX_CLASSES:
            raise InputError(f"the training rows have {len(known):,} classes; 2 to {MAX_CLASSES:,} are needed")
        if unknown := sorted(map(repr, set(labels[train_count:]) - known)):
            raise InputError(f"the test rows have a class with no training rows: {some(unknown)}")
        self.classes, self.train_count, self.keys = sorted(known), train_count, keys
        numbers = {label: number for number, label in enumerate(self.classes)}
        self.codes: Integers = np.array([numbers[label] for label in labels])

    @staticmethod
    def as_written(labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Turn a dataset's labels into the text that tables show, and that the constructor takes."""
        return labels

    @staticmethod
    def in_words(label: str) -> str:
        """Word a written label for a reader."""
        return label

    @staticmethod
    def strata(labels: list[str]) -> list[str]:
        """Name the stratum of each label, which a split keeps in proportion."""
        return labels

    @staticmethod
    def answers(labels: pa.ChunkedArray, classes: Sequence[str]) -> Array:
        """Number the right answer to each question about each row, (rows, questions). A class is one question."""
        return np.asarray(pc.index_in(labels.cast(pa.string()), pa.array(classes, pa.string())).to_numpy()[:, None])

    @staticmethod
    def count(answers: Array, class_count: int) -> Integers:
        """Count the rows of each class, given their `answers`."""
        return np.bincount(answers[:, 0], minlength=class_count)

    @staticmethod
    def labels_for(codes: Array, classes: Sequence[str]) -> pa.Array:
        """Write the `codes` of some predictions as labels."""
        return pa.array(classes, pa.string()).take(codes)

    def counts(self, rows: Integers) -> Integers:
        """Count these rows by class."""
        return np.bincount(self.codes[rows], minlength=len(self.classes))

    def fit(self, head: Head, features: Floats, rows: Integers, pool: Pool | None = None) -> Head:
        """Fit a copy of the head on these rows. The copy takes unscaled features."""
        if not head.knows_classes and not np.ptp(self.codes[rows]):
            return OneClass(int(self.codes[rows[0]]))
        copy = head.for_classes(self.classes)
        return copy.fit_rows(features, self.codes, rows, pool=pool, lengths=self.lengths(rows))

    def predict(self, fitted: Head, inputs: Floats, rows: Integers) -> Predictions:
        """Predict these rows from their features, `inputs`, with a score for every class."""
        indices, scores = fitted.predict_rows(inputs, self.lengths(rows))
        if scores is not None and len(fitted.classes_) < len(self.classes):  # A subset may lack a class.
            scores, known = np.full((len(rows), len(self.classes)), -np.inf), scores
            scores[:, fitted.classes_] = known
        return Predictions(fitted.classes_[indices], scores, fitted.gives_probabilities)

    def digests(self) -> Array:
        """Name each row's label by two 64-bit words, which do not depend on the other classes."""
        names = np.array([digest_values(str(name)) for name in self.classes], "S16")
        return names[self.codes].view(np.uint64).reshape(-1, 2)

    def sampler(self, sampling: Sampling, equal_classes: bool) -> Sampler:
        """Build the sampler of the training rows, which are sorted by key."""
        return Sampler(self.codes[: self.train_count], self._distinct_keys(), self.classes, sampling, equal_classes)

    def _distinct_keys(self) -> Array:
        """Give copies of one training row different keys, or they would always be drawn together."""
        keys = self.keys[: self.train_count]
        _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
        return np.asarray(keys + (np.arange(len(keys)) - first[copy_of]).astype(np.uint64))

    def lengths(self, rows: Integers) -> Integers | None:
        """Give the lengths of the runs of these rows that form one example. None means that each row is one."""
        return None

    def check_head(self, label: str, head: Head) -> None:
        """Refuse a head that cannot learn this kind of label, or whose class weights name an unknown class."""
        if reason := self._objection_to(head):
            raise InputError(f"the head {label} {reason}")
        head.for_classes(self.classes)

    def _objection_to(self, head: Head) -> str | None:
        return "needs a feature table with the columns sequence and position" if head.uses_sequences else None

    def blocks(self, rows: Integers, width: int = 1) -> Iterator[Integers]:
        """Cut the rows into blocks whose `width` features and whose scores take little memory."""
        size = rows_per_block(width, len(self.classes))
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def row_statistics(self, rows: Integers, predictions: Predictions, scored_count: int) -> RowStatistics:
        """Reduce a block's predictions to what `metrics` needs. `scored_count` is the number of rows in all blocks."""
        statistics = {"predicted": predictions.codes}
        if predictions.scores is not None:
            statistics |= metrics.rank_statistics(predictions.scores, self.codes[rows])
            if predictions.has_probabilities:
                statistics |= metrics.probability_statistics(predictions.scores, self.codes[rows])
            if scored_count * len(self.classes) > MOST_SCORES_FOR_AUROC:
                del statistics["scores"]
        return statistics

    def metrics(self, rows: Integers, statistics: RowStatistics) -> dict[str, Any]:
        """Compute a fit's metrics and details, as named in `METRIC_SCHEMA` and `DETAIL_SCHEMA`."""
        truth, predicted = self.codes[rows], statistics["predicted"]
        return {
            **metrics.error_metrics(predicted, truth),
            **metrics.score_metrics(statistics, truth),
            "correct": np.packbits(predicted == truth).tobytes(),
            "confusions": metrics.commonest_confusions(predicted, truth).tobytes(),
        }


class Sequences(Target):
    """Rows are tokens with one class each, and a run of equal `keys` is a sequence, which is never cut."""

    size_unit = "sequences"
    has_independent_rows = False
    may_balance_classes = False

    def sampler(self, sampling: Sampling, equal_classes: bool) -> Sampler:
        rows = slice(self.train_count)
        return SequenceSampler(self.codes[rows], self.keys[rows], self.classes, sampling, equal_classes)

    def lengths(self, rows: Integers) -> Integers:
        # A test sequence may be a copy of the training sequence before it, and so have its key.
        return run_lengths(self.keys[rows] + (rows >= self.train_count))

    def _objection_to(self, head: Head) -> None:
        """Any head can label tokens, if only one by one."""

    def blocks(self, rows: Integers, width: int = 1) -> Iterator[Integers]:
        ends = np.cumsum(self.lengths(rows))
        block = ends // rows_per_block(width, len(self.classes))
        return iter(np.split(rows, ends[:-1][np.diff(block) > 0]))

    def metrics(self, rows: Integers, statistics: RowStatistics) -> dict[str, Any]:
        correct = statistics["predicted"] == self.codes[rows]
        return super().metrics(rows, statistics) | {
            "sequence_error": metrics.sequence_error(correct, self.lengths(rows))
        }


class Tags(Target):
    """Any number of tags for each row, each of which is a question with the answer yes or no.

    `labels` are as `write_tags` gives them, or else a table of flags. `classes` names the tags, and `flags` is
    (rows, tags). `codes` numbers each row's stratum: its tag that is rarest among the training rows.
    """

    may_balance_classes = is_single_label = False
    noun = "tags"
    calibration = TagCalibration

    def __init__(self, labels: Sequence[str] | Flags, train_count: int, keys: Array) -> None:
        self.classes = list(range(labels.shape[1])) if isinstance(labels, np.ndarray) else _tags_in(labels)
        self.flags = (
            labels if isinstance(labels, np.ndarray) else self.answers(pa.chunked_array([labels]), self.classes)
        )
        if not varying(self.flags[:train_count]).any():
            raise InputError("no tag can be learned, since every training row has the same tags")
        self.train_count, self.keys = train_count, keys
        self.codes = rarest_tags(self.flags, self.flags[:train_count].sum(axis=0))

    @staticmethod
    def as_written(labels: pa.ChunkedArray) -> pa.ChunkedArray:
        known = labels.drop_null().unique()
        written = pa.array([write_tags(split_tags(label)) for label in known.to_pylist()], pa.string())
        return written.take(pc.index_in(labels, known))

    @staticmethod
    def in_words(label: str) -> str:
        return ", ".join(written_tags(label)) or "no tag"

    @staticmethod
    def strata(labels: list[str]) -> list[str]:
        flags = Tags.answers(pa.chunked_array([labels], pa.string()), _tags_in(labels))
        return list(map(str, rarest_tags(flags, flags.sum(axis=0)))) if flags.size else labels

    @staticmethod
    def answers(labels: pa.ChunkedArray, classes: Sequence[str]) -> Flags:
        if len(labels) * len(classes) > MAX_TAG_ANSWERS:
            raise InputError(
                f"{len(labels):,} labelled rows x {len(classes):,} tags is past the limit of {MAX_TAG_ANSWERS:,}; "
                "keep fewer rows or tags"
            )
        known, numbers = labels.unique(), {tag: number for number, tag in enumerate(classes)}
        flags = np.zeros((len(known), len(classes)), bool)
        for row, label in zip(flags, known.to_pylist(), strict=True):
            row[[numbers[tag] for tag in written_tags(label)]] = True
        return np.asarray(flags[pc.index_in(labels, known).to_numpy()])

    @staticmethod
    def count(answers: Array, class_count: int) -> Integers:
        return np.asarray(answers.sum(axis=0))

    @staticmethod
    def labels_for(codes: Array, classes: Sequence[str]) -> pa.Array:
        return pa.array([write_tags(list(compress(classes, row))) for row in codes], pa.string())

    def counts(self, rows: Integers) -> Integers:
        return self.count(self.flags[rows], len(self.classes))

    def fit(self, head: Head, features: Floats, rows: Integers, pool: Pool | None = None) -> Head:
        return head.for_classes(self.classes).fit_tag_rows(features, self.flags, rows)

    def predict(self, fitted: Head, inputs: Floats, rows: Integers) -> Predictions:
        return Predictions(*fitted.predict_rows(inputs), fitted.gives_probabilities)

    def digests(self) -> Array:
        """Name each row's answers. They depend on which tags there are, since a row answers for all."""
        tags = digest_values(*self.classes).encode()
        names = np.array([digest_bytes(tags + row.tobytes()) for row in np.packbits(self.flags, axis=1)], "S16")
        return names.view(np.uint64).reshape(-1, 2)

    def sampler(self, sampling: Sampling, equal_classes: bool) -> Sampler:
        codes, flags = self.codes[: self.train_count], self.flags[: self.train_count]
        return TagSampler(codes, self._distinct_keys(), self.classes, sampling, equal_classes, flags=flags)

    def _objection_to(self, head: Head) -> str | None:
        return None if head.takes_tags else "takes one class for each row; for tags use nb, lr, lr-cv or auto"

    def row_statistics(self, rows: Integers, predictions: Predictions, scored_count: int) -> RowStatistics:
        if predictions.scores is None:
            return {"predicted": predictions.codes}
        if np.isnan(predictions.scores).any():
            raise FloatingPointError("the scores are not numbers")
        log_odds = {"log_odds": predictions.scores} if predictions.has_probabilities else {}
        return {"predicted": predictions.codes, "scores": predictions.scores} | log_odds

    def metrics(self, rows: Integers, statistics: RowStatistics) -> dict[str, Any]:
        truth, predicted = self.flags[rows], statistics["predicted"]
        return {
            **tag_error_metrics(predicted, truth),
            **(tag_ranking_metrics(statistics["scores"], truth) if "scores" in statistics else {}),
            **(tag_probability_metrics(statistics["log_odds"], truth) if "log_odds" in statistics else {}),
            "correct": np.packbits(predicted == truth).tobytes(),
        }


def _tags_in(labels: Sequence[str]) -> list[Any]:
    return sorted({tag for label in set(labels) for tag in written_tags(label)})


# By the name that a `Dataset` gives as its `target`.
TARGETS: dict[str, type[Target]] = {"classes": Target, "sequences": Sequences, "tags": Tags}
