"""The runs that a tracking store should hold."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from libnbl.cache.versions import FITTING_VERSION
from libnbl.curves.fitting import CELL_SCHEMA, Outcome
from libnbl.curves.metrics import METRIC_SCHEMA
from libnbl.files import safe_name
from libnbl.hashing import digest_values
from libnbl.results.extras import ExtraCurves, ExtraMetrics
from libnbl.results.record import FeatureSetRecord
from libnbl.results.results import Results
from libnbl.tracking.head_model import model_of
from libnbl.tracking.run import Points, Run


def with_metrics(
    fits: Iterable[Outcome], extra: ExtraMetrics, rows_of: Callable[[str], Iterable[Outcome]]
) -> list[Outcome]:
    """Give each fit the key `metrics`: its own, and those in the rows of the extra tables."""
    cell = itemgetter(*CELL_SCHEMA.names)
    found = {cell(fit): fit | {"metrics": _numbers(fit, METRIC_SCHEMA.names)} for fit in fits}
    for table, metrics_in in extra.items():
        for row in rows_of(table):
            found[cell(row)]["metrics"] |= metrics_in(row)
    return list(found.values())


def feature_set_runs(feature_set: FeatureSetRecord, fits: Iterable[Outcome], seeds: int) -> list[Run]:
    """Return a curve over m for each head and seed, and a mean for each head that has all its seeds.

    `fits` come from `with_metrics`.
    """
    runs, record = [], feature_set.model_validate_json(feature_set.model_dump_json())  # As it is when read back.
    for head, of_head in _grouped(fits, "head").items():
        identity = record.heads[head]
        template = Run(
            "curve",
            {"dataset": record.dataset, "backbone": record.backbone, "head": head},
            digest_values(record.data, record.features, record.sampling, identity, FITTING_VERSION),
            {"precision": record.precision, "sampling": record.sampling["rule"], **identity["parameters"]},
            datasets={record.dataset: record.data},
        )
        runs += _curves(template, of_head, "m", "error", seeds)
    return runs


def all_runs(
    results: Results, out: Path, artifacts: Sequence[Path], metrics: ExtraMetrics, curves: Iterable[ExtraCurves]
) -> Iterator[Run]:
    """Yield every run of a finished study. Its `study` run holds the files in `artifacts`, and no others.

    A file in `out`, which is the output folder or a copy of it, keeps its subfolder there.
    Any other file goes by its name alone.
    """
    record, study = results.record, results.record.study
    present = {table: metrics_in for table, metrics_in in metrics.items() if table in results.tables}
    fits = with_metrics(results.table.to_pylist(), present, lambda table: results.tables[table].to_pylist())
    by_feature_set = _grouped(fits, "dataset", "backbone")
    for feature_set in record.feature_sets:
        yield from feature_set_runs(feature_set, by_feature_set[feature_set.dataset, feature_set.backbone], study.seeds)
    for each in curves:
        template = Run("curve", each.subject, each.inputs_digest, each.settings, datasets={each.subject["dataset"]: ""})
        rows = [row | {"metrics": _numbers(row, [each.metric])} for row in each.rows]
        yield from _curves(template, rows, each.step, each.metric, study.seeds)
    subject = {kind: ", ".join(spec.label for spec in getattr(study, kind)) for kind in ("datasets", "backbones")}
    datasets = {label: data.digest for label, data in record.datasets.items()}
    files = {(file.relative_to(out).as_posix() if file.is_relative_to(out) else file.name): file for file in artifacts}
    chosen: dict[str, Path] = {}
    for entry in sorted(record.saved_heads, key=attrgetter("rank")):
        name = "model" if len(record.datasets) == 1 else safe_name("model", entry.dataset)
        chosen.setdefault(name, out / entry.file)
    models = {name: model_of(file) for name, file in chosen.items()}
    yield Run(
        "study", subject, digest_values(list(datasets.values())), datasets=datasets, artifacts=files, models=models
    )


def _curves(template: Run, rows: Sequence[Outcome], step: str, main_metric: str, seeds: int) -> list[Run]:
    """Fill `template` once for each seed in `rows`, with the column `step` as the x axis, and once with their mean."""
    curves = []
    for seed, of_seed in _grouped(rows, "seed").items():
        curves.append(
            replace(
                template,
                subject=template.subject | {"seed": seed},
                points={row[step]: row["metrics"] for row in of_seed if row["metrics"]},
                failure=next((row["failure"] for row in of_seed if row.get("failure")), ""),
            )
        )
    if len(curves) < seeds:
        return curves
    means: Points = {}
    for at in set.intersection(*(set(curve.points) for curve in curves)):
        names = set.intersection(*(set(curve.points[at]) for curve in curves))
        columns = {name: [curve.points[at][name] for curve in curves] for name in names}
        means[at] = {name: fmean(values) for name, values in columns.items()}
        if seeds > 1:
            means[at][f"{main_metric}_std"] = stdev(columns[main_metric])
    return [*curves, replace(template, kind="mean", points=means, seeds=seeds)]


def _numbers(row: Outcome, names: Sequence[str]) -> dict[str, float]:
    return {name: float(row[name]) for name in names if row.get(name) is not None}


def _grouped(rows: Iterable[Outcome], *names: str) -> dict[Any, list[Outcome]]:
    groups = defaultdict(list)
    key = itemgetter(*names)
    for row in rows:
        groups[key(row)].append(row)
    return groups
