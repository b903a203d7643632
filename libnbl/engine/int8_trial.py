"""Decides whether a network may run in int8 on a dataset, by what that does to the heads' error on its labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.analysis.intervals import Errors, Scoring
from libnbl.analysis.metric import Metric
from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import NotConvertible
from libnbl.backbones.precision import encode_finite, first_that_agrees
from libnbl.cache.features import FeatureStore
from libnbl.curves.metrics import unpack_correct
from libnbl.curves.screening import Sample, sample_order
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.executor import Allocation
from libnbl.engine.extraction import Shard, in_reading_order, shard_batches, unload
from libnbl.errors import InputError
from libnbl.hashing import digest_values
from libnbl.heads import LogisticRegression, NaiveBayes, ShrinkageLDA

_ROWS, _ROWS_PER_CLASS, _MOST_ROWS, _LEAST_ROWS = 256, 4, 1024, 20
_CALIBRATION_IMAGES = 32
_GROWTH = 4  # Not less, because a new calibration means extracting every image again.
_MOST_RISE = 0.005
# A task that is very easy or very hard has the same error with almost any features, so they must also be alike.
_LEAST_MEAN_COSINE = 0.9
_HEADS = (NaiveBayes, LogisticRegression, ShrinkageLDA)
_ONE_STANDARD_ERROR = 0.68


class Verdict(NamedTuple):
    """The calibration to run with, which is empty if int8 is refused, and a clause that gives the evidence."""

    calibration: str
    reason: str


_TOO_FEW_LABELS = Verdict("", f"it takes at least {_LEAST_ROWS} labelled training images to judge it")


def known_verdict(store: FeatureStore, rows: pa.Table) -> Verdict | None:
    """Return an earlier verdict, if these rows include most of the images that it rests on, with the same labels.

    A trial that was short of images holds only until there are several times as many labels.
    """
    if (labelled := _count_labelled(rows)) < _LEAST_ROWS:
        return _TOO_FEW_LABELS
    for _, table in store.shelf("trials").tables():
        (record,), tried = table.to_pylist(), table["tried"][0].values
        is_outgrown = len(tried) < _ROWS and labelled >= _GROWTH * record.get("labelled", 0)
        if not is_outgrown and 2 * pc.sum(pc.is_in(tried, _labelled_ids(rows))).as_py() > len(tried):
            return Verdict(record["calibration"], record["reason"])
    return None


def _count_labelled(rows: pa.Table) -> int:
    return int(len(rows) - rows["label"].null_count)


def _labelled_ids(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(rows[name].cast(pa.string()) for name in ("pixels_id", "label")), " ")


@dataclass(frozen=True)
class Int8Trial:
    """A sample of the training rows, of a dataset with this many `labelled` rows.

    `shard` has the sample's rows in their order.
    """

    shard: Shard
    sample: Sample | None
    is_balanced: bool
    labelled: int

    @classmethod
    def of(cls, data: PreparedDataset, shard: Shard, metric: Metric) -> "Int8Trial":
        """Draw the sample. The `shard` may have any rows."""
        size, is_balanced = np.clip(_ROWS_PER_CLASS * len(data.classes), _ROWS, _MOST_ROWS), metric == "balanced_error"
        chosen = np.sort(sample_order(data.design, equal_classes=is_balanced)[:size])
        rows = data.rows.take(chosen)
        try:
            sample = Sample(data.design, chosen, rows["label"].to_pylist())
        except InputError:  # No class has two rows that are independent.
            sample = None
        return cls(replace(shard, rows=rows), sample, is_balanced, _count_labelled(data.rows))

    def run(self, allocation: Allocation) -> Verdict:
        """Reach a verdict. One that rests on the images is stored, so that later runs keep its calibration."""
        if allocation.gpus:
            return Verdict("", "int8 is for CPUs, and there is a GPU")
        if not self.sample or len(self.sample.scored) < _LEAST_ROWS:
            return _TOO_FEW_LABELS
        unload()
        try:
            verdict = self._judged(self.sample, allocation)
        except NotConvertible as error:
            verdict = Verdict("", str(error))
        tried = _labelled_ids(self.shard.rows).to_pylist()
        record = pa.Table.from_pylist([{"tried": tried, "labelled": self.labelled, **verdict._asdict()}])
        self.shard.stores[0].shelf("trials").add(digest_values(tried, self.labelled), record)
        return verdict

    def _judged(self, sample: Sample, allocation: Allocation) -> Verdict:
        from libnbl.backbones.openvino_encoder import OpenVinoEncoder, calibration_for

        backbone, rows = self.shard.backbone.on_this_node(), self.shard.rows
        first = self._batches(rows.slice(0, _CALIBRATION_IMAGES), allocation)
        if not (pixels := [each for _, each in first]):
            raise InputError(f"none of the images tried can be read, {rows['name'][0]} for one")
        calibration = calibration_for(backbone, pixels[0], allocation.cpus)  # type: ignore[arg-type]
        usual, int8 = (OpenVinoEncoder(backbone.quantised(each)) for each in ("", calibration))  # type: ignore[arg-type]
        usual.use_threads(allocation.cpus)
        int8.use_threads(allocation.cpus)
        precision = first_that_agrees(usual, pixels[0][: usual.batch_size], usual.fast_precisions())
        found: dict[str, tuple[Floats, Floats]] = {}
        for ids, batch in self._batches(rows, allocation):
            try:
                pairs = zip(encode_finite(usual, batch, precision), int8(batch, "int8"), strict=True)
            except RuntimeError as error:
                raise NotConvertible("OpenVINO cannot run it in int8") from error
            found |= zip(ids, pairs, strict=True)
        stand_in = next(iter(found.values()))  # For an unreadable image, which then costs both sides alike.
        exact, rounded = np.stack([found.get(each, stand_in) for each in rows["pixels_id"].to_pylist()], axis=1)
        edges = np.cumsum(usual.widths)[:-1]
        outputs = zip(np.hsplit(exact, edges), np.hsplit(rounded, edges), strict=True)
        is_spoilt, _, reason = max(self._harm(sample, *pair) for pair in outputs)
        return Verdict("" if is_spoilt else calibration, reason)

    def _batches(self, rows: pa.Table, allocation: Allocation) -> Iterator[tuple[list[str], Array]]:
        shard = replace(self.shard, rows=in_reading_order(rows))
        return shard_batches(shard, _CALIBRATION_IMAGES, allocation, {}, keep_small=False)

    def _harm(self, sample: Sample, exact: Floats, rounded: Floats) -> tuple[bool, float, str]:
        """Return whether int8 spoils one output, the rise in the heads' mean error, and the evidence in words."""
        centred = [each - exact.mean(axis=0) for each in (exact, rounded)]
        with np.errstate(all="ignore"):
            cosine = np.mean(np.vecdot(*centred) / np.prod(np.linalg.norm(centred, axis=2), axis=0))
        if not cosine >= _LEAST_MEAN_COSINE:
            return True, 1.0, f"its features have a mean cosine of only {cosine:.2f} to the float ones"
        before, after = (self._errors(sample, each) for each in (exact, rounded))
        rise = (after - before).difference(_ONE_STANDARD_ERROR)
        change = f"from {100 * before.mean:.1f} % to {100 * after.mean:.1f} %"
        reason = f"on {len(exact):,} labelled images it takes the heads' mean error {change}"
        return rise.value > _MOST_RISE and rise.sign > 0, rise.value, reason

    def _errors(self, sample: Sample, features: Floats) -> Errors:
        """Cross-validate each head, and average them, since one alone is too noisy to show half a point."""
        answers = sample.target.answers(self.shard.rows["label"].take(sample.scored), sample.target.classes)
        scoring = Scoring.of(sample.units, answers, is_balanced=self.is_balanced, is_cross_validated=False)
        by_head = []
        for kind in _HEADS:
            repeats = sample.score(kind(class_weight="balanced" if self.is_balanced else None), features)
            correct = np.array([unpack_correct(each["correct"], len(scoring.units)) for each in repeats])
            by_head.append(Errors.of(~correct, scoring))
        return Errors.average(by_head)
