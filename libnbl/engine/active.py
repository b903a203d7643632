"""The work behind a curve on chosen labels: the choices, the fits on them, and fits on random labels to compare."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import pyarrow as pa

from libnbl.curves.active import CHOOSER_IDENTITY, choosing_seconds
from libnbl.curves.active_design import ActiveDesign
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import RESULT_SCHEMA, Outcome
from libnbl.curves.subsets import Sampling
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.fits import Fit
from libnbl.engine.work import Cost, Work
from libnbl.errors import RunError
from libnbl.hashing import digest_values
from libnbl.heads.names import ClassVectors, vectors_digest

_CHOOSER_MEMORY = 300 << 20


@dataclass(frozen=True)
class Choose(Work):
    """The order in which one seed asks for each fold's labels, which all heads and sizes share."""

    class_vectors: ClassVectors | None

    name, activity = "choose", "Choosing labels"
    schema = pa.schema({"orders": pa.list_(pa.list_(pa.int64()))})

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator["Choose"]:
        design, vectors = _active(feature_set.data.design), feature_set.class_vectors
        shelf = feature_set.shelf("choices", CHOOSER_IDENTITY, vectors and vectors_digest(vectors))
        for seed, folds in enumerate(design.fold_digests):
            yield cls(digest_values(shelf.folder, folds, design.chosen_count), shelf, {"seed": seed}, vectors)

    def cost(self, design: ActiveDesign, width: int) -> Cost:
        seconds = choosing_seconds(len(design.train), design.chosen_count, len(design.target.classes))
        return Cost(len(design.folds(0)) * seconds, _CHOOSER_MEMORY + 16 * width * design.chosen_count)

    def run(self, evaluation: Evaluation) -> Outcome:
        orders = _active(evaluation.design).choose(evaluation.features, self.cell["seed"], self.class_vectors)
        return {"orders": [order.tolist() for order in orders]}


@dataclass(frozen=True)
class ChosenFit(Fit):
    """One head, fitted on the first m rows that the `Choose` with the key `choice` asked for, and scored."""

    choice: str
    orders: Sequence[Sequence[int]] = ()
    failure: str | None = None

    stage = 1

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator[Work]:
        design, choices = _active(feature_set.data.design), list(Choose.for_features(feature_set))
        for fit in Fit.for_features(feature_set):
            assert isinstance(fit, Fit)
            m, choice = fit.cell["m"], choices[fit.cell["seed"]]
            # The first m choices do not depend on how many follow. All the rows are the same subset under any sampling.
            named = (fit.key, choice.shelf.folder, design.fold_digests[fit.cell["seed"]], m)
            key = digest_values(*named) if m < len(design.train) else fit.key
            yield cls(key, fit.shelf, fit.cell, fit.head, choice.key)

    def after(self, outcomes: Mapping[str, Outcome]) -> Work:
        choice = outcomes[self.choice]
        orders = [order[: self.cell["m"]] for order in choice.get("orders", ())]
        return replace(self, orders=orders, failure=choice.get("failure"))

    def run(self, evaluation: Evaluation) -> Outcome:
        if self.failure:
            raise RunError(f"the labels could not be chosen: {self.failure}")
        design, m, seed = _active(evaluation.design), self.cell["m"], self.cell["seed"]
        return evaluation.score(self.head, m, seed, design.chosen_trials(self.orders, m, seed))[0]


class RandomFit(Fit):
    """The same fit on plain random labels, which shows what the choices save."""

    stage = 1  # The fit on all rows is shared with a `ChosenFit`.
    tables: ClassVar = {"random_labels": RESULT_SCHEMA}


def _active(design: Design) -> ActiveDesign:
    assert isinstance(design, ActiveDesign)
    return design


# The kinds of work that draw the curves under each sampling.
CURVE_WORK: dict[Sampling, list[type[Work]]] = {
    "stratified": [Fit],
    "uniform": [Fit],
    "active": [Choose, ChosenFit, RandomFit],
}
