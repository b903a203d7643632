"""Naive Bayes against logistic regression on the same subsets: who converges first, and who leads when."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from libnbl.analysis.curves import Curve
from libnbl.analysis.intervals import Errors, Estimate
from libnbl.arrays import Floats

NEAR = 0.01  # The paper's threshold for having converged.
_FALSE_ALARMS = 0.05
LEAST_SIZES, LEAST_SEEDS = 3, 2


@dataclass(frozen=True)
class Regimes:
    """`lead` is NB's lead by size: LR's error less NB's.

    two_regimes: "yes" if NB is shown to lead at small sizes and LR at larger ones; "unclear" if only the
        means say so; else "no".
    crossover: where the mean lead turns to LR for good, between the last size at which NB is shown to lead
        and the first after it at which LR is. Only with "yes".
    faster: the head whose error lies nearer its own final one, averaged over the sizes; None for a tie.
    near: by head, the size from which the mean error stays within `NEAR` of the final one.
    """

    lead: dict[int, Estimate]
    two_regimes: Literal["yes", "unclear", "no"]
    crossover: Estimate | None
    faster: Literal["nb", "lr"] | None
    near: dict[str, float]


def compare(nb: Curve, lr: Curve) -> Regimes | None:
    """Compare the two heads' curves, or return None if there are too few sizes or seeds to tell."""
    sizes = sorted(nb.keys() & lr.keys())
    if len(sizes) < LEAST_SIZES or len(nb[sizes[0]].by_seed) < LEAST_SEEDS:
        return None
    leads = [lr[m] - nb[m] for m in sizes]
    means = np.array([lead.mean for lead in leads])
    pointwise = [lead.difference() for lead in leads]

    # Two regimes means that some cut has NB ahead on average below it, and LR above. Both must hold, so each
    # is a one-sided test at the full level; the level is divided among the cuts tried.
    cuts = range(1, len(sizes))
    level = 1 - 2 * _FALSE_ALARMS / len(cuts)
    last_nb = [cut - 1 for cut in cuts if Errors.average(leads[:cut]).difference(level).sign > 0]
    first_lr = [cut for cut in cuts if Errors.average(leads[cut:]).difference(level).sign < 0]
    turns = [place for place in range(len(sizes) - 1) if means[place] > 0 >= means[place + 1]] if means[-1] < 0 else []
    crossover = None
    if turns and last_nb and first_lr and last_nb[0] < first_lr[-1]:
        turn = turns[-1]
        low = max((m for m, lead in zip(sizes[: turn + 1], pointwise, strict=False) if lead.sign > 0), default=sizes[0])
        high = min(
            (m for m, lead in zip(sizes, pointwise, strict=True) if m > sizes[turn] and lead.sign < 0),
            default=sizes[-1],
        )
        crossover = Estimate(_crossing(sizes, means, turn), low, high)

    # LR's distance from its final error less NB's is the lead now less the final lead.
    slower = (Errors.average(leads[:-1]) - leads[-1]).difference().sign
    return Regimes(
        lead=dict(zip(sizes, pointwise, strict=True)),
        two_regimes="yes" if crossover else "unclear" if turns else "no",
        crossover=crossover,
        faster="nb" if slower > 0 else "lr" if slower < 0 else None,
        near={"nb": _near_from(nb, sizes), "lr": _near_from(lr, sizes)},
    )


def _near_from(curve: Curve, sizes: list[int]) -> float:
    excess = np.array([curve[m].mean - curve[sizes[-1]].mean - NEAR for m in sizes])
    far = np.flatnonzero(excess > 0)
    return _crossing(sizes, excess, far[-1]) if len(far) else sizes[0]


def _crossing(sizes: list[int], values: Floats, place: int) -> float:
    """Find the size at which `values` reaches zero between this place and the next, interpolating in log m."""
    share = values[place] / (values[place] - values[place + 1])
    return float(sizes[place] * (sizes[place + 1] / sizes[place]) ** share)
