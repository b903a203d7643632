"""`bounds = true`: the work that computes both papers' bounds beside each fit."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Integers
from libnbl.blocks.rows import subset
from libnbl.cache.shelf import Shelf
from libnbl.config.study import Study
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import CELL_SCHEMA, Outcome
from libnbl.datasets.sequences import COPIES_GROUP
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.fits import Fit
from libnbl.engine.work import Cost, Work
from libnbl.errors import InputError
from libnbl.heads.linear import LinearHead
from libnbl.papers.consistency import consistency_on_mixture
from libnbl.theory.fitted import BOUNDS_VERSION, DELTA, head_bounds
from libnbl.theory.li_liu import held_out_bound

_BOUND = {"name": pa.string(), "kind": pa.string(), "value": pa.float64(), "vacuous": pa.bool_()}
_CONSISTENCY = {"head": pa.string(), "m": pa.int64(), "seed": pa.int64()} | dict.fromkeys(
    ("excess_error", "excess_log_loss", "bound"), pa.float64()
)


@dataclass(frozen=True)
class BoundedFit(Fit):
    """A fit that also computes its head's bounds, while the head is at hand."""

    version = (Fit.version, BOUNDS_VERSION)
    schema = Fit.schema.append(pa.field("bounds", pa.list_(pa.struct(_BOUND))))
    tables: ClassVar = Fit.tables | {"bounds": pa.schema([*CELL_SCHEMA, *pa.schema(_BOUND)])}

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator[Work]:
        if pc.any(pc.invert(pc.starts_with(feature_set.data.rows["group"], COPIES_GROUP))).as_py():
            raise InputError("the bounds hold for independent rows, and rows that share a group are not; turn them off")
        if not feature_set.data.design.target.is_single_label:
            raise InputError("the bounds hold for one class for each row, and not for tags; turn them off")
        return super().for_features(feature_set)

    def cost(self, design: Design, width: int) -> Cost:
        cost, scores = super().cost(design, width), 48 * design.rows_in(self.cell["m"]) * len(design.target.classes)
        return cost._replace(memory=cost.memory + scores, least_memory=cost.least_memory + scores)

    def run(self, evaluation: Evaluation) -> Outcome:
        design, target, m, seed = evaluation.design, evaluation.design.target, self.cell["m"], self.cell["seed"]
        (outcome, fitted), ((rows, test),) = evaluation.score(self.head, m, seed), design.trials(m, seed)
        if (sequences := target.lengths(test)) is None:
            # A draw that is repeated until it has every class makes a rare sample at most this much likelier.
            tested, error, delta = len(test), outcome["error"], DELTA * chance_of_every_class(design.sampler.counts, m)
        else:
            tested, error, delta = len(sequences), outcome["sequence_error"], DELTA
        results = [held_out_bound(round(error * tested), tested, DELTA)]
        # The theorems are about a linear scorer of every class.
        if isinstance(fitted, LinearHead) and len(fitted.classes_) == len(target.classes):
            taken = subset(evaluation.features, rows)
            results += head_bounds(fitted, taken, target.codes[rows], target.lengths(rows), delta)
        finite = (each for each in results if math.isfinite(each.value))
        return outcome | {"bounds": [{name: getattr(each, name) for name in _BOUND} for each in finite]}

    def rows(self, table: str, outcome: Outcome) -> Iterable[dict[str, Any]]:
        if table == "bounds":
            return [self.cell | bound for bound in outcome.get("bounds", ())]
        return super().rows(table, outcome)


@dataclass(frozen=True)
class CheckConsistency(Work):
    """The consistency bound on the Gaussian mixture, which is the same for every study."""

    name = "check_consistency"
    schema = pa.schema({"fits": pa.list_(pa.struct(_CONSISTENCY))})
    tables: ClassVar = {"consistency": pa.schema(_CONSISTENCY)}

    @classmethod
    def for_study(cls, study: Study, cache: Shelf) -> Iterator[Work]:
        yield cls("consistency", cache / "consistency" / str(BOUNDS_VERSION), {})

    def cost(self, design: None, width: int) -> Cost:
        return Cost(0.5)

    def run(self, evaluation: None) -> Outcome:
        return {"fits": list(consistency_on_mixture())}

    def rows(self, table: str, outcome: Outcome) -> Iterable[dict[str, Any]]:
        return list(outcome.get("fits", ()))


def chance_of_every_class(counts: Integers, m: int) -> float:
    """Compute the chance that one uniform draw of m rows, from classes of these sizes, has every class.

    Keep each row with chance m / rows: it is the chance of m rows and no empty class, over that of m rows.
    Both are coefficients of generating functions, read off their values on the unit circle.
    """
    rows = int(counts.sum())
    kept, circle = m / rows, np.exp(2j * np.pi * np.arange(rows + 1) / (rows + 1))
    one_row = 1 - kept + kept * circle
    no_class_empty = np.ones_like(circle)
    for size, classes in zip(*np.unique_counts(counts), strict=True):
        no_class_empty *= (one_row**size - (1 - kept) ** size) ** classes
    return min(1.0, float(np.vdot(circle**m, no_class_empty).real / np.vdot(circle**m, one_row**rows).real))
