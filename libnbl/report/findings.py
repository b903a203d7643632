"""What a study found, in plain sentences."""

from collections.abc import Iterator

import pyarrow.compute as pc

from libnbl.curves.fitting import NO_BACKBONE
from libnbl.errors import some
from libnbl.report.formats import percent, rounded, size_range
from libnbl.report.tables import Tables

_MOST_CASES_TOLD = 4


def findings(tables: Tables) -> list[str]:
    return [*_best(tables), *_ranking(tables), *_regimes(tables), *_growth(tables), *_caveats(tables)]


def _case(dataset: str, backbone: str) -> str:
    return dataset if backbone == NO_BACKBONE else f"{backbone} on {dataset}"


def _best(tables: Tables) -> Iterator[str]:
    for dataset, backbones in tables.curves.items():
        m = max(max(curve) for heads in backbones.values() for curve in heads.values())
        finals = {
            head if backbone == NO_BACKBONE else f"{head} on {backbone}": curve[m]
            for backbone, heads in backbones.items()
            for head, curve in heads.items()
            if m in curve
        }
        best = min(finals, key=lambda name: finals[name].mean)
        ties = [name for name in finals if name != best and not (finals[name] - finals[best]).difference().sign]
        error = percent(finals[best].rate()).replace(" (", " % (", 1)
        tied = f" That is within noise of {some(ties, 3)}." if ties else ""
        yield f"With {m:,} labels of {dataset}, the lowest error is {error}, by {best}.{tied}"


def _ranking(tables: Tables) -> Iterator[str]:
    ranks, by_dataset = tables.ranking
    if ranks:
        first, *others = ranks
        level = [
            name
            for name in others
            if all(held[name].ties_first or held[name].rank == 1 for held in by_dataset.values() if name in held)
        ]
        tied = f" The lead over {some(level, 3)} is within noise." if level else ""
        yield f"Over all sizes, heads and datasets, the backbone {first} ranks first, then {some(others, 3)}.{tied}"


def _regimes(tables: Tables) -> Iterator[str]:
    cases = tables.regimes
    if not cases:
        return
    of_all = f"of {len(cases)} cases" if len(cases) > 1 else "of 1 case"
    faster = [case.faster for case in cases.values()]
    yield (
        f"Naive Bayes nears its final error first in {faster.count('nb')} {of_all}, "
        f"and logistic regression in {faster.count('lr')}."
    )
    verdicts = [case.two_regimes for case in cases.values()]
    unclear = f"; in {verdicts.count('unclear')} more the curves cross within noise" if "unclear" in verdicts else ""
    yield (
        "Two regimes, with naive Bayes better on few labels and logistic regression on many, "
        f"are shown in {verdicts.count('yes')} {of_all}{unclear}."
    )
    crossed = [f"{size_range(case.crossover)} for {_case(*name)}" for name, case in cases.items() if case.crossover]
    if crossed:
        yield f"Logistic regression overtakes at about m = {some(crossed, _MOST_CASES_TOLD)}."


def _growth(tables: Tables) -> Iterator[str]:
    for head in dict.fromkeys(head for heads in tables.growths.values() for head in heads):
        growths = [heads[head] for heads in tables.growths.values()]
        if not (needed := [size.value for growth in growths for size in growth.needed.values()]):
            yield f"In the simulation, {head} never comes near the Bayes error on every seed."
            continue
        powers = sorted(growth.exponent.value for growth in growths if growth.exponent)
        span = " to ".join(dict.fromkeys(f"{power:.2f}" for power in powers[:1] + powers[-1:]))
        yield (
            f"In the simulation, {head} needs {rounded(min(needed), 2)} to {rounded(max(needed), 2)} rows to come near "
            f"the Bayes error{f', which goes as the dimension to the power {span}' if powers else ''}."
        )


def _caveats(tables: Tables) -> Iterator[str]:
    stopped = pc.sum(pc.invert(tables.results["converged"]), min_count=0).as_py()
    stopped += pc.sum(tables.simulation["unconverged_fits"], min_count=0).as_py()
    if stopped:
        yield f"Fits that stopped before converging, and are counted as they stood: {stopped:,}."
    if tables.record["study"]["seeds"] == 1:
        yield "With one seed, the intervals cover the test rows but not the luck of the subset."
