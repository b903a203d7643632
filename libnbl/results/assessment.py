"""All that a study concludes about one dataset. The advice, the saved heads' ranks and the report derive from it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.analysis.advice import Candidate, RankEntry, error_of_choice, rankings_by_size
from libnbl.analysis.curves import Curve, DatasetCurves, curves_of
from libnbl.analysis.forecast import Forecast, forecast
from libnbl.analysis.intervals import Estimate, Scoring
from libnbl.analysis.metric import Metric
from libnbl.arrays import Array, Flags
from libnbl.curves.targets import TARGETS
from libnbl.results.record import DatasetRecord


@dataclass(frozen=True, repr=False)
class Assessment:
    """One dataset's ranking, its chosen backbone and head, and the error to expect of them.

    Every error here is the dataset's `metric`, from 0 to 1. A given split may have test rows with a copy or a group
    among the training rows. Those are used only where a name says `all_rows`.

    Attributes
    ----------
    metric : "error" or "balanced_error"
    metric_reason : str
        A clause that can follow "because".
    curves, curves_on_all_rows : dict
        The errors by backbone, head and size.
    baseline : float
        The error of the best constant answer.
    target : "classes", "sequences" or "tags"
        What a label is. For tags, the error is the Hamming loss, and `classes` names the tags.
    withheld : str or None
        Why there is no `estimate`, as a clause that can follow "because".
    rows, units : int
        The rows that the errors rest on, and the independent groups, sets of copies or sequences that they form.
    rows_with_copy, rows_with_group : int
        The test rows with a copy among the training rows, and the others whose group has training rows. They are left
        out, unless too few would remain; then the estimate is withheld.
    classes, unscored_classes : list of str
        All classes, and those that have no row among `rows`, of which the errors say nothing.
    final_ratio : float
        The saved head's labels, over the most that a scored fit could have.
    unscored_share : float
        Under cross-validation, the share of rows in `unscored_classes`. The plain error's estimate counts them wrong.
    passed_over : float
        The share of the random picks that were given no label. The estimate's upper end counts them wrong.
    no_forecast : str or None
        Why the way in which the subsets were drawn supports no forecast, if so.
    """

    metric: Metric
    metric_reason: str
    curves: DatasetCurves
    curves_on_all_rows: DatasetCurves
    baseline: float
    target: str
    withheld: str | None
    rows: int
    units: int
    rows_with_copy: int
    rows_with_group: int
    classes: list[str]
    unscored_classes: list[str]
    final_ratio: float
    unscored_share: float
    passed_over: float
    no_forecast: str | None = None

    def __repr__(self) -> str:
        return f"<Assessment: {self.chosen} at m = {self.m}, {self.metric} {self.estimate or 'withheld'}>"

    @cached_property
    def rankings(self) -> dict[int, dict[Candidate, RankEntry]]:
        """The pairs of backbone and head at each size, from best to worst."""
        return rankings_by_size(self.curves)

    @property
    def m(self) -> int:
        """The largest size, at which the choice is made."""
        return max(self.rankings)

    @property
    def chosen(self) -> Candidate:
        """The backbone and head to use."""
        return next(iter(self.rankings[self.m]))

    @property
    def ties(self) -> list[Candidate]:
        """The other pairs that cannot be told from the chosen one."""
        return [pair for pair, entry in self.rankings[self.m].items() if entry.is_tied and pair != self.chosen]

    @property
    def curve(self) -> Curve:
        """The chosen pair's learning curve."""
        return self.curves[self.chosen[0]][self.chosen[1]]

    @cached_property
    def estimate(self) -> Estimate | None:
        """The error to expect of the chosen pair on new data, with its 95 % interval. None if it is `withheld`."""
        if self.withheld:
            return None
        unscored = self.unscored_share * (self.metric == "error")
        return error_of_choice(self.curves, self.m, self.final_ratio, unscored, self.passed_over)

    @property
    def error_on_all_rows(self) -> Estimate:
        """The chosen pair's measured error on every scored row, as in `results.parquet`."""
        return self.curves_on_all_rows[self.chosen[0]][self.chosen[1]][self.m].rate()

    @property
    def beats_baseline(self) -> bool | None:
        """Whether the estimate's whole interval lies below the baseline. None if the estimate is withheld."""
        return self.estimate.high < self.baseline if self.estimate else None

    @cached_property
    def forecast(self) -> Forecast | str:
        """The chosen pair's error with more labels, or a clause that says why there is no forecast."""
        return self.withheld or self.no_forecast or forecast(self.curve, len(self.classes), self.estimate)


def assess(data: DatasetRecord, correctness: pa.Table, rows: pa.Table | None) -> Assessment | None:
    """Assess a dataset from its part of the two tables. Returns None if no size finished on every seed."""
    if not len(correctness):
        return None
    units, labels = _units_and_labels(data, rows)
    everything = np.ones(data.test_rows, bool)
    has_copy, has_group = _shared_with_training(rows, "id", "copy_group"), _shared_with_training(rows, "unit")
    is_used, withheld = everything & ~has_copy & ~has_group, data.withheld
    if len(np.unique(labels[is_used])) < min(2, len(np.unique(labels))):
        is_used = everything
        withheld = withheld or "too few test rows have neither a copy nor their group among the training rows"

    def curves_on(kept: Flags) -> DatasetCurves:
        is_balanced = data.metric == "balanced_error"
        scoring = Scoring.of(units[kept], labels[kept], is_balanced=is_balanced, is_cross_validated=data.folds > 1)
        return curves_of(correctness, scoring, kept.repeat(labels.shape[1]))  # Each answer has its own bit.

    if not (curves := curves_on(is_used)):
        return None
    counts = TARGETS[data.target].count(labels[is_used], len(data.classes))
    # Under cross-validation, the plain error's estimate counts the rows of unscored classes as mistakes.
    is_counted = data.folds > 1 and data.metric == "error"
    if (scored := np.count_nonzero(counts)) < max(2, 0 if is_counted else len(counts) / 2):
        withheld = withheld or f"the scored rows have only {scored} of the {len(counts):,} classes"
    labelled = data.train_rows + data.test_rows if rows is None else pc.sum(pc.not_equal(rows["role"], "pool")).as_py()
    unscored, unscored_rows = [name for name, count in zip(data.classes, counts, strict=True) if not count], 0
    if rows is not None and data.folds > 1:
        unscored_rows = len(rows.filter(pc.field("label").cast(pa.string()).isin(pa.array(unscored, pa.string()))))
    return Assessment(
        metric=data.metric,
        metric_reason=data.metric_reason,
        curves=curves,
        curves_on_all_rows=curves if is_used.all() else curves_on(everything),
        baseline=float(np.mean([_constant_error(answers, data.metric) for answers in labels[is_used].T])),
        target=data.target,
        withheld=withheld,
        rows=int(is_used.sum()),
        units=len(np.unique(units[is_used])),
        rows_with_copy=int(np.sum(has_copy)),
        rows_with_group=int(np.sum(has_group & ~has_copy)),
        classes=data.classes,
        unscored_classes=unscored,
        final_ratio=data.folds / (data.folds - 1) if data.folds > 1 else labelled / data.train_rows,
        unscored_share=unscored_rows / labelled,
        passed_over=data.passed_over,
        no_forecast=data.no_forecast,
    )


def _constant_error(answers: Array, metric: Metric) -> float:
    """Give the error of the best constant answer to a question that has these right answers."""
    counts = np.bincount(answers)
    return float(1 - (counts.max() / counts.sum() if metric == "error" else 1 / np.count_nonzero(counts)))


def _units_and_labels(data: DatasetRecord, rows: pa.Table | None) -> tuple[Array, Array]:
    """Give each scored row's unit, and its right answers, (rows, questions)."""
    if rows is None:  # Format 1 listed no rows. Its metric is the plain error, for which only the class sizes matter.
        lengths = data.test_lengths or [1] * data.test_rows
        codes = np.arange(len(data.classes)).repeat(data.test_rows_by_class)
        return np.arange(len(lengths)).repeat(lengths), codes[:, None]
    scored = rows.select(["unit", "label"]).filter(rows["scored"])
    return scored["unit"].to_numpy(), TARGETS[data.target].answers(scored["label"], data.classes)


def _shared_with_training(rows: pa.Table | None, *columns: str) -> Flags:
    """Mark the scored test rows that have a training row's value in any of these columns. A null matches nothing."""
    is_shared = np.array(False)
    if rows is not None:
        is_test = pc.equal(rows["role"], "test").filter(rows["scored"]).to_numpy()
        is_training = pc.equal(rows["role"], "train")
        for name in set(columns) & set(rows.column_names):
            # Only the scored rows, which are the fewer, go into a hash table.
            scored = rows[name].filter(rows["scored"])
            shared = rows[name].filter(pc.and_(is_training, pc.is_in(rows[name], scored, skip_nulls=True)))
            is_shared = is_shared | (is_test & pc.is_in(scored, shared, skip_nulls=True).to_numpy())
    return is_shared
