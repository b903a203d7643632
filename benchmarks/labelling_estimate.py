"""Whether the error that the labelling page shows is honest.

Each run hides the labels of some ready features, sets a third of the rows apart, and answers the page's batches with
the true labels. The page's estimate is then compared with the error, on the rows set apart, of `auto` as fitted on
those labels. Give .npz files with the arrays X and y.
"""

import argparse
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import verdict

import libnbl
from libnbl.annotation.collection import Collection
from libnbl.annotation.estimate import Standing, assess_labels
from libnbl.annotation.features import Extractor
from libnbl.annotation.session import BATCH_ROWS
from libnbl.datasets.picks import Entry
from libnbl.engine.progress import Progress

LEAST_COVERAGE = 0.85


def one_run(X: np.ndarray, y: np.ndarray, batches: int, seed: int) -> tuple[Standing, float, float]:
    apart, rows = np.split(np.random.default_rng(seed).permutation(len(X)), [len(X) // 3])
    with TemporaryDirectory() as scratch:
        # The random picks follow the rows' content, so a tiny change gives each run its own.
        np.savez(file := Path(scratch, "pool.npz"), X=X[rows] + 1e-5 * seed, y=[""] * len(rows))
        collection = Collection(libnbl.Study(datasets=[file], find_copies=False), Path(scratch, "labels.csv"), [])
        sample, paths = Extractor(collection, Progress()).sample(), collection.file.names.paths
        is_guessed = []
        for _ in range(batches):
            batch = sample.choose(collection.answers(), None, BATCH_ROWS)
            is_guessed += [] if batch.guesses is None else list(batch.guesses == y[rows[batch.rows]].astype(str))
            picks = zip(batch.rows, np.where(batch.is_random, "random", "model").tolist(), strict=True)
            given = {paths[row]: Entry(str(y[rows[row]]), "labelled", picked) for row, picked in picks}
            collection.file.update(lambda _, given=given: given)
        answers = collection.answers()
        standing = assess_labels(collection, sample, answers, None, threading.Event())
        collection.file.forget()
    labelled = rows[list(answers.labels)]
    head = libnbl.Auto().fit(X[labelled], y[labelled], pool=X[np.setdiff1d(rows, labelled)])
    return standing, 1 - head.score(X[apart], y[apart]), np.mean(is_guessed)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--batches", type=int, default=8)
    options, covered = parser.parse_args(), []
    for file in options.features:
        with np.load(file) as arrays:
            X, y = (arrays[name][arrays["y"].astype(str) != ""] for name in ("X", "y"))
        runs = [one_run(X, y, options.batches, seed) for seed in range(options.runs)]
        holds = [standing.error.low <= error <= standing.error.high for standing, error, _ in runs]
        shown, low, high, true = np.mean(
            [(*vars(standing.error).values(), error) for standing, error, _ in runs], axis=0
        )
        counts = f"held in {sum(holds)} of {len(holds)}, {np.mean([run[2] for run in runs]):.0%} of guesses right"
        print(f"{file.stem}: shown {shown:.1%} ({low:.1%} to {high:.1%}), true {true:.1%}, {counts}")
        covered += holds
    return verdict(
        f"the range held the true error in {LEAST_COVERAGE:.0%} of the runs", np.mean(covered) >= LEAST_COVERAGE
    )


if __name__ == "__main__":
    sys.exit(not main())
