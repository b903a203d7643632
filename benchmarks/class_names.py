"""What class names give with no labels, and what useless names or a lopsided pool cost against `auto` without names."""

import argparse
import sys
from collections import defaultdict

import numpy as np
from common import verdict
from threadpoolctl import threadpool_limits

import libnbl
from libnbl.arrays import Integers
from libnbl.backbones import Backbone
from libnbl.engine.class_names import class_vectors
from libnbl.engine.feature_set import FeatureSet
from libnbl.heads import Auto, NamedAuto, ZeroShot
from libnbl.heads.pool import Pool

MOST_POOL_ROWS = 4000


def worst_cost(feature_set: FeatureSet, backbone: Backbone) -> float:
    design, classes = feature_set.data.design, feature_set.data.classes
    X, codes = feature_set.features.take(design.labelled), design.target.codes
    real = np.array([feature_set.class_vectors[name] for name in classes])

    def read(names: list[str]) -> np.ndarray:
        return np.array(list(class_vectors(backbone, names, feature_set.cache).values()))

    def error(vectors: np.ndarray | None, rows: Integers, pool: Pool) -> float:
        head = Auto() if vectors is None else NamedAuto(dict(enumerate(vectors)))
        return 100 * (1 - head.fit(X[rows], codes[rows], pool).score(X[design.test], codes[design.test]))

    pooled = design.pool(design.train)[:MOST_POOL_ROWS]
    pool, few = Pool.of(X[pooled]), Pool.of(X[pooled[codes[pooled] % 5 == 0]])
    alone = (
        ZeroShot(dict(enumerate(real))).fit(X),
        NamedAuto(dict(enumerate(real))).fit(X[pooled], -np.ones(len(pooled), int), pool),
    )
    without_labels = (f"{100 * np.mean(head.predict(X[design.test]) != codes[design.test]):.1f}" for head in alone)
    print(
        f"{', '.join(feature_set.names.values())}: error (%) of zero-shot and of auto with no labels:", *without_labels
    )

    numbers = range(len(classes))
    useless = {
        "numbers": read([str(n) for n in numbers]),
        "batches": read([f"batch_{chr(97 + n % 26) * (1 + n // 26)}" for n in numbers]),
    }
    costs = defaultdict(lambda: np.zeros(len(design.sizes)))
    for seed in range(design.seeds):
        names = {"real": real, **useless, "shuffled": np.random.default_rng(seed).permutation(real)}
        for place, m in enumerate(design.sizes):
            ((rows, _),) = design.trials(m, seed)
            plain, lopsided = error(None, rows, pool), few.with_rows(X[rows])
            for kind, vectors in names.items():
                costs[kind][place] += (error(vectors, rows, pool) - plain) / design.seeds
            costs["a fifth pooled"][place] += (error(real, rows, lopsided) - error(None, rows, lopsided)) / design.seeds
    for kind, points in costs.items():
        print(f"  {kind:16}", *(f"{each:+5.1f}" for each in points), f"points at {design.sizes} labels", flush=True)
    return max(points.max() for kind, points in costs.items() if kind != "real")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file with the datasets and backbones, whose features are in the cache")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 10])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", default="runs/benchmarks/cache")
    given = parser.parse_args()
    keys = {"evaluation": "holdout", "heads": ["auto"], "shots": given.shots, "seeds": given.seeds}
    plan = libnbl.plan(given.study, set=keys, out="runs/benchmarks/plan", cache=given.cache)
    if plan.searches_left or any(job.images_left for job in plan.jobs):
        sys.exit(f"first: nbl run {given.study} --cache {given.cache}")
    named = [(each, job.extraction.backbone) for job in plan.jobs for each, _ in job.agendas if each.class_vectors]
    worst = max(worst_cost(*pair) for pair in named)
    return not verdict(f"useless names or a lopsided pool cost at most {worst:.1f} points (1 allowed)", worst <= 1)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
