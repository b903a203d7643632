"""Decides which work is spread over several cores, and over how many."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from libnbl.engine.executor import Capacity
from libnbl.engine.work import Cost

# A team's processes take this long to start, and the leader's link carries this many bytes a second.
SECONDS_TO_START, BYTES_PER_SECOND = 3.0, 1e9
_LEAST_GAIN = 0.1  # As a share of the study's time. The estimates cannot tell smaller gains from none.
_TIGHTENING = 0.9


def seconds_on(cost: Cost, cores: int, capacity: Capacity) -> float:
    """Estimate how long the work takes on this many cores."""
    if cores == 1 or not cost.blocks:
        return cost.seconds
    serial = min(cost.blocks.serial_seconds, cost.seconds)
    sending = len(capacity.team_shape(cores)) * cost.blocks.bytes_per_member / BYTES_PER_SECOND
    return SECONDS_TO_START + serial + (cost.seconds - serial) / cores + sending


def spread(costs: Mapping[str, Cost], capacity: Capacity, other_seconds: float = 0) -> dict[str, Cost]:
    """Return the costs with `cores` set, where that shortens the study.

    Spreading adds work, so it pays only while some cores would otherwise wait for a long fit. Ever shorter deadlines
    are tried, each fit gets the fewest cores that meet the deadline, and the choice that ends soonest is kept.
    `other_seconds` is the work on other feature sets that can keep cores busy meanwhile.
    """
    all_cores, seconds = max(1, capacity.cpus), other_seconds + sum(cost.seconds for cost in costs.values())
    long = [key for key, cost in costs.items() if cost.seconds > max(SECONDS_TO_START, seconds / all_cores / 4)]
    long.sort(key=lambda key: -costs[key].seconds)  # As the scheduler starts them.
    if all_cores == 1 or not long:
        return dict(costs)
    short_seconds = seconds - sum(costs[key].seconds for key in long)

    @cache
    def times(cost: Cost) -> list[float]:
        return [seconds_on(cost, cores, capacity) for cores in range(1, all_cores + 1)]

    def fewest_cores(cost: Cost, deadline: float) -> int:
        return 1 + int(np.argmax(np.array(times(cost)) <= max(deadline, min(times(cost)))))

    def duration(shares: list[int]) -> float:
        runs = [(cores, times(costs[key])[cores - 1]) for key, cores in zip(long, shares, strict=True)]
        return _duration(runs, short_seconds, all_cores)

    best = [1] * len(long)
    deadline, unspread = costs[long[0]].seconds, duration(best)
    to_beat = unspread - max(_LEAST_GAIN * unspread, SECONDS_TO_START)
    while (deadline := deadline * _TIGHTENING) > seconds / all_cores / 4:
        if (took := duration(shares := [fewest_cores(costs[key], deadline) for key in long])) < to_beat:
            best, to_beat = shares, took
    return {**costs, **{key: costs[key]._replace(cores=cores) for key, cores in zip(long, best, strict=True)}}


def _duration(runs: Iterable[tuple[int, float]], short_seconds: float, all_cores: int) -> float:
    """Start each run, of some cores for some seconds, as soon as it has them. Short work then fills the idle cores."""
    free_at = np.zeros(all_cores)
    for cores, seconds in runs:
        free_at[:cores] = free_at[cores - 1] + seconds
        free_at.sort()
    return float(max(free_at[-1], (free_at.sum() + short_seconds) / all_cores))
