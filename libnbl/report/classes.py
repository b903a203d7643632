"""Which classes the chosen head finds, and which it confuses."""

from collections import Counter
from functools import reduce
from operator import and_

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.analysis.advice import commonest_mistakes
from libnbl.report.formats import BLANK, rounded
from libnbl.report.names import Names
from libnbl.report.section import Grid, Matrix, Section
from libnbl.results.results import Results

_MOST_CLASSES, _CONFUSIONS_SHOWN = 20, 10

Counts = Counter[tuple[str, str]]  # By label and predicted class.


def predictions_of(results: Results, dataset: str) -> pa.Table | None:
    """Give a dataset's held-out predictions, which a folder of format 1 lacks."""
    return results.of_dataset("predictions", dataset) or None


def origin_of_predictions(results: Results, names: Names, dataset: str, count: int) -> str:
    """Say where the predictions come from: the best pair whose final fit did not fail."""
    failed = {(each.backbone, each.head) for each in results.record.unsaved_heads if each.dataset == dataset}
    pair = names.pair(next(pair for pair in results.ranking(dataset) if pair not in failed))
    return (
        f"Each of the {count:,} labelled {names.row_noun(dataset)} was predicted by {pair}, fitted on other folds. "
        "These are not the folds or the test set of the error above, so the two can differ."
    )


def classes_section(results: Results, names: Names, dataset: str) -> Section:
    title, rows = f"Class by class on {names.dataset(dataset)}", names.row_noun(dataset)
    if not (predictions := predictions_of(results, dataset)):
        return Section(title, [], _confusions_in_curves(results, names, dataset))
    pairs = predictions.group_by(["label", "predicted"]).aggregate([([], "count_all")]).to_pylist()
    counts = Counter(dict(sorted(((pair["label"], pair["predicted"]), pair["count_all"]) for pair in pairs)))
    sizes: Counter[str] = Counter()
    for (label, _), count in counts.items():
        sizes[label] += count
    classes = [name for name in results.record.datasets[dataset].classes if name in sizes]
    order = sorted(classes, key=lambda name: (counts[name, name] / sizes[name], -sizes[name]))
    mistakes = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]

    sentence = origin_of_predictions(results, names, dataset, len(predictions))
    if mistakes:
        worst = order[0]
        sentence = f"The weakest class is {worst}: {counts[worst, worst]:,} of {sizes[worst]:,} are found. {sentence}"
    if len(classes) <= _MOST_CLASSES:
        tables, shown = [_recall("Recall, weakest first", order, counts, sizes, rows)], classes
    else:
        confused = [
            [*pair, f"{count:,}", f"{100 * count / sizes[pair[0]]:.0f}"] for pair, count in mistakes[:_MOST_CLASSES]
        ]
        tables = [
            _recall(f"Recall of the weakest {_MOST_CLASSES} classes", order[:_MOST_CLASSES], counts, sizes, rows),
            _commonest_confusions(confused, rows),
            _recall(f"Recall of all {len(classes):,} classes", order, counts, sizes, rows, folded=True),
        ]
        shown = list(dict.fromkeys(name for pair, _ in mistakes for name in pair if name in sizes))[:_MOST_CLASSES]
    matrix = _matrix(shown, counts, sizes, rows) if shown else None
    return Section(title, [sentence], [table for table in tables if table.rows], matrix=matrix)


def _recall(
    title: str, classes: list[str], counts: Counts, sizes: Counter[str], rows: str, *, folded: bool = False
) -> Grid:
    answers: Counter[str] = Counter()
    for (_, predicted), count in counts.items():
        answers[predicted] += count
    recalls = [counts[name, name] / sizes[name] for name in classes]
    cells = [
        [name, f"{sizes[name]:,}", share(counts[name, name], answers[name]), share(counts[name, name], sizes[name])]
        for name in classes
    ]
    note = f"Recall is the share of a class's {rows} that are found. Precision is how often that answer is right."
    return Grid(title, ["class", rows, "precision", "recall"], cells, 1, note, recalls, folded)


def share(part: int, whole: int) -> str:
    """Write a percentage that reads 0 or 100 only if it is exactly that."""
    if not whole:
        return BLANK
    return f"{100 * part / whole if part in (0, whole) else min(99, max(1, 100 * part / whole)):.0f} %"


def _matrix(classes: list[str], counts: Counts, sizes: Counter[str], rows: str) -> Matrix:
    cells = [[counts[label, predicted] for predicted in classes] for label in classes]
    note = f"Numbers of {rows}, shaded by their share of the row. Blue is right, and orange is wrong."
    if len(classes) < len(sizes):
        cells = [[*row, sizes[label] - sum(row)] for label, row in zip(classes, cells, strict=True)]
        note += f" Of {len(sizes):,} classes, these are the {len(classes)} in the commonest confusions."
    return Matrix("Confusion matrix", classes, cells, note)


def _commonest_confusions(cells: list[list[str]], rows: str, note: str = "") -> Grid:
    return Grid("The commonest confusions", ["class", "taken for", rows, "% of the class"], cells, 2, note)


def _confusions_in_curves(results: Results, names: Names, dataset: str) -> list[Grid]:
    """Tabulate the few confusions that each fit records, for a folder that has no predictions."""
    found, data = results.assessments[dataset], results.record.datasets[dataset]
    cell = {"dataset": dataset, "backbone": found.chosen[0], "head": found.chosen[1], "m": found.m}
    fits = results.tables["correctness"].filter(reduce(and_, (pc.field(name) == value for name, value in cell.items())))
    cells = [
        [
            data.classes[label],
            data.classes[predicted],
            rounded(count),
            f"{100 * count / data.test_rows_by_class[label]:.0f}",
        ]
        for label, predicted, count in commonest_mistakes(fits["confusions"].to_pylist())[:_CONFUSIONS_SHOWN]
    ]
    note = f"By {names.pair(found.chosen)} with {found.m:,} {names.size_unit(dataset)}, in the mean over seeds."
    return [_commonest_confusions(cells, "test rows", note)] if cells else []
