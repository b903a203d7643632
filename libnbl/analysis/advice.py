"""Which backbone and head to use, and how good that choice really is."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from libnbl.analysis.curves import Curve
from libnbl.analysis.intervals import Errors, Estimate

_RESAMPLES = 400

# A backbone and a head.
Candidate = tuple[str, str]


@dataclass(frozen=True)
class Place:
    """`behind` is the paired difference from the first at this budget; a tie is an interval that holds zero."""

    error: Estimate
    behind: Estimate


def _errors_at(backbones: dict[str, dict[str, Curve]], m: int) -> dict[Candidate, Errors]:
    found = {(name, head): curve[m] for name, heads in backbones.items() for head, curve in heads.items() if m in curve}
    return dict(sorted(found.items(), key=lambda entry: entry[1].mean))


def places_by_budget(backbones: dict[str, dict[str, Curve]]) -> dict[int, dict[Candidate, Place]]:
    """One dataset's candidates at each size, best first."""
    places = {}
    for m in sorted({m for heads in backbones.values() for curve in heads.values() for m in curve}):
        errors = _errors_at(backbones, m)
        first = next(iter(errors.values()))
        places[m] = {name: Place(each.rate(), (each - first).difference()) for name, each in errors.items()}
    return places


def error_of_choosing(backbones: dict[str, dict[str, Curve]], m: int) -> Estimate:
    """The error to expect of whichever candidate looks best at m, which its own test error flatters.

    Each bootstrap resample of the test rows chooses a candidate, and the rows that it left out score it.
    """
    errors = list(_errors_at(backbones, m).values())
    mistakes = np.array([each.by_row for each in errors])
    rows, random = mistakes.shape[1], np.random.default_rng(0)
    regrets = []
    for _ in range(_RESAMPLES if len(errors) > 1 else 0):
        drawn = np.bincount(random.integers(rows, size=rows), minlength=rows).astype(mistakes.dtype)
        if not drawn.all():
            regrets.append((mistakes[(mistakes @ drawn).argmin()] - mistakes[0])[drawn == 0].mean())
    flattery = max(0.0, float(np.mean(regrets))) if regrets else 0.0
    seen = errors[0].rate()
    return Estimate(*(min(1.0, value + flattery) for value in (seen.value, seen.low, seen.high)))


def commonest_mistakes(by_seed: Iterable[bytes]) -> list[tuple[int, int, float]]:
    """The true class, the class predicted, and the mean count over seeds; commonest first."""
    triples = [np.frombuffer(packed, np.int32).reshape(-1, 3).tolist() for packed in by_seed]
    totals: Counter[tuple[int, int]] = Counter()
    for truth, predicted, count in (triple for of_seed in triples for triple in of_seed):
        totals[truth, predicted] += count
    return [(*pair, count / len(triples)) for pair, count in totals.most_common()]
