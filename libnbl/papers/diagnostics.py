"""The work that measures the assumptions under which naive Bayes converges fast (Zheng et al. 2023, Table 1)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from libnbl.blocks.rows import subset
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import Outcome
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.fits import scoring_seconds
from libnbl.engine.work import BlockCost, Cost, Work
from libnbl.theory.diagnostics import DIAGNOSTICS_VERSION, MAX_CLASSES, diagnose

_DISTRIBUTIONS = ("variances", "betas", "alphas")
_QUANTILES = 1000
_SECONDS_PER_VALUE = 8e-9


@dataclass(frozen=True)
class Diagnose(Work):
    name = "diagnose"
    schema = pa.schema(
        {
            **dict.fromkeys(("rho0", "beta", "alpha"), pa.float64()),
            "varying_features": pa.int64(),
            **dict.fromkeys(_DISTRIBUTIONS, pa.list_(pa.float64())),
        }
    )
    tables: ClassVar = {
        "diagnostics": pa.schema(
            [("dataset", pa.string()), ("backbone", pa.string()), *schema, ("failure", pa.string())]
        )
    }

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator[Work]:
        design = feature_set.data.design
        if design.target.is_single_label and len(design.target.classes) <= MAX_CLASSES:
            shelf = feature_set.shelf("diagnostics", design.digest_of(design.train), DIAGNOSTICS_VERSION)
            yield cls("diagnostics", shelf, feature_set.names)

    def cost(self, design: Design, width: int) -> Cost:
        rows, classes = len(design.train), len(design.target.classes)
        scores = 24 * classes * int(design.target.counts(design.train).max())  # One class's are held at a time.
        seconds = _SECONDS_PER_VALUE * rows * width + scoring_seconds(2 * rows, width + classes, classes)  # In float64.
        blocks = BlockCost(_SECONDS_PER_VALUE * 100 * rows, 40 * width * classes)
        return Cost(seconds, 8 * rows * width + scores, least_memory=scores, blocks=blocks)

    def run(self, evaluation: Evaluation) -> Outcome:
        rows = evaluation.design.train
        if not (found := diagnose(subset(evaluation.features, rows), evaluation.design.target.codes[rows])):
            return {}
        row: Outcome = {"rho0": found.rho0, "beta": found.beta, "alpha": found.alpha}
        for name in _DISTRIBUTIONS:
            values = np.sort(getattr(found, name))
            places = np.linspace(0, len(values) - 1, min(len(values), _QUANTILES)).round().astype(int)
            row[name] = values[places].tolist()
        return row | {"varying_features": len(found.variances)}
