"""Heads beside scikit-learn's over the paper's grid: one seed, one core, float32, scaling and scoring included."""

import sys
import time
from typing import Any

import numpy as np
from common import Sample, cached_features, objective, paper_arguments, verdict
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import LogisticRegressionCV as PeerCV
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import MinMaxScaler
from threadpoolctl import threadpool_limits

from libnbl.curves.design import Design, Trial
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import fit_and_score
from libnbl.heads.calibration import inner_folds
from libnbl.heads.logistic_cv import USUAL_CS, LogisticRegressionCV


def time_both(head: Any, peer: Any, sample: Sample, shared: Evaluation, rows: Any) -> tuple[float, float]:
    started = time.perf_counter()
    outcome, _ = fit_and_score(head, shared.features, shared.design.target, [Trial(rows, shared.design.test)])
    between = time.perf_counter()
    scaler = MinMaxScaler(copy=False)
    peer.fit(scaler.fit_transform(sample.train[rows]), sample.train_codes[rows])
    peer.score(scaler.transform(sample.test.copy()), sample.test_codes)
    if not outcome.get("converged"):
        sys.exit(f"{head} did not converge: {outcome}")
    return between - started, time.perf_counter() - between


def chooses_c_faster(sample: Sample, design: Design, sizes: list[int]) -> bool:
    """The peer gets our folds, our normalised rows and our first four values of C; we may try more."""
    seconds, errors = np.zeros(2), []
    for m in sizes:
        rows = design.sampler.subset(m, 0)
        X, y = sample.train[rows], sample.train_codes[rows]
        started, ours = time.perf_counter(), LogisticRegressionCV().fit(X, y)
        between, transform = time.perf_counter(), ours.input_transform()
        peer = PeerCV(alphas=[1 / C for C in USUAL_CS], cv=inner_folds(y), scoring="neg_log_loss", max_iter=1000)
        peer.fit(transform(X), y)
        seconds += between - started, time.perf_counter() - between
        guesses = ours.predict(sample.test), peer.predict(transform(sample.test))
        errors.append([np.mean(guess != sample.test_codes) for guess in guesses])
    what = "lr-cv at m = {}: {:.2f} s against {:.2f} s, at errors of {:.1%} and {:.1%}".format(
        sizes, *seconds, *np.mean(errors, axis=0)
    )
    return verdict(f"{what}, {seconds[1] / seconds[0]:.1f}x (at least 5x)", seconds[1] >= 5 * seconds[0])


def main() -> int:
    parser = paper_arguments(__doc__)
    parser.add_argument("--backbone", default="resnet")
    given, verdicts = parser.parse_args(), []
    for dataset in given.datasets:
        features, sample = cached_features(dataset, given.backbone, given.cache)
        shared, design = sample.evaluation(), features.data.design
        lr, nb = features.heads["lr"], features.heads["nb"]
        print(f"{dataset}, {given.backbone}, C = {lr.C}")
        print("      m  lr (s) peer (s) iterations  objective / peer's - 1   nb (s) GaussianNB (s)")
        times, excesses = [], []
        for m in design.sizes:
            rows, peer = design.sampler.subset(m, 0), LogisticRegression(alpha=1 / lr.C, max_iter=1000)
            times.append(
                [*time_both(lr, peer, sample, shared, rows), *time_both(nb, GaussianNB(), sample, shared, rows)]
            )
            X, y = MinMaxScaler().fit_transform(sample.train[rows]), sample.train_codes[rows]
            ours = clone(lr).fit(X, y)
            excesses.append(objective(ours, X, y) / objective(peer, X, y) - 1)
            row = "{:7,} {:7.3f} {:8.3f} {:4} / {:3} {:23.1e} {:8.3f} {:14.3f}"
            print(row.format(m, *times[-1][:2], ours.n_iter_, peer.n_iter_[0], excesses[-1], *times[-1][2:]))
        lr_ours, lr_peer, nb_ours, nb_peer = np.sum(times, axis=0)
        verdicts += [
            verdict(
                f"nb: {nb_ours:.2f} s against {nb_peer:.2f} s, {nb_peer / nb_ours:.1f}x (at least 10x)",
                nb_peer >= 10 * nb_ours,
            ),
            chooses_c_faster(sample, design, [m for m in design.sizes if 500 <= m <= 2000]),
            verdict(
                f"lr: {lr_ours:.2f} s against {lr_peer:.2f} s, {lr_peer / lr_ours:.1f}x (at least 5x)",
                lr_peer >= 5 * lr_ours,
            ),
            verdict(f"objective at most {max(excesses):.1e} above the peer's (1e-4 allowed)", max(excesses) <= 1e-4),
        ]
    return not all(verdicts)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
