"""Chooses the backbones that get the full study: try all on a sample, drop those behind, and double the sample."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from libnbl.analysis.intervals import Errors, Scoring
from libnbl.analysis.metric import Metric
from libnbl.cache.features import Features
from libnbl.cache.shelf import Shelf
from libnbl.cache.versions import FITTING_VERSION
from libnbl.curves.design import FOLDS
from libnbl.curves.fitting import Outcome
from libnbl.curves.metrics import unpack_correct
from libnbl.curves.screening import Sample, sample_order
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.fits import fit_cost
from libnbl.engine.sources import Extraction
from libnbl.engine.work import Agenda, Cost, Work
from libnbl.hashing import digest_values
from libnbl.heads import ShrinkageLDA
from libnbl.heads.head import Head
from libnbl.results.record import DroppedBackbone

_FIRST_ROWS, _FIRST_ROWS_PER_CLASS = 100, 4
# A doubling may extract this share of the dataset's images for the backbones beyond the shortlist's length. Backbones
# that tie would otherwise all go on to the end, and save nothing.
_SHARE_PER_DOUBLING = 1 / 6


@dataclass(frozen=True)
class Screening(Work):
    """One head, cross-validated on a sample with one output of one backbone."""

    head: Head
    sample: Sample
    features: Features

    name, activity = "screen", "Comparing backbones"
    schema = pa.schema({"correct": pa.list_(pa.binary()), "log_loss": pa.float64()})

    def cost(self, design: None, width: int) -> Cost:
        rows = self.sample.target.train_count
        one = fit_cost(self.head, rows, self.features.width, len(self.sample.target.classes), rows)
        return one._replace(seconds=FOLDS * one.seconds)

    def run(self, evaluation: None) -> Outcome:
        repeats = self.sample.score(self.head, self.features.take(np.arange(self.sample.target.train_count)))
        log_loss = np.mean([each["log_loss"] for each in repeats])  # It orders backbones whose errors are equal.
        return {"correct": [each["correct"] for each in repeats], "log_loss": log_loss}


class Round(NamedTuple):
    """The comparison on one sample of `size` rows: the images that each backbone is yet to see, and then the fits."""

    size: int
    extractions: list[Extraction]
    agenda: Agenda


class Shortlist:
    """One dataset's choice of `length` backbones, as far as the cache has taken it.

    Nothing but the rows' content and the stored fits enters the choice. So the rounds are replayed from the start each
    time, and a rerun or a resumed run comes to the same choice.

    `dropped` lists the backbones that are out so far, and `round` is the next comparison. That is None once the choice
    is made, and also while the split is provisional.
    """

    def __init__(self, extractions: Mapping[str, Extraction], length: int, cache: Shelf) -> None:
        self.extractions, self.length, self._cache = extractions, length, cache
        self.dropped: list[DroppedBackbone] = []
        self.round: Round | None = None

    @property
    def remaining(self) -> list[str]:
        dropped = {each.backbone for each in self.dropped}
        return [label for label in self.extractions if label not in dropped]

    @property
    def is_decided(self) -> bool:
        return len(self.remaining) <= self.length

    def expected_share(self, backbone: str) -> float:
        """Guess the share of a backbone's full study that will be run. The samples cost about half of one study."""
        return min(1.0, (self.length + 0.5) / len(self.remaining)) if backbone in self.remaining else 0.0

    def read_cache(self, data: PreparedDataset, metric: Metric) -> None:
        """Replay the rounds whose fits are stored, and set up the first of the others."""
        self.dropped, self.round = [], None
        if data.is_provisional:
            return
        is_balanced = metric == "balanced_error"
        # One fixed head that has a closed form, since the study's own would cost more than the images.
        head = ShrinkageLDA(class_weight="balanced" if is_balanced else None)
        order = sample_order(data.design, equal_classes=is_balanced)
        size = max(_FIRST_ROWS, _FIRST_ROWS_PER_CLASS * len(data.classes))
        while not self.is_decided:
            rows = np.sort(order[:size])
            part = replace(data, rows=data.rows.take(rows))
            sample = Sample(data.design, rows, part.rows["label"].to_pylist())
            current = self._round(part, sample, head)
            if current.agenda.unfinished():
                self.round = current
                return
            answers = sample.target.answers(part.rows["label"].take(sample.scored), sample.target.classes)
            scoring = Scoring.of(sample.units, answers, is_balanced=is_balanced, is_cross_validated=True)
            # Counted before unreadable images are left out, since a first run finds those only later.
            spare = int(_SHARE_PER_DOUBLING * len(data.source.rows) / size) if size < len(order) else 0
            self._drop(data.spec.label, current, scoring, self.length + spare)
            size *= 2

    def _round(self, part: PreparedDataset, sample: Sample, head: Head) -> Round:
        extractions, work = [copy(self.extractions[label]) for label in self.remaining], []
        for extraction in extractions:
            extraction.read_cache(part)
            for features in extraction.features:
                shelf = self._cache / "screening" / digest_values(features.key, FITTING_VERSION)
                key = digest_values(features.key, head.identity(), sample.digest)
                work.append(Screening(key, shelf, {"backbone": extraction.spec.label}, head, sample, features))
        return Round(len(part.rows), extractions, Agenda(work))

    def _drop(self, dataset: str, finished: Round, scoring: Scoring, most: int) -> None:
        """Drop the backbones that the paired test puts behind the leader, and then the last ones until `most` remain.

        A backbone with several outputs is as good as its best one.
        """
        scored = []
        for work in finished.agenda.work:
            outcome = finished.agenda.outcomes[work.key]
            mistakes = ~np.array([unpack_correct(bits, len(scoring.units)) for bits in outcome["correct"]])
            scored.append((Errors.of(mistakes, scoring), outcome["log_loss"], work.key, work.cell["backbone"]))
        ranked: dict[str, Errors] = {}
        for errors, *_, label in sorted(scored, key=lambda entry: (entry[0].mean, *entry[1:3])):
            ranked.setdefault(label, errors)
        leader = next(iter(ranked))
        margins = {label: (errors - ranked[leader]).difference() for label, errors in ranked.items()}
        tied = [label for label, margin in margins.items() if not margin.sign]
        kept = [*tied, *(label for label in ranked if label not in tied)][: np.clip(len(tied), self.length, most)]
        self.dropped += [
            DroppedBackbone(
                dataset=dataset,
                backbone=label,
                images=finished.size,
                error=ranked[label].mean,
                leader=leader,
                margin=margin.value,
                low=margin.low,
                high=margin.high,
            )
            for label, margin in reversed(margins.items())
            if label not in kept
        ]
