"""The work behind each point of a learning curve, and what a fit costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from libnbl.backbones.encoder import LEAST_MULTIPLIES_FOR_A_GPU
from libnbl.blocks.rows import BLOCK_VALUES
from libnbl.cache.versions import FITTING_VERSION
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import CELL_SCHEMA, RESULT_SCHEMA, Outcome
from libnbl.curves.metrics import DETAIL_SCHEMA, METRIC_SCHEMA
from libnbl.curves.targets import MOST_SCORES_FOR_AUROC
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.work import BlockCost, Cost, Work
from libnbl.hashing import digest_values
from libnbl.heads.calibrated import CalibratedHead
from libnbl.heads.calibration import SAMPLED_SCORES, folds_needed
from libnbl.heads.head import Head
from libnbl.heads.pool import MOST_ROWS
from libnbl.solvers.logistic_objective import preconditioner_bytes, values_per_row

_SECONDS_PER_CALL = 0.004
_SECONDS_PER_VALUE = 4e-9  # To gather and scale one feature of one row.
_MULTIPLIES_PER_SECOND = 4e10
_LEAST_COLUMNS = 24  # A product with fewer columns takes as long: it waits on memory.
_ITERATIONS = 20
_SECONDS_PER_POOL_ROW = 4e-5
# What only the leader of a spread fit can do: an iteration's messages, and its steps on each weight; then the
# bookkeeping for each row, and the calibration on each held-out score.
_SECONDS_PER_ITERATION, _SECONDS_PER_WEIGHT, _SECONDS_PER_ROW, _SECONDS_PER_SCORE = 0.01, 1e-7, 5e-7, 2e-7
_BYTES_PER_WEIGHT_AND_ITERATION = 20
_BYTES_PER_ROW, _BYTES_FOR_A_POOL = 150, 300_000_000
_LEAST_SECONDS_FOR_A_GPU = 3.0  # A worker takes about this long to load torch.


@dataclass(frozen=True)
class Fit(Work):
    """One head, fitted on the subset of one size and seed, and scored."""

    head: Head

    name, activity = "fit", "Fitting"
    version: ClassVar[object] = FITTING_VERSION
    schema = pa.schema([*METRIC_SCHEMA, *DETAIL_SCHEMA])
    tables: ClassVar = {"results": RESULT_SCHEMA, "correctness": pa.schema([*CELL_SCHEMA, *DETAIL_SCHEMA])}

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator[Work]:
        design = feature_set.data.design
        shelf = feature_set.shelf("fits", design.digest_of(design.test), cls.version)
        for label, head in feature_set.heads.items():
            identity = digest_values(feature_set.identity(head))
            # A fit is named by its subset's content, so seeds that draw the same rows share one.
            for (m, seed), subset in design.trial_digests.items():
                cell = feature_set.names | {"head": label, "m": m, "seed": seed}
                yield cls(digest_values(identity, subset), shelf, cell, head)

    def cost(self, design: Design, width: int) -> Cost:
        folds, shape = len(design.folds(0)), (len(design.target.classes), len(design.scored), design.row_count)
        one = fit_cost(self.head, design.rows_in(self.cell["m"]), width, *shape)
        return one.times(folds)

    def run(self, evaluation: Evaluation) -> Outcome:
        return evaluation.score(self.head, self.cell["m"], self.cell["seed"])[0]


def fit_cost(head: Head, rows: int, width: int, classes: int, test_rows: int, pool_rows: int = 0) -> Cost:
    """Estimate one fit's time, and its memory: copies of the subset, the scores, and the optimiser's history.

    In blocks, the leader is left with the history, a block or two, and what it keeps of each row and held-out score.
    """
    passes = 2 * _ITERATIONS * head.cost
    multiplies = passes * rows * width * max(classes, _LEAST_COLUMNS)
    overhead = _SECONDS_PER_CALL * (1 + passes / 40) + rows * width * _SECONDS_PER_VALUE
    on_pool = head.uses_pool * min(pool_rows, 2 * MOST_ROWS) * _SECONDS_PER_POOL_ROW
    seconds = overhead + multiplies / _MULTIPLIES_PER_SECOND + on_pool + scoring_seconds(test_rows, width, classes)
    copies, folds = (8, folds_needed(rows)) if isinstance(head, CalibratedHead) else (2, 1)
    solved = classes * (folds if head.uses_solver else 1)  # The inner folds are solved together.
    # A head that takes a single pass scores no training row.
    scores = test_rows * classes + rows * solved * bool(head.cost)
    memory = 4 * (copies * rows * width + 6 * scores + 30 * width * solved)
    is_large = seconds >= _LEAST_SECONDS_FOR_A_GPU and rows * width * classes >= LEAST_MULTIPLIES_FOR_A_GPU
    cost = Cost(seconds, memory, solver_memory(rows, width, solved) if head.uses_solver and is_large else 0)
    if not head.works_in_blocks:
        return cost._replace(least_memory=4 * 2 * rows * width)

    iterations, weights = passes / 2, width * classes
    held_out = isinstance(head, CalibratedHead) * min(rows * classes // 5, SAMPLED_SCORES)
    serial = on_pool + iterations * (_SECONDS_PER_ITERATION + _SECONDS_PER_WEIGHT * weights)
    serial += rows * _SECONDS_PER_ROW + (1 + head.cost) * held_out * _SECONDS_PER_SCORE
    kept = head.uses_solver * 4 * rows * (width + values_per_row(width, classes))
    tested = test_rows * classes if test_rows * classes <= MOST_SCORES_FOR_AUROC else 0
    leading = 4 * copies * 2 * BLOCK_VALUES + 100 * width * solved + 20 * tested + 80 * held_out + _BYTES_PER_ROW * rows
    leading += head.uses_pool * _BYTES_FOR_A_POOL + 32 * bool(held_out) * min(rows, width) ** 2
    leading += 3 * preconditioner_bytes(width, solved)
    blocks = BlockCost(serial, (4 + iterations) * _BYTES_PER_WEIGHT_AND_ITERATION * weights, kept)
    return cost._replace(least_memory=min(memory, leading), blocks=blocks)


def scoring_seconds(rows: int, width: int, classes: int) -> float:
    return rows * width * max(classes, _LEAST_COLUMNS) / _MULTIPLIES_PER_SECOND


def solver_memory(rows: int, width: int, classes: int) -> int:
    """Estimate the most bytes that the logistic solver holds at once on a GPU."""
    return 4 * (3 * rows * width // 2 + 10 * rows * classes + 30 * width * classes)
