"""How well `suspect` finds flipped labels in a default study, beside cleanlab on the same labels."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from cleanlab.filter import find_label_issues
from common import verdict
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

import libnbl

SHARE = 0.1
FLIPS = ("random", "next-class", "none")


def ours(X: Any, labels: Any) -> tuple[Any, str]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "rows.npz", X=X, y=labels)
        study = libnbl.Study(datasets=[f"features:{path}"], sizes=[len(X) * 3 // 4], seeds=1)
        results = libnbl.run(study, out=Path(folder) / "out", progress=False)
    table = results.predictions.to_pandas()
    flagged = [int(path.rpartition(":")[2]) for path in table.path[table.suspect]]
    return np.isin(np.arange(len(X)), flagged), results.advice.datasets[0].head


def cleanlabs(X: Any, labels: Any) -> list[Any]:
    """Flag rows from five-fold logistic regression on unit-length features, once for each of three penalties."""
    inputs = normalize(X - X.mean(axis=0))
    models = (LogisticRegression(alpha=1 / C, max_iter=300) for C in (1, 10, 100))
    probabilities = (cross_val_predict(model, inputs, labels, method="predict_proba") for model in models)
    return [find_label_issues(labels, each, n_jobs=1) for each in probabilities]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+", type=Path, help=".npz files with X and y")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--flips", nargs="+", choices=FLIPS, default=FLIPS)
    arguments, holds = parser.parse_args(), True
    for path in arguments.features:
        data, random = np.load(path), np.random.default_rng(1)
        rows = random.permutation(len(data["y"]))[: arguments.rows]
        X, (classes, y) = data["X"][rows], np.unique(data["y"][rows], return_inverse=True)
        shifts = dict(zip(FLIPS, (random.integers(1, len(classes), len(y)), 1, 0), strict=True))
        flipped = {
            name: np.where(random.random(len(y)) < SHARE, (y + shifts[name]) % len(classes), y) for name in FLIPS
        }
        for name in arguments.flips:
            labels = flipped[name]
            (flags, head), peers, is_wrong = ours(X, labels), cleanlabs(X, labels), labels != y
            what = f"{path.stem}, flips {name}, {head}:"
            if is_wrong.any():
                f1, peer = f1_score(is_wrong, flags), max(f1_score(is_wrong, each) for each in peers)
                holds &= verdict(f"{what} F1 {f1:.2f}, cleanlab's best {peer:.2f}", f1 >= peer)
            else:
                peer = min(each.mean() for each in peers)
                holds &= verdict(
                    f"{what} {flags.mean():.1%} flagged, cleanlab's least {peer:.1%}", flags.mean() <= peer
                )
    return not holds


if __name__ == "__main__":
    sys.exit(main())
