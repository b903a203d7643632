"""A study of over 10,000 fits: how busy the workers are, the driver's memory, and the cost of tracking."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import cached_features, measured_run, paper_arguments, repeated, verdict

import libnbl
from libnbl.curves.metrics import METRIC_SCHEMA
from libnbl.tracking.client import QUIET
from libnbl.tracking.runs import all_runs
from libnbl.tracking.tracker import Tracker

SIZES = [10, 20, 30, 50, 70, 100, 150, 200, 300, 500, 700, 1000]
PLAIN_FITS = 200


def tracking_seconds_per_fit(results: libnbl.Results, folder: Path) -> tuple[float, float]:
    """Ours, and one MLflow run per fit with one batched call; each into a store that already exists."""
    os.environ.update(QUIET)
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    Tracker(None, folder, "warm-up", "benchmark").finish([])
    started = time.perf_counter()
    curves = [run for run in all_runs(results, Path(str(results.folder)), [], {}, []) if run.points]
    if problem := Tracker(None, folder, "ours", "benchmark").finish(curves):
        sys.exit(problem)
    ours = (time.perf_counter() - started) / len(results.table)

    client = MlflowClient(f"sqlite:///{folder}/plain.db")
    experiment = client.create_experiment("plain", folder.as_uri())
    started = time.perf_counter()
    for row in results.table.slice(0, PLAIN_FITS).to_pylist():
        run = client.create_run(experiment).info
        metrics = [
            Metric(name, float(row[name]), run.start_time, 0) for name in METRIC_SCHEMA.names if row[name] is not None
        ]
        client.log_batch(
            run.run_id, metrics, [Param(name, str(row[name])) for name in ("dataset", "backbone", "head", "m", "seed")]
        )
        client.set_terminated(run.run_id)
    return ours, (time.perf_counter() - started) / PLAIN_FITS


def main() -> int:
    parser = paper_arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=420)
    given, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.npz") for number in range(len(given.datasets))]
        for dataset, file in zip(given.datasets, files, strict=True):
            sample = cached_features(dataset, "resnet", given.cache)[1]
            np.savez(file, X=sample.train, y=sample.train_codes)
        out = Path(scratch, "out")
        chosen = repeated("--dataset", [f"features:{file}" for file in files])
        measured = measured_run(
            *chosen, "--set=heads=nb,lr", f"--set=seeds={given.seeds}", f"--set=sizes={SIZES}", "--out", out
        )
        results = libnbl.load(out)
        ours, plain = tracking_seconds_per_fit(results, Path(scratch))

    first, *_, last = np.flatnonzero(measured.fitting)
    busy = np.mean(measured.fitting[first : last + 1]) / cores
    early, late = measured.driver[first + (last - first) // 4], measured.driver[last]
    print(
        f"{len(results.table):,} fits in {measured.seconds:.0f} s; the driver's peak is {max(measured.driver):,.0f} MB"
    )
    verdicts = [
        verdict(f"{cores} workers are busy for {busy:.0%} of the fit stage (at least 85%)", busy >= 0.85),
        verdict(
            f"the driver holds {early:,.0f} MB a quarter of the way, and {late:,.0f} MB at the last fit (within 10%)",
            late <= 1.1 * early,
        ),
        verdict(
            f"tracking: {1e3 * ours:.2f} ms a fit against {1e3 * plain:.1f} ms, {plain / ours:.1f}x (at least 10x)",
            plain >= 10 * ours,
        ),
    ]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
