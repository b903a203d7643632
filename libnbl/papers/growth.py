"""How the rows that a head needs grow with the dimension, in the simulation."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from libnbl.analysis.intervals import LEVEL, Estimate
from libnbl.arrays import Floats


@dataclass(frozen=True)
class Growth:
    """`needed` is the geometric mean over seeds, by dimension; `exponent` is b in m = a n^b.

    A dimension at which any search never converged is `unfinished` and left out: the rest would read low.
    """

    needed: dict[int, Estimate]
    exponent: Estimate | None
    unfinished: list[int]


def growths(simulation: pa.Table) -> dict[int, dict[str, Growth]]:
    """Estimate how the labels needed grow with the dimension, for each class count and head."""
    found: dict[tuple[int, str], dict[int, list[int | None]]] = defaultdict(lambda: defaultdict(list))
    for row in simulation.filter(simulation["failure"].is_null()).to_pylist():
        found[row["classes"], row["head"]][row["dimension"]].append(row["m_converged"])
    result: dict[int, dict[str, Growth]] = {}
    for (classes, head), by_dimension in found.items():
        logs = {n: np.log(np.array(sizes, float)) for n, sizes in by_dimension.items() if None not in sizes}
        result.setdefault(classes, {})[head] = Growth(
            needed={n: _geometric_mean(values) for n, values in logs.items()},
            exponent=_slope(logs),
            unfinished=[n for n in by_dimension if n not in logs],
        )
    return result


def _geometric_mean(logs: Floats) -> Estimate:
    reach = _reach(float(np.var(logs)) / max(1, len(logs) - 1), len(logs) - 1)
    return Estimate(*np.exp([logs.mean(), logs.mean() - reach, logs.mean() + reach]).tolist())


def _slope(logs: dict[int, Floats]) -> Estimate | None:
    """Fit the slope by least squares. Every search has a sample of its own, so the points are independent."""
    if len(logs) < 2 or sum(map(len, logs.values())) < 3:
        return None
    x = np.concatenate([np.full(len(values), np.log(n)) for n, values in logs.items()])
    y = np.concatenate(list(logs.values()))
    x, y = x - x.mean(), y - y.mean()
    slope = float(x @ y / (x @ x))
    reach = _reach(float(np.sum((y - slope * x) ** 2) / (len(x) - 2) / (x @ x)), len(x) - 2)
    return Estimate(slope, slope - reach, slope + reach)


def _reach(variance: float, freedom: int) -> float:
    return float(stdtrit(freedom, (1 + LEVEL) / 2) * np.sqrt(variance)) if freedom else 0.0
