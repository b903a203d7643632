"""Backbones in order, within each dataset and across them."""

from dataclasses import dataclass
from statistics import fmean

from libnbl.analysis.curves import Curve, Curves
from libnbl.analysis.intervals import Errors, Estimate
from libnbl.curves.fitting import NO_BACKBONE


@dataclass(frozen=True)
class Standing:
    """A backbone on one dataset. `error` is its mean over all heads and sizes, which has no selection bias."""

    error: Estimate
    rank: int
    ties_first: bool


def standings(backbones: dict[str, dict[str, Curve]]) -> dict[str, Standing]:
    """Rank one dataset's backbones, best first, on the heads and sizes that all of them finished."""
    cells = [{(head, m) for head, curve in heads.items() for m in curve} for heads in backbones.values()]
    if not (shared := sorted(set.intersection(*cells))):
        return {}
    errors = {name: Errors.average([heads[head][m] for head, m in shared]) for name, heads in backbones.items()}
    order = sorted(errors, key=lambda name: errors[name].mean)
    return {
        name: Standing(
            errors[name].rate(),
            rank=1 + sum(other.mean < errors[name].mean for other in errors.values()),
            ties_first=name != order[0] and (errors[name] - errors[order[0]]).difference().sign == 0,
        )
        for name in order
    }


def rank_backbones(curves: Curves) -> tuple[dict[str, float], dict[str, dict[str, Standing]]]:
    """Give each backbone's mean rank, best first, and its standing on each dataset of images.

    The backbones that have no results on a dataset, as when its shortlist dropped them, share the places after the
    others there. With a single backbone in all, there is nothing to rank.
    """
    by_dataset = {
        dataset: found for dataset, each in curves.items() if NO_BACKBONE not in each and (found := standings(each))
    }
    names = list(dict.fromkeys(name for found in by_dataset.values() for name in found))
    if len(names) < 2:
        return {}, {}
    held = by_dataset.values()
    ranks = {
        name: fmean(found[name].rank if name in found else (len(found) + 1 + len(names)) / 2 for found in held)
        for name in names
    }
    names.sort(key=lambda name: (ranks[name], fmean(found[name].error.value for found in held if name in found)))
    return {name: ranks[name] for name in names}, by_dataset
