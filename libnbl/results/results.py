"""A finished study: its record and tables, and what can be drawn from them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.analysis.advice import Candidate
from libnbl.analysis.curves import Curves
from libnbl.cache.features import CachedFeatures, FeatureStore
from libnbl.cache.shelf import Damaged, Shelf, is_our_table
from libnbl.cache.versions import FORMAT_VERSION
from libnbl.datasets import open_dataset
from libnbl.datasets.columns import name_order
from libnbl.errors import InputError, some, unknown_name
from libnbl.locations import Location
from libnbl.results.advice import Advice, DatasetAdvice
from libnbl.results.assessment import Assessment, assess
from libnbl.results.probe import Probe
from libnbl.results.record import FeatureSetRecord, HeadRecord, Record, UnsavableHead
from libnbl.results.summary import as_csv, as_latex, summarise

_MOST_CAUSES = 10


@dataclass(frozen=True, repr=False)
class Results:
    """What a study found. `libnbl.run` and `libnbl.load` return one.

    Every table is a `pyarrow.Table`, whose `to_pandas()` gives a data frame.

    Attributes
    ----------
    folder : Path
        The output folder. For one in S3, `str` gives its URI.
    record : Record
        `study.json`, typed.
    tables : dict of str to pyarrow.Table
        Every table of the folder, by its file's stem.
    table : pyarrow.Table
        `results.parquet`, with a row for each fit.
    predictions : pyarrow.Table
        `predictions.parquet`, with the chosen pair's held-out prediction for each labelled row, suspect labels first.
    assessments : dict of str to Assessment
        For each dataset with a finished size: the ranking, the chosen pair, its error and its forecast.
    advice : Advice
        `advice.json`, typed.
    problems : list of str
        What the study asked for and does not have, such as fits that failed.

    Examples
    --------
    >>> import libnbl
    >>> pixels = {"name": "pixels", "input_size": 8}
    >>> study = libnbl.Study(datasets=["digits"], backbones=[pixels], heads=["nb", "lr"], sizes=[50, 500], seeds=2)
    >>> results = libnbl.run(study, out="runs/digits", progress=False)
    >>> results.advice.datasets[0].head, results.table.num_rows
    ('lr', 8)
    >>> results.features().column_names
    ['path', 'label', 'role', 'features']
    """

    folder: Location
    record: Record
    tables: dict[str, pa.Table]

    @classmethod
    def read(cls, folder: Location) -> Self:
        record, shelf = Record.read(folder), Shelf(str(folder), read_only=True)
        names = record.tables
        if names is None:  # Format 1 did not list them.
            found = sorted(path.stem for path in folder.glob("*.parquet") if is_our_table(path))
            names = ["results", *["correctness"] * bool(record.feature_sets), *found]
        try:
            return cls(folder, record, {name: shelf.read(name) for name in dict.fromkeys(names) if name != "splits"})
        except Damaged as error:
            raise InputError(f"{error}; run the study again to rewrite it") from error

    def __repr__(self) -> str:
        return f"<Results of {self.record.study.name}: {len(self.table):,} fits in {self.folder}>"

    @property
    def table(self) -> pa.Table:
        return self.tables["results"]

    @property
    def predictions(self) -> pa.Table:
        if "predictions" not in self.tables:
            raise InputError(f"{self.folder} has no held-out predictions; run the study again, which adds them")
        return self.tables["predictions"]

    def of_dataset(self, table: str, dataset: str) -> pa.Table | None:
        """Give one dataset's rows of a table, or None if the folder lacks the table."""
        if (found := self.tables.get(table)) is None:
            return None
        is_own = pc.equal(found["dataset"], dataset)
        places = np.flatnonzero(is_own.fill_null(False))
        # They usually lie together, and a slice takes no memory.
        is_run = len(places) and places[-1] - places[0] + 1 == len(places)
        return found.slice(places[0], len(places)) if is_run else found.filter(is_own)

    @cached_property
    def assessments(self) -> dict[str, Assessment]:
        if "correctness" not in self.tables:
            return {}
        assessments = {}
        for label, data in self.record.datasets.items():
            if found := assess(data, self.of_dataset("correctness", label), self.of_dataset("rows", label)):
                assessments[label] = found
        return assessments

    @property
    def curves(self) -> Curves:
        """Each dataset's metric on all of its scored rows, by dataset, backbone, head and size."""
        return {dataset: assessment.curves_on_all_rows for dataset, assessment in self.assessments.items()}

    def ranking(self, dataset: str) -> list[Candidate]:
        """List the dataset's backbones and heads by its metric at the largest size. The first is the chosen pair.

        Without labels nothing can be ranked, and they stand in the study's order.
        """
        if dataset in self.record.datasets and not self.record.datasets[dataset].train_rows:
            sets = (each for each in self.record.feature_sets if each.dataset == dataset)
            return [(each.backbone, head) for each in sets for head in each.heads]
        assessment = self.assessments.get(dataset)
        return list(assessment.rankings[assessment.m]) if assessment else []

    @cached_property
    def advice(self) -> Advice:
        datasets = []
        for dataset, assessment in self.assessments.items():
            used = _best(head for head in self.record.saved_heads if head.dataset == dataset)
            note = self._substitution(dataset, assessment.chosen, used)
            datasets.append(DatasetAdvice.of(dataset, assessment, used, note, self.record.costs_on(dataset)))
        for dataset, data in self.record.datasets.items():
            if not data.train_rows and (used := _best(h for h in self.record.saved_heads if h.dataset == dataset)):
                datasets.append(DatasetAdvice.without_labels(data, used))
        return Advice(format=FORMAT_VERSION, datasets=datasets)

    def _substitution(self, dataset: str, wanted: Candidate, used: HeadRecord | None) -> str | None:
        """Say that the wanted backbone and head could not be saved, if so, and what `predict` uses in their place."""
        for each in self.record.unsavable_heads:
            if (each.dataset, each.backbone, each.head) == (dataset, *wanted):
                start = f"The head {each.head} was not saved, because {each.reason}."
                if used is None:
                    return f"{start} No other was saved either; to predict, add a head such as lr-cv to the study."
                on = f" on {used.backbone}" * (used.backbone != each.backbone)
                return f"{start} In its place, predict uses {used.head}{on}, whose error may be higher."
        return None

    @cached_property
    def problems(self) -> list[str]:
        problems = [f"Backbone {label} was not run: {why}." for label, why in self.record.missing_backbones.items()]
        problems += [
            f"No head was saved for {each.head} / {each.backbone} / {each.dataset}: {each.failure}"
            for each in self.record.unsaved_heads
        ]
        for name, table in self.tables.items():
            if "failure" in table.column_names:
                what = "fits" if name == "results" else name
                failures = table.filter(table["failure"].is_valid()).to_pylist()
                where = [column for column in ("head", "backbone", "dataset") if column in table.column_names]
                causes = Counter((" / ".join(row[column] for column in where), row["failure"]) for row in failures)
                problems += [
                    f"Failed {what}: {count} of {cell}: {cause}"
                    for (cell, cause), count in causes.most_common(_MOST_CAUSES)
                ]
                if len(causes) > _MOST_CAUSES:
                    problems.append(
                        f"Failed {what} in all: {len(failures)}; the table's failure column has each cause."
                    )
        return problems

    def summary(self) -> pa.Table:
        """Give a row for each dataset, backbone, head and size: the mean of its `metric`, with a 95 % interval."""
        return summarise(self.assessments)

    def to_csv(self) -> str:
        """Give the `summary` as CSV text. A name that a spreadsheet would run as a formula starts with a quote."""
        return as_csv(self.summary())

    def to_latex(self) -> str:
        """Give a LaTeX table of errors in per cent, with a column for each size. It needs the package booktabs."""
        return as_latex(self.summary())

    def features(self, dataset: str | None = None, backbone: str | None = None) -> pa.Table:
        """Read one feature set from the cache, or from the user's own table.

        Parameters
        ----------
        dataset : str, optional
            Needed if the study has several.
        backbone : str, optional
            The default is the chosen one.

        Returns
        -------
        pyarrow.Table
            The columns `path`, `label`, `role` (train, test, validation or pool) and `features`.
        """
        entries = self._named(self.record.feature_sets, dataset=dataset, backbone=backbone)
        order = [name for name, _ in self.ranking(entries[0].dataset)] + [entry.backbone for entry in entries]
        entry = min(entries, key=lambda entry: order.index(entry.backbone))
        if "rows" not in self.tables:
            raise InputError(f"{self.folder} does not list its rows; run the study again, which reuses its features")
        rows = self.tables["rows"].filter(pc.field("dataset") == entry.dataset)
        matrix = self._cached_features(entry, rows) if entry.store else self._ready_features(entry, rows)
        column = pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])
        return rows.select(["path", "label", "role"]).append_column("features", column)

    def _cached_features(self, entry: FeatureSetRecord, rows: pa.Table) -> Any:
        cache = Shelf(self.record.cache or str(self.folder / "cache"), read_only=True)
        precision: Any = entry.precision
        try:
            features = CachedFeatures(FeatureStore(cache, str(entry.store)), precision, rows["pixels_id"])
            return features.take(np.arange(len(rows)))
        except Damaged as error:
            raise InputError(f"{error}; run the study again to compute it") from error

    def _ready_features(self, entry: FeatureSetRecord, rows: pa.Table) -> Any:
        (spec,) = (spec for spec in self.record.study.datasets if spec.label == entry.dataset)
        source = open_dataset(spec.name, spec)
        known = pa.concat_tables(filter(None, [source.rows, source.validation_rows]))
        places = pc.index_in(rows["id"], known["id"])
        if places.null_count or source.features is None:
            raise InputError(f"{spec.name} has changed since the study; run it again")
        matrix = source.features.take(known["position"].take(places).to_numpy())
        return matrix.take(np.argsort(name_order(source.columns)), axis=1) if source.columns else matrix

    def probe(
        self,
        dataset: str | None = None,
        backbone: str | None = None,
        head: str | None = None,
        *,
        trust_code: bool = False,
    ) -> Probe:
        """Load a backbone with its head, as fitted on all labels.

        Parameters
        ----------
        dataset : str, optional
            Needed if the study has several.
        backbone, head : str, optional
            The default is the best pair that the other names allow, of those that could be saved.
        trust_code : bool, default=False
            Allow the Python file that the backbone names to be run. Set it only for a folder that you trust.
        """
        known: list[HeadRecord | UnsavableHead] = [*self.record.saved_heads, *self.record.unsavable_heads]
        if not known:
            raise InputError(f"the study in {self.folder} saved no head")
        entries = self._named(known, dataset=dataset, backbone=backbone, head=head)
        dataset, pairs = entries[0].dataset, [(entry.backbone, entry.head) for entry in entries]
        wanted = min(pairs, key=[*self.ranking(dataset), *pairs].index) if self.record.unsavable_heads else pairs[0]
        used = _best(entry for entry in entries if isinstance(entry, HeadRecord))
        if used is None:
            default = _best(each for each in self.record.saved_heads if each.dataset == dataset)
            fix = " For that, name no head or backbone." if default else ""
            raise InputError(f"{self._substitution(dataset, wanted, default)}{fix}")
        name, note = f"{used.head} on {used.backbone}", self._substitution(dataset, wanted, used)
        return Probe(self.folder / used.file, trust_code=trust_code, name=name, note=note)

    def _named[Entry: HeadRecord | UnsavableHead | FeatureSetRecord](
        self, among: Iterable[Entry], **names: str | None
    ) -> list[Entry]:
        """Keep the entries that have these names. A dataset also answers to the last part of its path."""
        entries = list(among)
        if names["dataset"] is None and len(labels := list(self.record.datasets)) == 1:
            names["dataset"] = labels[0]
        for kind, name in names.items():
            known = list(dict.fromkeys(getattr(entry, kind) for entry in entries))
            if name is None and kind == "dataset" and len(known) != 1:
                raise InputError(f"the study has {len(known)} datasets; choose one with --dataset: {some(known, 20)}")
            if name is not None:
                name = str(name)
                matches = [name] if name in known else [each for each in known if Path(each).name == Path(name).name]
                if len(matches) != 1:
                    raise unknown_name(kind, name, known)
                entries = [entry for entry in entries if getattr(entry, kind) == matches[0]]
        return entries


def _best(heads: Iterable[HeadRecord]) -> HeadRecord | None:
    return min(heads, key=lambda head: (head.is_earlier, head.rank), default=None)
