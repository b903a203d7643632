"""The advice, the forecast and `auto`'s saving of labels on real features, each against the error on fresh rows.

Each file is an .npz with X and y, and perhaps groups. Fresh rows are from groups that gave no label. Labels are plain
random draws, so a class may be rare or missing. Everything runs in this process, on one core.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import verdict
from threadpoolctl import threadpool_limits

from libnbl.analysis.advice import error_of_choice, rankings_by_size
from libnbl.analysis.curves import Curve
from libnbl.analysis.forecast import forecast
from libnbl.analysis.intervals import Errors, Scoring
from libnbl.analysis.metric import choose_metric
from libnbl.arrays import Floats, Integers
from libnbl.curves.design import FOLDS, Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.metrics import error_metrics, unpack_correct
from libnbl.curves.targets import Target
from libnbl.errors import InputError
from libnbl.heads import make_head
from libnbl.heads.pool import Pool

FRESH_SHARE = 0.4
SHOTS = (1, 2, 5)


class Data(NamedTuple):
    name: str
    features: Floats
    codes: Integers
    groups: Integers

    @classmethod
    def load(cls, path: str, ignored: list[str]) -> "Data":
        arrays = np.load(path)
        kept = ~np.isin(arrays["y"].astype(str), ignored)
        groups = arrays["groups"] if "groups" in arrays else np.arange(len(kept))
        numbered = (np.unique(each[kept], return_inverse=True)[1] for each in (arrays["y"], groups))
        return cls(Path(path).stem, arrays["X"][kept], *numbered)

    def split(self, seed: int) -> tuple[Integers, Integers]:
        """Give the rows that may be labelled, in random order, and the fresh rows."""
        random = np.random.default_rng(seed)
        places = random.permutation(self.groups.max() + 1)[self.groups]
        is_fresh = places < np.quantile(places, FRESH_SHARE)
        return random.permutation(np.flatnonzero(~is_fresh)), np.flatnonzero(is_fresh)

    def evaluation(self, train: Integers, test: Integers, seeds: int) -> Evaluation:
        rows = np.concatenate([train, test])
        target = Target(self.codes[rows].tolist(), len(train), rows.astype(np.uint64))
        design = Design(target, (len(train), len(test), 0, 0), self.groups[rows], seeds=seeds)
        return Evaluation(design, self.features[rows])


def curve(evaluation: Evaluation, head: object, sizes: list[int], scoring: Scoring) -> Curve:
    """Only as many of the first scored rows are used as `scoring` has."""

    def mistakes(m: int, seed: int) -> np.ndarray:
        return ~unpack_correct(evaluation.score(head, m, seed)[0]["correct"], len(scoring.units))

    seeds = range(evaluation.design.seeds)
    return {m: Errors.of(np.array([mistakes(m, seed) for seed in seeds]), scoring) for m in sizes}


def advice_covers(data: Data, labels: int, draw: int, seeds: int) -> bool:
    """Cross-validate the default heads on one draw of labels, and print the advice beside the truth."""
    available, fresh = data.split(draw)
    evaluation = data.evaluation(available[:labels], available[:0], seeds)
    design, classes = evaluation.design, np.array(evaluation.design.target.classes)
    metric, m, codes = choose_metric("auto", design)[0], design.sizes[-1], design.target.codes
    is_balanced, is_scored = metric == "balanced_error", np.isin(codes, codes[design.scored])
    scoring = Scoring(
        design.units[design.scored], codes[design.scored] if is_balanced else None, is_cross_validated=True
    )
    heads = {
        name: make_head(name, {"class_weight": "balanced"} if is_balanced else {}) for name in ("nb", "lr-cv", "auto")
    }
    sizes = sorted({max(len(classes), m // 2), m})
    curves = {"": {name: curve(evaluation, head, sizes, scoring) for name, head in heads.items()}}
    chosen = next(iter(rankings_by_size(curves)[m]))[1]
    stated = error_of_choice(curves, m, FOLDS / (FOLDS - 1), 0 if is_balanced else 1 - is_scored.mean())
    if is_balanced:  # It is the mean over the classes that were scored.
        fresh = fresh[np.isin(data.codes[fresh], classes[codes[is_scored]])]
    saved = design.target.fit(heads[chosen], evaluation.features, design.labelled)
    predicted = classes[saved.predict(data.features[fresh])]
    truth = error_metrics(predicted, data.codes[fresh])[metric]
    covers = stated.low <= truth <= stated.high
    figures = (
        f"{100 * stated.value:5.1f} ({100 * stated.low:4.1f} to {100 * stated.high:4.1f}), true {100 * truth:4.1f}"
    )
    print(f"  {labels:5} labels  {metric:15}{chosen:6}{figures}{'' if covers else '  outside'}", flush=True)
    return covers


def advice(data: Data, given: argparse.Namespace) -> bool:
    covered = []
    for draw, labels in enumerate(np.geomspace(50, 1000, given.draws).round().astype(int)):
        try:
            covered.append(advice_covers(data, labels, draw, given.seeds))
        except InputError as error:
            print(f"  {labels:5} labels  refused: {error}")
    return verdict(f"{sum(covered)} of {len(covered)} intervals hold the true error", np.mean(covered) >= 0.8)


def forecasts(data: Data, given: argparse.Namespace) -> bool:
    """Forecast from a quarter of the labels and half of the fresh rows. The other half gives the truth."""
    outcomes = []
    for draw in range(given.draws):
        train, fresh = data.split(draw)
        fresh = fresh[np.isin(data.codes[fresh], data.codes[train])]
        fresh = fresh[np.argsort(np.random.default_rng(draw).permutation(len(data.groups))[data.groups[fresh]])]
        scored, later = np.array_split(fresh, 2)
        evaluation, sizes = data.evaluation(train, scored, given.seeds), [len(train) // 2**k for k in (4, 3, 2, 1, 0)]
        head = make_head(("nb", "lr")[draw % 2], {})
        outlook = forecast(curve(evaluation, head, sizes[:3], Scoring(data.groups[scored])), data.codes.max() + 1)
        if not isinstance(outlook, str):
            truths = curve(data.evaluation(train, later, 1), head, sizes[3:], Scoring(later)).values()
            for ahead, truth in zip(map(outlook.error_at, (2, 4)), truths, strict=True):
                ranges = (ahead.high - ahead.low, outlook.start.high - outlook.start.low)
                outcomes.append((ahead.low <= truth.mean <= ahead.high, abs(ahead.value - truth.mean), *ranges))
    if not outcomes:
        return verdict("there are too few labels for any forecast", False)
    covered, miss, width, start = 100 * np.mean(outcomes, axis=0)
    print(f"  they miss by {miss:.1f} points; their ranges span {width:.1f}, and the errors' intervals {start:.1f}")
    return verdict(f"{covered:.0f} % of {len(outcomes)} ranges hold the true error", covered >= 80)


def labels(data: Data, given: argparse.Namespace) -> bool:
    """Compare `auto`, with the other rows as its pool, and `lr` with the same labels and with twice as many."""
    (train, fresh), classes, random = data.split(0), data.codes.max() + 1, np.random.default_rng(0)
    pool, orders = Pool.of(data.features[train]), [random.permutation(train) for _ in range(given.draws)]

    def errors(head: str, m: int) -> Floats:
        fits = (make_head(head, {}).fit_rows(data.features, data.codes, order[:m], pool=pool) for order in orders)
        return np.array([100 * np.mean(fit.predict(data.features[fresh]) != data.codes[fresh]) for fit in fits])

    holds = []
    for m in classes * np.array(SHOTS):
        auto, same, twice = errors("auto", m), errors("lr", m), errors("lr", 2 * m)
        lead = f"{np.mean(twice - auto):+.1f} ± {np.std(twice - auto, ddof=1) / np.sqrt(len(auto)):.1f}"
        print(f"  {m:4} labels  auto {auto.mean():.1f}, lr {same.mean():.1f}, lr with twice {twice.mean():.1f}: {lead}")
        holds.append(auto.mean() <= twice.mean())
    return verdict(f"auto needs half of lr's labels at {sum(holds)} of {len(holds)} sizes", all(holds))


def main() -> int:
    checks = {check.__name__: check for check in (advice, forecasts, labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--ignore-labels", nargs="+", default=[])
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=2, help="repeats of cross-validation, or subsets of each size")
    given, verdicts = parser.parse_args(), []
    for data in (Data.load(path, given.ignore_labels) for path in given.files):
        for name in given.checks:
            print(f"{data.name}: {name}, with errors in per cent", flush=True)
            verdicts.append(checks[name](data, given))
    return not all(verdicts)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
