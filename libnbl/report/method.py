"""How the data were read and what was left out, and how the numbers were measured."""

import pyarrow.compute as pc

from libnbl.curves.targets import TARGETS
from libnbl.report.names import Names
from libnbl.report.section import Grid, Section
from libnbl.results.results import Results

_SUBSETS = {"active": "Subsets are the labels that nbl suggest would have asked for with each backbone."}


def data_notes(results: Results, names: Names, dataset: str) -> Section:
    data = results.record.datasets[dataset]
    rows = "labelled rows" if data.folds > 1 else f"training rows and {data.test_rows:,} test rows"
    size = f"It has {data.train_rows:,} {rows}, in {len(data.classes):,} {TARGETS[data.target].noun}."
    return Section(f"How {names.dataset(dataset)} was read, and what was left out", [size, *data.notes])


def method(results: Results, names: Names) -> Section:
    record, sentences = results.record, []
    if not record.datasets:
        return Section("")
    if record.study.seeds == 1:
        sentences.append("With one seed, the intervals cover the test rows but not the choice of training rows.")
    else:
        sentences.append(
            f"Brackets, bands and bars are 95 % intervals over {record.study.seeds} seeds and the test rows."
        )
    usual = f"Subsets are {record.study.sampling}, and the same for every head and backbone."
    sentences.append(f"{_SUBSETS.get(record.study.sampling, usual)} No head is scored on a row that it was fitted on.")
    if stopped := pc.sum(pc.invert(results.table["converged"]), min_count=0).as_py():
        sentences.append(f"Fits that stopped before converging, and are counted as they stood: {stopped:,}.")
    renamed = [[names.dataset(label), label] for label in record.datasets]
    renamed += [[names.backbone(label), label] for label in record.tried_backbones]
    rows = [[short, label] for short, label in renamed if short != label]
    table = Grid("Full names", ["on this page", "in commands and tables"], rows, 2)
    return Section("Method", sentences, [table] if rows else [])
