"""Turns a finished plan into `Results`, and writes them to the output folder."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.analysis.metric import Metric
from libnbl.cache.shelf import Damaged, Shelf
from libnbl.cache.versions import FORMAT_VERSION, SAMPLING_VERSION
from libnbl.datasets.dataset import has_own_files, map_rows, repeated
from libnbl.datasets.listing import valid_utf8
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.data.groups import copy_numbers
from libnbl.engine.data.splits import SPLITS
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.final_fit import FinalFit
from libnbl.engine.plan import Plan
from libnbl.engine.predictions import FinalFits
from libnbl.errors import InputError, without_secrets
from libnbl.files import RECORD, safe_name
from libnbl.locations import exists
from libnbl.machine import release_memory
from libnbl.results.folder import ADVICE, HEADS
from libnbl.results.record import DatasetRecord, FeatureSetRecord, HeadRecord, Record, UnsavableHead, UnsavedHead
from libnbl.results.results import Results
from libnbl.results.saved_head import head_table

_PACKAGES = ("libnbl", "numpy", "scipy", "scikit-learn", "pyarrow", "pillow", "torch", "timm", "ray", "mlflow")


def write_results(plan: Plan) -> Results:
    """Write the saved heads, the tables and the advice. `study.json` comes last, since it names the others."""
    release_memory()
    rows = {label: _rows(data) for label, data in plan.datasets.items()}
    folder, tables = plan.folder, _tables(plan, rows)
    results = Results(folder.path, _record(plan, list(tables)), tables)
    fits = {label: _ranked_fits(plan, results, label) for label in plan.datasets}
    if predictions := [each.predictions(rows[label]) for label, each in fits.items() if each.outcomes]:
        tables["predictions"] = pa.concat_tables(predictions)
    datasets = {
        label: data.model_copy(update={"withheld": fits[label].withheld})
        for label, data in results.record.datasets.items()
    }
    heads = list(_save_heads(plan, results, fits))
    unsavable = {_head_file(each.dataset, each.backbone, each.head) for each in results.record.unsavable_heads}
    heads += _earlier_heads(plan, {head.file for head in heads} | unsavable)
    update = {"saved_heads": heads, "datasets": datasets, "tables": list(tables)}
    results = replace(results, record=results.record.model_copy(update=update))
    for name, table in tables.items():
        folder.write_table(f"{name}.parquet", table)
        release_memory()
    folder.write_text(ADVICE, results.advice.model_dump_json(indent=2) + "\n")
    folder.write_text(RECORD, results.record.model_dump_json(indent=2) + "\n")
    current = {SPLITS, *(f"{name}.parquet" for name in tables)}
    folder.remove(
        name for name in folder.recorded() if name.endswith(".parquet") and "/" not in name and name not in current
    )
    return results


def feature_set_record(feature_set: FeatureSet) -> FeatureSetRecord:
    sampler = feature_set.data.design.sampler
    return FeatureSetRecord(
        **feature_set.names,
        data=feature_set.data.design.digest,
        features=feature_set.features.key,
        sampling={"rule": sampler.sampling, "equal_classes": sampler.equal_classes, "version": SAMPLING_VERSION},
        heads={label: feature_set.identity(head) for label, head in feature_set.heads.items()},
        **feature_set.provenance,
    )


def _tables(plan: Plan, rows: dict[str, pa.Table]) -> dict[str, pa.Table]:
    agendas = [*(agenda for _, agenda in plan.agendas), plan.general]
    tables = {
        name: pa.Table.from_pylist([row for agenda in agendas for row in agenda.rows(name)], schema)
        for kind in plan.kinds
        for name, schema in kind.tables.items()
    }
    if rows:
        tables["rows"] = pa.concat_tables(rows.values())
    return {name: table for name, table in tables.items() if len(table) or name == "results"}


def _rows(data: PreparedDataset) -> pa.Table:
    """List the dataset's rows in the design's order, which is also that of the bits in `correctness.parquet`."""
    rows, design = data.rows, data.design
    is_file = has_own_files(rows)
    paths = map_rows(lambda file: valid_utf8(os.fsdecode(file)), rows["file"]) if is_file else rows["name"]
    return pa.table(
        {
            "dataset": repeated(data.spec.label, len(rows)),
            "path": paths,
            **{name: rows[name] for name in ("label", "role", "id", "pixels_id")},
            "unit": design.whole_units,
            "copy_group": copy_numbers(rows),
            "scored": np.isin(np.arange(len(rows)), design.scored),
        }
    )


def _final_fits(plan: Plan) -> Iterator[tuple[FeatureSet, dict[str, Any], dict[str, Any]]]:
    for feature_set, agenda in plan.agendas:
        yield from (
            (feature_set, work.cell, agenda.outcomes[work.key]) for work in agenda.work if isinstance(work, FinalFit)
        )


def _ranked_fits(plan: Plan, results: Results, dataset: str) -> FinalFits:
    outcomes = {
        (cell["backbone"], cell["head"]): outcome
        for _, cell, outcome in _final_fits(plan)
        if cell["dataset"] == dataset and "failure" not in outcome
    }
    ranked = {pair: outcomes[pair] for pair in results.ranking(dataset) if pair in outcomes}
    return FinalFits(plan.datasets[dataset], ranked)


def _save_heads(plan: Plan, results: Results, fits: dict[str, FinalFits]) -> Iterator[HeadRecord]:
    rankings = {dataset: results.ranking(dataset) for dataset in plan.datasets}
    for feature_set, cell, outcome in _final_fits(plan):
        ranking, data = rankings[cell["dataset"]], feature_set.data
        if outcome.get("weights") and (pair := (cell["backbone"], cell["head"])) in ranking:
            about: dict[str, Any] = {
                "classes": data.classes,
                "columns": data.source.columns,
                "backbone": feature_set.recipe,
            }
            about |= data.spec.model_dump(include={"image_column", "feature_columns"}) | {"target": data.source.target}
            about |= fits[cell["dataset"]].about(pair)
            file = _head_file(*cell.values())
            plan.folder.write_table(file, head_table(outcome["weights"], about))
            yield HeadRecord(**cell, file=file, rank=1 + ranking.index(pair))


def _head_file(*names: str) -> str:
    return f"{HEADS}/{safe_name('head', *names)}.parquet"


def _earlier_heads(plan: Plan, replaced: set[str]) -> list[HeadRecord]:
    """List the heads that a wider study saved here, unless they were fitted on labels that have since been changed."""
    heads: list[HeadRecord] = []
    with suppress(InputError, Damaged):
        heads = [head for head in Record.read(plan.folder.path).saved_heads if head.file not in replaced]
        for label in {head.dataset for head in heads} & plan.datasets.keys():
            rows = Shelf(str(plan.folder.path), read_only=True).read("rows", ["dataset", "id", "label"])
            then, now = rows.filter(pc.field("dataset") == label), plan.datasets[label].rows
            if pc.any(pc.not_equal(then["label"], now["label"].take(pc.index_in(then["id"], now["id"])))).as_py():
                heads = [head for head in heads if head.dataset != label]
    return [head.model_copy(update={"is_earlier": True}) for head in heads if exists(plan.folder.path / head.file)]


def _record(plan: Plan, tables: list[str]) -> Record:
    cache = plan.placement.cache
    return Record(
        format=FORMAT_VERSION,
        study=plan.study,
        datasets={label: _dataset_record(data, *plan.metrics[label]) for label, data in plan.datasets.items()},
        backbones={each.label: each.recipe["identity"] for each, _ in plan.agendas if each.recipe},
        missing_backbones=plan.missing,
        dropped_backbones=plan.dropped,
        feature_sets=[feature_set_record(feature_set) for feature_set, _ in plan.agendas],
        saved_heads=[],
        unsaved_heads=[
            UnsavedHead(**cell, failure=outcome["failure"])
            for _, cell, outcome in _final_fits(plan)
            if "failure" in outcome
        ],
        unsavable_heads=[
            UnsavableHead(**cell, reason=reason)
            for _, cell, outcome in _final_fits(plan)
            if (reason := outcome.get("unsavable"))
        ],
        tables=tables,
        cache=None if cache == str(plan.folder.path / "cache") else without_secrets(cache),
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        hardware={
            "system": platform.platform(),
            "cpus": os.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        },
        **{key: value for kind in plan.kinds for key, value in kind.describe(plan.study).items()},
    )


def _dataset_record(data: PreparedDataset, metric: Metric, metric_reason: str) -> DatasetRecord:
    design = data.design
    lengths = design.target.lengths(design.scored)
    return DatasetRecord(
        digest=design.digest,
        train_rows=len(design.train),
        test_rows=len(design.scored),
        folds=len(design.folds(0)),
        classes=data.classes,
        test_rows_by_class=design.target.counts(design.scored).tolist(),
        target=data.source.target,
        test_lengths=None if lengths is None else lengths.tolist(),
        sizes=design.sizes,
        profile=data.profile,
        notes=data.notes,
        rendering=data.rendering,
        metric=metric,
        metric_reason=metric_reason,
        no_forecast=design.no_forecast,
        passed_over=data.passed_over,
    )
