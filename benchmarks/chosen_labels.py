"""How many plain random labels `lr` needs for the error that `auto` has on chosen labels, on one core.

Every label is counted, the random quarter too. Beside ours runs plain uncertainty herding with `lr`, which spends no
label at random. A dataset with no test part is cross-validated, with each group on one side.
"""

import argparse
import sys
from collections import defaultdict
from statistics import geometric_mean

import numpy as np
from common import verdict
from scipy.special import log_softmax, softmax
from threadpoolctl import threadpool_limits

import libnbl
from libnbl.analysis.savings import labels_needed
from libnbl.arrays import Floats, Integers
from libnbl.curves.active import usual_batch_size
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.herding import herd
from libnbl.engine.feature_set import FeatureSet
from libnbl.heads import Auto, LogisticRegression, NamedAuto
from libnbl.heads.transform import unit_rows

HERDED_ROWS = 3000
# Small random subsets are cheap and vary the most, so they are drawn this many times as often.
MORE_DRAWS = 4
TARGETS = {"chosen, auto": 3, "chosen, auto, names": 5}


def doubts(evaluation: Evaluation, labelled: Integers, rows: Integers) -> Floats:
    """One less the margin of `lr`, at the temperature that suits a held-out third of the labels."""
    target, features = evaluation.design.target, evaluation.features

    def scores(train: Integers, test: Integers) -> Floats:
        return target.predict(target.fit(LogisticRegression(), features, train), features[test], test).scores

    if not len(labelled):
        return np.ones(len(rows))
    factor, held, rest = 1.0, labelled[::3], np.delete(labelled, slice(0, None, 3))
    if len(held := held[np.isin(target.codes[held], target.codes[rest])]):
        found, own = scores(rest, held), (np.arange(len(held)), target.codes[held])
        factor = max(np.geomspace(0.25, 4, 9), key=lambda each: log_softmax(each * found, axis=1)[own].sum())
    top = np.sort(softmax(factor * scores(labelled, rows), axis=1))
    return 1 - (top[:, -1] - top[:, -2]) + 1e-6


def plain_herding(evaluation: Evaluation, train: Integers, count: int, seed: int) -> Integers:
    points = unit_rows(evaluation.features - evaluation.features[train].mean(axis=0))
    labelled, random = train[:0], np.random.default_rng(seed)
    while len(labelled) < count:
        rows = random.permutation(np.setdiff1d(train, labelled))[:HERDED_ROWS]
        weights, wanted = doubts(evaluation, labelled, rows), usual_batch_size(len(labelled))
        labelled = np.append(labelled, rows[herd(points[rows], weights, points[labelled], points[rows], wanted)])
    return labelled


def random_curve(evaluation: Evaluation, seeds: int) -> dict[int, float]:
    """The error of `lr` on plain random labels, doubling from one per class to all of them."""
    design = evaluation.design
    classes, most = len(design.target.classes), min(len(fold.train) for fold in design.folds(0))
    curve = {}
    for m in [*(classes * 2**power for power in range(20) if classes * 2**power < 0.8 * most), most]:
        draws = range(1 if m > most / 2 else seeds * MORE_DRAWS if m <= 200 else seeds)
        curve[m] = np.mean([evaluation.score(LogisticRegression(), m, seed)[0]["error"] for seed in draws])
    return curve


def chosen_curves(evaluation: Evaluation, feature_set: FeatureSet) -> dict[str, list[float]]:
    design, vectors = evaluation.design, feature_set.class_vectors
    errors = defaultdict(list)
    for seed in range(design.seeds):
        herded = [plain_herding(evaluation, fold.train, design.chosen_count, seed) for fold in design.folds(seed)]
        ways = {
            "herding, lr": (LogisticRegression(), herded),
            "chosen, auto": (Auto(), design.choose(evaluation.features, seed)),
        }
        if vectors:
            ways["chosen, auto, names"] = NamedAuto(vectors), design.choose(evaluation.features, seed, vectors)
        for name, (head, orders) in ways.items():
            trials = {m: design.chosen_trials(orders, m, seed) for m in design.sizes}
            errors[name].append([evaluation.score(head, m, seed, each)[0]["error"] for m, each in trials.items()])
    return {name: np.mean(by_seed, axis=0).tolist() for name, by_seed in errors.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file with the datasets and backbones, whose features are in the cache")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 5, 10, 20], help="mean labels per class")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--cache", default="runs/benchmarks/cache")
    given = parser.parse_args()
    keys = {"sampling": "active", "evaluation": "cross-validation", "heads": ["auto"], "metric": "error"}
    keys |= {"shots": given.shots, "seeds": given.seeds}
    plan = libnbl.plan(given.study, set=keys, out="runs/benchmarks/plan", cache=given.cache)
    if plan.searches_left or any(job.images_left for job in plan.jobs):
        sys.exit(f"first: nbl run {given.study} --cache {given.cache}")
    ratios = defaultdict(list)
    for feature_set, _ in plan.agendas:
        design = feature_set.data.design
        evaluation = Evaluation(design, feature_set.features.take(np.arange(design.row_count)), with_pool=True)
        random = random_curve(evaluation, given.seeds)
        print(f"{', '.join(feature_set.names.values())}: error (%) at {design.sizes} labels | times as many for lr")
        print(f"  {'random, lr':20}", ", ".join(f"{100 * error:.1f} at {m}" for m, error in random.items()))
        for name, errors in chosen_curves(evaluation, feature_set).items():
            # An error that lr never reaches counts as all of its training rows, which understates the saving.
            needed = [labels_needed({1: 1.0} | random, error) for error in errors]
            times = [count / m for count, m in zip(needed, design.sizes, strict=True)]
            ratios[name] += times
            cells = (
                f"{each:4.1f}{'+' if count == max(random) else ' '}" for each, count in zip(times, needed, strict=True)
            )
            print(
                f"  {name:20}",
                *(f"{100 * error:5.1f}" for error in errors),
                "|",
                *cells,
                f"| {geometric_mean(times):.2f}",
                flush=True,
            )
    means = {name: geometric_mean(times) for name, times in ratios.items()}
    print(f"herding, lr: {means['herding, lr']:.2f} times")
    met = [
        verdict(f"{name}: {means[name]:.2f} times (at least {least})", means[name] >= least)
        for name, least in TARGETS.items()
        if name in means
    ]
    return not all(met)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
