"""The report's section on naive Bayes against logistic regression: Tables 1 and 2 of Zheng et al. 2023."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from libnbl.analysis.metric import METRIC_NAMES
from libnbl.errors import some
from libnbl.files import safe_name
from libnbl.papers.published import DATASETS, PUBLISHED, Published
from libnbl.papers.regimes import NEAR, Regimes, compare
from libnbl.report.charts import COLOURS, Axis, Figure, Panel, Series
from libnbl.report.formats import BLANK, rounded
from libnbl.report.names import Names
from libnbl.report.section import Grid, Section
from libnbl.results.record import Record
from libnbl.results.results import Results

_RHO0, _BETA, _ALPHA = "\N{GREEK SMALL LETTER RHO}₀", "β", "\N{GREEK SMALL LETTER ALPHA}"
_DISTRIBUTIONS = {"variances": "Pooled variance", "betas": f"|{_BETA}|", "alphas": _ALPHA}
_MOST_CASES_TOLD, _BINS = 4, 40

Cases = dict[tuple[str, str], Regimes]  # By dataset and backbone.


def zheng_section(results: Results, names: Names) -> Section:
    """Make the section. It leads in the `paper` study, even a renamed one, and is folded in any other."""
    study = results.record.study
    labels = {head.name: head.label for head in reversed(study.heads)}
    nb, lr = labels.get("nb", ""), labels.get("lr", labels.get("lr-cv", ""))
    cases = {
        (dataset, backbone): found
        for dataset, backbones in results.curves.items()
        for backbone, heads in backbones.items()
        if (found := compare(heads.get(nb, {}), heads.get(lr, {})))
    }
    rows = results.tables["diagnostics"].to_pylist() if "diagnostics" in results.tables else []
    diagnosed = [row for row in rows if row["rho0"] is not None]
    tables = [_regimes(results.record, names, cases), _assumptions(results.record, names, cases, diagnosed)]
    is_paper = study.name == "paper" or any(profile.name in DATASETS for profile in study.profiles)
    return Section(
        "Naive Bayes against logistic regression (Zheng et al. 2023)",
        list(_sentences(names, cases)) if cases else [],
        [table.without_blank_columns() for table in tables if table.rows],
        [*_leads(results, names, cases), *_histograms(names, diagnosed)],
        folded=not is_paper,
        leads=is_paper,
    )


def paper_dataset(record: Record, dataset: str) -> str | None:
    """Name the paper's dataset that this one is, or whose settings it took."""
    name = next(spec.name for spec in record.study.datasets if spec.label == dataset)
    return next((each for each in (name, record.datasets[dataset].profile) if each in DATASETS), None)


def _published(record: Record, backbone: str) -> Published | None:
    return next((PUBLISHED.get(spec.name) for spec in record.study.backbones if spec.label == backbone), None)


def _crossover(case: Regimes) -> str:
    size = case.crossover
    return f"{rounded(size.value, 2)} ({size.low:,.0f} to {size.high:,.0f})" if size else BLANK


def _sentences(names: Names, cases: Cases) -> Iterator[str]:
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
    if crossed := [f"{_crossover(case)} for {names.features(*name)}" for name, case in cases.items() if case.crossover]:
        yield f"Logistic regression overtakes at about m = {some(crossed, _MOST_CASES_TOLD)}."


def _regimes(record: Record, names: Names, cases: Cases) -> Grid:
    def published_verdict(dataset: str, backbone: str) -> str:
        published, reference = _published(record, backbone), paper_dataset(record, dataset)
        if not published or not reference:
            return BLANK
        return f"nb, {'yes' if reference in published.two_regimes_on else 'no'} ({DATASETS[reference]})"

    header = ["dataset", "backbone", "converges first", "two regimes", "published", "lr overtakes at m"]
    rows = [
        [
            *(names.dataset(dataset), names.backbone(backbone), case.faster or "tie", case.two_regimes),
            *(published_verdict(dataset, backbone), _crossover(case), *(rounded(m, 2) for m in case.near.values())),
        ]
        for (dataset, backbone), case in cases.items()
    ]
    note = (
        "Verdicts come from paired differences; unclear means that the mean curves cross, but within noise. "
        f"A head settles where its error stays within {100 * NEAR:g} point of that at the largest size. "
        "This is Table 2 of Zheng et al. 2023."
    )
    return Grid("Convergence and the two regimes", [*header, "nb settles", "lr settles"], rows, 5, note)


def _assumptions(record: Record, names: Names, cases: Cases, diagnosed: list[dict[str, Any]]) -> Grid:
    header = ["dataset", "backbone", "pre-trained on", "two regimes", _RHO0, _BETA, _ALPHA]
    header += [f"{name} / published" for name in (_RHO0, f"{_BETA}·n/K", f"{_ALPHA}·n/K")]
    rows = []
    for found in diagnosed:
        dataset, backbone = found["dataset"], found["backbone"]
        published, case = _published(record, backbone), cases.get((dataset, backbone))
        row = [names.dataset(dataset), names.backbone(backbone), published.pretraining if published else BLANK]
        row += [case.two_regimes if case else BLANK, *(rounded(found[name]) for name in ("rho0", "beta", "alpha"))]
        if published and paper_dataset(record, dataset) == "cifar10":
            scale = found["varying_features"] / len(record.datasets[dataset].classes)
            pairs = zip((found["rho0"], scale * found["beta"], scale * found["alpha"]), published[1:4], strict=True)
            row += [f"{rounded(ours)} / {theirs:,g}" for ours, theirs in pairs]
        rows.append(row + [BLANK] * (len(header) - len(row)))
    note = (
        f"Naive Bayes should converge sooner when {_RHO0} (the least variance or class share) and {_BETA} (the least "
        f"gap between two classes' scores) are large, and {_ALPHA} (that gap's greatest variance) is small. "
        f"Table 1 of Zheng et al. 2023, for CIFAR-10, divides {_BETA} and {_ALPHA} by K where their definitions say n."
    )
    return Grid("The assumptions behind fast convergence", header, rows, 4, note)


def _leads(results: Results, names: Names, cases: Cases) -> Iterator[Figure]:
    """Draw how far naive Bayes is ahead, with as many backbones in a panel as there are colours."""
    for dataset in dict.fromkeys(dataset for dataset, _ in cases):
        leads = [(backbone, case.lead) for (name, backbone), case in cases.items() if name == dataset]
        series = [Series.of(names.backbone(name), lead, number) for number, (name, lead) in enumerate(leads)]
        x = Axis.log(f"Number of {names.size_unit(dataset)}, m", (m for each in series for m in each.x))
        y = Axis.linear("Lead of naive Bayes (points)", (value for each in series for value in each.heights))
        for first in range(0, len(series), len(COLOURS)):
            panel = Panel(names.dataset(dataset), x, y, series[first : first + len(COLOURS)])
            caption = f"Above zero, naive Bayes has the lower {METRIC_NAMES[results.assessments[dataset].metric]}."
            yield Figure(safe_name("lead", dataset, leads[first][0]), [panel], caption)


def _histograms(names: Names, diagnosed: list[dict[str, Any]]) -> Iterator[Figure]:
    for dataset in dict.fromkeys(row["dataset"] for row in diagnosed):
        rows, panels = [row for row in diagnosed if row["dataset"] == dataset], []
        y = Axis.rows([names.backbone(row["backbone"]) for row in rows])
        for column, title in _DISTRIBUTIONS.items():
            logs = [np.log10([value for value in row[column] if value > 0]) for row in rows]
            every = np.concatenate(logs) if any(map(len, logs)) else np.zeros(1)
            edges = np.linspace(every.min() - 0.01, every.max() + 0.01, _BINS + 1)  # The values may all be equal.
            steps, series = np.repeat(10**edges, 2)[1:-1].tolist(), []
            for row, values in enumerate(logs):
                counts = np.histogram(values, edges)[0].repeat(2)
                tops = (row + 1 - 0.6 * counts / max(1, int(counts.max()))).tolist()
                series.append(Series("", steps, tops, 0, "area", [row + 1] * len(tops), tops))
            panels.append(Panel(names.dataset(dataset), Axis.log(title, steps), y, series))
        caption = "Histograms over the features, and over triples of classes, as in the paper's Figures 5 to 7."
        yield Figure(safe_name("diagnostics", dataset), panels, caption)
