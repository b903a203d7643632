"""A dataset with class names and no labels. It has no curve and no error, but heads can still be fitted and saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from libnbl.arrays import Integers
from libnbl.cache.versions import FITTING_VERSION
from libnbl.config.keys import DatasetSpec
from libnbl.config.study import Study
from libnbl.curves.design import Design, Fold
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import Outcome
from libnbl.curves.targets import Target
from libnbl.datasets import Dataset, added_tables, open_dataset, open_to_label
from libnbl.engine.data.dataset import PreparedDataset, content_ids
from libnbl.engine.data.preparation import with_roles, without_unreadable
from libnbl.engine.data.survey import Survey
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.final_fit import FinalFit
from libnbl.engine.fits import fit_cost
from libnbl.engine.work import Cost, Work
from libnbl.errors import InputError, NoLabels
from libnbl.hashing import digest_values
from libnbl.heads.head import Head
from libnbl.results.saved_head import pack_table, pack_weights

_WITHHELD = "no image has a label to check the answers against; label 20 or more at random, as nbl label helps you to"
_SAMPLED_ROWS = 1000
_NO_PREDICTIONS = pa.schema(
    {"predicted": pa.string(), "confidence": pa.float64(), "suspect": pa.bool_(), "label_probability": pa.float64()}
).empty_table()


class _NamedClasses(Target):
    """Classes that are known only by their names."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.train_count = sorted(classes), 0
        self.codes, self.keys = np.zeros(0, np.intp), np.zeros(0, np.uint64)

    def _objection_to(self, head: Head) -> str | None:
        return None if head.knows_classes else "needs labels, and there are none; use auto or zero-shot"


class _PoolDesign(Design):
    """Every row is in the pool, so nothing is drawn and nothing is scored."""

    def __init__(self, target: Target, ids: Integers) -> None:
        super().__init__(target, (0, 0, 0, len(ids)), ids=ids)
        self.is_cross_validated = False

    def folds(self, seed: int) -> list[Fold]:
        return []

    def _rows_to_cross_validate(self) -> Integers:
        return self.test

    def _grid(self, *asked_for: Sequence[int] | None) -> list[int]:
        return []


@dataclass(frozen=True)
class NamesFit(FinalFit):
    """The saved head, fitted on the names and the pool."""

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator[Work]:
        shelf = feature_set.shelf("heads", feature_set.data.design.digest_of_all, FITTING_VERSION)
        for label, head in feature_set.heads.items():
            yield cls(
                digest_values(feature_set.identity(head)), shelf, feature_set.names | {"head": label}, head, False
            )

    def cost(self, design: Design, width: int) -> Cost:
        return fit_cost(self.head, 0, width, len(design.target.classes), 0, design.row_count)

    def run(self, evaluation: Evaluation) -> Outcome:
        design = evaluation.design
        head, unlabelled = self.head.for_classes(design.target.classes), np.full(design.row_count, -1)
        # Rows are in the order of their content's digests, so the first ones are a random sample.
        fitted = head.fit_rows(evaluation.features, unlabelled, design.unlabelled[:_SAMPLED_ROWS], pool=evaluation.pool)
        return {
            "weights": pack_weights(fitted.scorer()),
            "rows": pack_table(_NO_PREDICTIONS),
            "about": "{}",
            "bias": None,
        }


class NamedPool(PreparedDataset):
    """A dataset whose rows are all unlabelled, and whose classes are those of its `class_names`."""

    def kinds_of_work(self, usual: Sequence[type[Work]]) -> Sequence[type[Work]]:
        return [NamesFit]


def open_named(spec: DatasetSpec) -> Dataset:
    """Read a dataset, which need have no labels if it has class names."""
    try:
        return open_dataset(spec.name, spec)
    except NoLabels:
        if not spec.class_names:
            raise
        return open_to_label(spec.name, spec, added_tables(spec.name, spec), spec.class_names)


def is_named_pool(spec: DatasetSpec, survey: Survey) -> bool:
    return bool(spec.class_names) and survey.source.rows["label"].null_count == len(survey.source.rows)


def prepare_named_pool(spec: DatasetSpec, survey: Survey, study: Study, unreadable: Mapping[str, str]) -> NamedPool:
    if len(spec.class_names or ()) < 2:
        raise InputError("no row has a label; label some, or give class_names for two or more classes")
    notes = [*survey.source.notes, "No row has a label, so the heads learn from the class names alone."]
    rows = with_roles(survey.source.rows).append_column("copy", pa.nulls(len(survey.source.rows), pa.int32()))
    if not len(rows := without_unreadable(rows, unreadable, study.skip_unreadable, notes).sort_by("id")):
        raise InputError("no image can be read")
    design = _PoolDesign(_NamedClasses(list(spec.class_names or ())), content_ids(rows["id"]))
    return NamedPool(spec, survey, rows, design, None, False, notes, withheld=_WITHHELD)
