"""The learning curves of every backbone and head, as figures and as tables."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow.compute as pc

from libnbl.analysis.advice import RankEntry
from libnbl.analysis.metric import METRIC_NAMES
from libnbl.analysis.ranking import Standing, rank_backbones
from libnbl.curves.fitting import NO_BACKBONE
from libnbl.errors import some
from libnbl.files import safe_name
from libnbl.report.charts import Axis, Figure, Panel, Series
from libnbl.report.formats import BLANK, percent, rounded
from libnbl.report.names import Names
from libnbl.report.section import Grid, Section
from libnbl.results.results import Results

_SIZES_IN_SUMMARY = 7


def comparison(results: Results, names: Names, dataset: str) -> Section:
    curves = curve_figures(results, names, dataset)
    figures = [*curves.values(), _three_sizes(results, names, dataset)] if len(curves) > 1 else []
    tables = [*error_tables(results, names, dataset), _every_size(results, names, dataset)]
    return Section(f"Every backbone and head on {names.dataset(dataset)}", [], tables, figures)


def curve_figures(results: Results, names: Names, dataset: str) -> dict[str, Figure]:
    """Make a figure for each backbone, best first, with a curve for each head. They all have the same axes."""
    found, ranking = results.assessments[dataset], results.ranking(dataset)
    backbones = found.curves
    colours = {head.label: number for number, head in enumerate(results.record.study.heads)}
    series = {
        backbone: [
            Series.of(head, {m: errors.rate() for m, errors in curve.items()}, colours[head])
            for head, curve in backbones[backbone].items()
        ]
        for backbone in dict.fromkeys([*(backbone for backbone, _ in ranking), *backbones])
    }
    backbone, head = found.chosen
    if not isinstance(outlook := found.forecast, str):
        ahead = {round(outlook.m * times): outlook.error_at(times) for times in (1, 1.5, 2, 3, 4)}
        series[backbone].append(replace(Series.of("forecast", ahead, colours[head]), style="dashed"))
    every = [each for of_backbone in series.values() for each in of_backbone]
    x = Axis.log(f"Number of {names.size_unit(dataset)}", (m for each in every for m in each.x))
    baseline = Series("trivial baseline", [x.start, x.end], [100 * found.baseline] * 2, None, "dotted")
    y = Axis.linear(_metric(results, dataset), (value for each in (*every, baseline) for value in each.heights))
    return {
        backbone: Figure(
            safe_name("curves", dataset, backbone), [Panel(names.features(dataset, backbone), x, y, [*each, baseline])]
        )
        for backbone, each in series.items()
    }


def _three_sizes(results: Results, names: Names, dataset: str) -> Figure:
    """Give each backbone a row, which stays readable where thirty overlaid curves would not."""
    backbones, sizes = results.assessments[dataset].curves, list(results.assessments[dataset].rankings)
    order = list(dict.fromkeys([*(backbone for backbone, _ in results.ranking(dataset)), *backbones]))
    heads = [head.label for head in results.record.study.heads]

    def points(m: int, number: int, head: str) -> Series:
        curves = (backbones[backbone].get(head, {}) for backbone in order)
        rates = Series.of(head, {row: curve[m].rate() for row, curve in enumerate(curves) if m in curve}, number)
        rows = [row + 0.42 + 0.52 * (number + 0.5) / len(heads) for row in rates.x]
        return replace(rates, x=rates.y, y=rows, style="points")

    series = {
        m: [points(m, *head) for head in enumerate(heads)]
        for m in sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]})
    }
    x = Axis.linear(
        _metric(results, dataset), (value for at_size in series.values() for each in at_size for value in each.high)
    )
    y = Axis.rows([names.backbone(backbone) for backbone in order])
    panels = [Panel(f"With {m:,} {names.size_unit(dataset)}", x, y, at_size) for m, at_size in series.items()]
    return Figure(safe_name("backbones", dataset), panels)


def error_tables(results: Results, names: Names, dataset: str) -> Iterator[Grid]:
    """Tabulate the errors at a few sizes, best pair first. Sequences get a second table, of whole sequences."""
    by_size = results.assessments[dataset].rankings
    steps = (round(step * (len(by_size) - 1) / (_SIZES_IN_SUMMARY - 1)) for step in range(_SIZES_IN_SUMMARY))
    sizes = sorted({list(by_size)[step] for step in steps})
    pairs = dict.fromkeys([*results.ranking(dataset), *(pair for entries in by_size.values() for pair in entries)])
    costs = {name: rounded(1000 * cost.seconds_per_image, 2) for name, cost in results.record.costs_on(dataset).items()}

    def cell(entry: RankEntry | None) -> str:
        return f"{'* ' * entry.is_tied}{100 * entry.error.value:.1f}" if entry else BLANK

    rows = [
        [
            _backbone(names, backbone),
            head,
            *(cell(by_size[m].get((backbone, head))) for m in sizes),
            costs.get(backbone, BLANK),
        ]
        for backbone, head in pairs
    ]
    baseline = f"The trivial baseline is {100 * results.assessments[dataset].baseline:.1f}."
    note = f"* marks the lowest error at each size, and all that are tied with it. {baseline}"
    note += " ms/image is the time that the backbone takes on one worker." * bool(costs)
    title = f"{_metric(results, dataset)} on {names.dataset(dataset)}, by number of {names.size_unit(dataset)}"
    header = [f"{m:,}" for m in sizes]
    yield Grid(title, ["backbone", "head", *header, "ms/image"], rows, 2, note).without_blank_columns()

    fits = results.table.filter((pc.field("dataset") == dataset) & pc.field("sequence_error").is_valid())
    if means := {
        (row["head"], row["m"]): f"{100 * row['sequence_error_mean']:.1f}"
        for row in fits.group_by(["head", "m"]).aggregate([("sequence_error", "mean")]).to_pylist()
    }:
        rows = [[head, *(means.get((head, m), BLANK) for m in sizes)] for _, head in pairs]
        title = f"Whole sequences with a mistake (%) on {names.dataset(dataset)}"
        yield Grid(title, ["head", *header], rows, 1, "Every other error on this page counts tokens.")


def _every_size(results: Results, names: Names, dataset: str) -> Grid:
    rows = [
        [
            *(f"{m:,}", _backbone(names, backbone), head, str(rank), percent(entry.error)),
            f"{'tied: ' * entry.is_tied}{percent(entry.behind)}" if rank > 1 else BLANK,
        ]
        for m, entries in reversed(results.assessments[dataset].rankings.items())
        for rank, ((backbone, head), entry) in enumerate(entries.items(), 1)
    ]
    header = [
        names.size_unit(dataset),
        "backbone",
        "head",
        "rank",
        _metric(results, dataset).lower(),
        "points behind the first",
    ]
    return Grid("The ranking at every size, with intervals", header, rows, 3, folded=True).without_blank_columns()


def _metric(results: Results, dataset: str) -> str:
    return f"{METRIC_NAMES[results.assessments[dataset].metric].capitalize()} (%)"


def _backbone(names: Names, label: str) -> str:
    return BLANK if label == NO_BACKBONE else names.backbone(label)


def backbone_ranking(results: Results, names: Names) -> Section:
    """Rank the backbones over all datasets. The section is empty unless there are several backbones."""

    def cell(standing: Standing | None) -> str:
        return f"{'≈ ' * standing.ties_first}{percent(standing.error)}" if standing else BLANK

    ranks, by_dataset = rank_backbones({label: found.curves for label, found in results.assessments.items()})
    if not ranks:
        return Section("")
    first, *others = map(names.backbone, ranks)
    level = [
        names.backbone(name)
        for name in list(ranks)[1:]
        if all(name in held and (held[name].ties_first or held[name].rank == 1) for held in by_dataset.values())
    ]
    tied = f" The lead over {some(level, 3)} is within noise." if level else ""
    sentence = f"Over all sizes, heads and datasets, the backbone {first} ranks first, then {some(others, 3)}.{tied}"
    rows = [
        [names.backbone(name), f"{rank:.1f}", *(cell(held.get(name)) for held in by_dataset.values())]
        for name, rank in ranks.items()
    ]
    header = [f"{names.dataset(label)}: {_metric(results, label).lower()}" for label in by_dataset]
    note = "Errors are averaged over all heads and sizes. ≈ marks a backbone within noise of that dataset's first."
    note += " A backbone with no results on a dataset ranks after the others there." * any(BLANK in row for row in rows)
    table = Grid("", ["backbone", "mean rank", *header], rows, 1, note)
    return Section("Backbones, best first", [sentence], [table])
