"""The runs that a tracking store should hold."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from libnbl.cache.versions import FITTING_VERSION
from libnbl.curves.fitting import CELL_SCHEMA, Outcome
from libnbl.curves.metrics import METRIC_SCHEMA
from libnbl.files import safe_name
from libnbl.hashing import digest_file, digest_values
from libnbl.results.extras import ExtraCurves, ExtraMetrics
from libnbl.results.record import FeatureSetRecord
from libnbl.results.results import Results
from libnbl.tracking.appearance import short_name

Points = dict[int, dict[str, float]]


@dataclass(frozen=True)
class Run:
    """One MLflow run: a learning curve, the mean of such curves over the seeds, or the whole study.

    `subject` says what the run is about, such as its dataset, backbone, head and seed. `inputs_digest` covers all that
    decided its numbers. A stored run with the same subject is outdated if its inputs differ. If only its number of
    `seeds` differs, it is an earlier mean, which this one replaces.

    `points` has the metrics at each step, and `datasets` the digest of each dataset by label. `artifacts` and `models`
    give the file for each path inside the run.
    """

    kind: str
    subject: dict[str, Any]
    inputs_digest: str
    settings: dict[str, Any] = field(default_factory=dict)
    points: Points = field(default_factory=dict)
    seeds: int | None = None
    datasets: Mapping[str, str] = field(default_factory=dict)
    failure: str = ""
    artifacts: Mapping[str, Path] = field(default_factory=dict)
    models: Mapping[str, Path] = field(default_factory=dict)

    @property
    def subject_digest(self) -> str:
        return digest_values(self.kind, self.subject)

    @property
    def key(self) -> str:
        return digest_values(self.subject_digest, self.inputs_digest, self.seeds)

    @property
    def data_digest(self) -> str:
        """The digest of the one dataset that a curve was fitted on. It is empty for any other run."""
        return self.datasets.get(self.subject.get("dataset", ""), "")

    def content_digest(self) -> str:
        """Return a digest that changes when the run gains a point or a metric, or when one of its files changes."""
        files = {name: digest_file(file) for name, file in {**self.artifacts, **self.models}.items()}
        return digest_values({step: sorted(values) for step, values in self.points.items()}, self.failure, files)

    @property
    def parameters(self) -> dict[str, str]:
        given = self.subject | self.settings | ({"seeds": self.seeds} if self.seeds else {})
        return {name: str(value)[:6000] for name, value in given.items()}  # MLflow's limit.

    @property
    def status(self) -> str:
        return "FAILED" if self.failure else "FINISHED"

    @property
    def name(self) -> str:
        """The name that MLflow shows. It often cuts a name short, so the part that differs most comes first."""
        if self.kind == "study":
            return "study"
        subject = self.subject
        others = (f"{value} {name}" for name, value in subject.items() if name not in ("dataset", "head", "seed"))
        features = short_name(subject["backbone"]) if "backbone" in subject else ", ".join(others)
        seed = "mean" if self.kind == "mean" else f"seed {subject['seed']}"
        return " / ".join([*(part[:75] for part in (subject["head"], features, short_name(subject["dataset"]))), seed])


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
    yield Run(
        "study", subject, digest_values(list(datasets.values())), datasets=datasets, artifacts=files, models=chosen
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
