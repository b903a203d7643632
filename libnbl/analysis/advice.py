"""Which backbone and head to use, and what error to expect of that choice."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from libnbl.analysis.curves import DatasetCurves
from libnbl.analysis.forecast import expected_gain
from libnbl.analysis.intervals import Errors, Estimate

_RESAMPLES = 400

# A backbone and a head.
Candidate = tuple[str, str]


@dataclass(frozen=True)
class RankEntry:
    """One candidate at one size. `behind` is its paired difference from the best candidate at that size."""

    error: Estimate
    behind: Estimate

    @property
    def is_tied(self) -> bool:
        """Whether it is the best candidate, or cannot be told from it."""
        return not self.behind.sign


def _errors_at(curves: DatasetCurves, m: int) -> dict[Candidate, Errors]:
    found = {(name, head): curve[m] for name, heads in curves.items() for head, curve in heads.items() if m in curve}
    return dict(sorted(found.items(), key=lambda entry: entry[1].mean))


def rankings_by_size(curves: DatasetCurves) -> dict[int, dict[Candidate, RankEntry]]:
    """Rank one dataset's candidates at each size, best first."""
    rankings = {}
    for m in sorted({m for heads in curves.values() for curve in heads.values() for m in curve}):
        errors = _errors_at(curves, m)
        best = next(iter(errors.values()))
        rankings[m] = {name: RankEntry(each.rate(), (each - best).difference()) for name, each in errors.items()}
    return rankings


def error_of_choice(
    curves: DatasetCurves, m: int, final_ratio: float = 1.0, unscored_share: float = 0.0, passed_over: float = 0.0
) -> Estimate:
    """Estimate the error on new rows of the candidate that looks best at size m.

    Its measured error is too low, since it was chosen on the same rows, so the selection bias is added. The saved head
    has `final_ratio` times the labels of a scored fit, so the interval reaches down by what those may gain.
    `unscored_share` of the rows are in classes that could not be held out. As in Good and Turing's estimate, about as
    many new rows are of classes that have no label at all, so that share counts as mistakes. Nothing is known
    of the share that was `passed_over` in labelling, so the interval reaches up to where all of it is wrong.
    """
    errors = _errors_at(curves, m)
    (backbone, head), best = next(iter(errors.items()))
    measured, bias = best.rate(), _selection_bias(list(errors.values()))
    value, high = (min(1.0, each + bias) for each in (measured.value, measured.high))
    value, high = (each + unscored_share * (1 - each) for each in (value, high))
    high += passed_over * (1 - high)
    # The low end takes no bias, since there is none if the candidate really is the best.
    return Estimate(value, max(0.0, measured.low - expected_gain(curves[backbone][head], final_ratio)), high)


def _selection_bias(errors: list[Errors]) -> float:
    """Each bootstrap resample of the units chooses a candidate. Those left out compare it with the first."""
    shares, random = errors[0].scoring.shares, np.random.default_rng(0)
    weighted = np.array([each.by_unit for each in errors]) * shares.astype(np.float32)
    regret = weight = 0.0
    for _ in range(_RESAMPLES if len(errors) > 1 else 0):
        drawn = np.bincount(random.integers(len(shares), size=len(shares)), minlength=len(shares))
        chosen, left_out = (weighted @ drawn.astype(np.float32)).argmin(), drawn == 0
        regret += float((weighted[chosen] - weighted[0])[left_out].sum())
        weight += float(shares[left_out].sum())
    return max(0.0, regret / weight) if weight else 0.0


def commonest_mistakes(by_seed: Iterable[bytes]) -> list[tuple[int, int, float]]:
    """List the true class, the class predicted and the mean count over seeds, with the commonest first."""
    triples = [np.frombuffer(packed, np.int32).reshape(-1, 3).tolist() for packed in by_seed]
    totals: Counter[tuple[int, int]] = Counter()
    for truth, predicted, count in (triple for of_seed in triples for triple in of_seed):
        totals[truth, predicted] += count
    return [(*pair, count / len(triples)) for pair, count in totals.most_common()]
