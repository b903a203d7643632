"""`nbl run paper --backbone resnet` from an empty cache to the report, beside a plain script on the same cores.

The script has float32 timm, scikit-learn in a process per core, one MLflow run per fit, and one figure.
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from common import measured_run, verdict
from extraction import plain_loop
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import libnbl
from libnbl.tracking.client import QUIET

HEADS, SEEDS = {"nb": GaussianNB(), "lr": LogisticRegression(alpha=1 / 0.2, max_iter=1000)}, 5


def plain_fit(head: str, m: int, seed: int, X: Any, y: Any, X_test: Any, y_test: Any) -> float:
    rows = np.random.default_rng(seed).choice(len(y), m, replace=False)
    return 1 - make_pipeline(MinMaxScaler(), HEADS[head]).fit(X[rows], y[rows]).score(X_test, y_test)


def plain_study(folder: Path, sizes: list[int], out: Path) -> float:
    """Returns logistic regression's error at the largest size."""
    os.environ.update(QUIET)
    import mlflow

    arrays = []
    for part in ("train", "test"):
        table = pq.read_table(sorted(folder.glob(f"{part}*.parquet")))
        arrays += plain_loop([image["bytes"] for image in table["img"].to_pylist()])[0], table["label"].to_numpy()
    cells = list(product(HEADS, sizes, range(SEEDS)))
    errors = Parallel(-1)(delayed(plain_fit)(*cell, *arrays) for cell in cells)
    mlflow.set_tracking_uri(f"sqlite:///{out}/plain.db")
    for cell, error in zip(cells, errors, strict=True):
        with mlflow.start_run():
            mlflow.log_params(dict(zip(("head", "m", "seed"), cell, strict=True)))
            mlflow.log_metric("error", error)
    figure = Figure()
    figure.add_subplot().semilogx(sizes, np.reshape(errors, (len(HEADS), -1, SEEDS)).mean(axis=2).T)
    figure.savefig(out / "curves.png")
    return errors[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CIFAR-10 images in the Hugging Face layout")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        ours = measured_run("paper", "--backbone=resnet", f"--dataset=parquet:{folder}", "--out", scratch).seconds
        results = libnbl.load(scratch).table
        started, sizes = time.perf_counter(), sorted(set(results["m"].to_pylist()))
        error = plain_study(folder, sizes, Path(scratch))
        plain = time.perf_counter() - started
    print(f"lr at m = {sizes[-1]:,}: an error of {results['error'][-1].as_py():.2%}, and the script's {error:.2%}")
    return not verdict(f"{ours:.0f} s against {plain:.0f} s, {plain / ours:.1f}x (at least 4x)", plain >= 4 * ours)


if __name__ == "__main__":
    sys.exit(main())
