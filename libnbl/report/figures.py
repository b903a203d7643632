"""The figures, drawn without pyplot so that no window or global state is involved."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from libnbl.analysis.curves import Curve
from libnbl.analysis.intervals import Estimate
from libnbl.curves.fitting import NO_BACKBONE
from libnbl.files import safe_name
from libnbl.report.bound_figures import bound_drawings
from libnbl.report.plotting import COLOURS, WIDTH, Drawing, look, plain_log_ticks, short
from libnbl.report.tables import Tables

_DISTRIBUTIONS = {"variances": "pooled variance", "betas": "|β|", "alphas": "\N{GREEK SMALL LETTER ALPHA}"}


def drawings(tables: Tables) -> Iterator[Drawing]:
    """One at a time, so that memory does not grow with their number."""
    for dataset, backbones in tables.curves.items():
        section = f"Learning curves on {dataset}"
        for backbone, heads in backbones.items():
            figure = _learning_curves(tables, dataset, backbone, heads)
            yield Drawing(section, safe_name("curves", dataset, backbone), f"Test error by labels: {backbone}", figure)
        if len(backbones) > 1:
            figure = _backbones(tables, dataset)
            yield Drawing(section, safe_name("backbones", dataset), "Backbones at three budgets", figure, True)
    for dataset in dict.fromkeys(row["dataset"] for row in tables.diagnosed):
        figure = _distributions([row for row in tables.diagnosed if row["dataset"] == dataset])
        caption = f"{dataset}: histograms over features, and over triples of classes (the paper's Figures 5 to 7)"
        yield Drawing("Assumption diagnostics", safe_name("diagnostics", dataset), caption, figure, True)
    for classes, heads_growth in tables.growths.items():
        if not any(growth.needed for growth in heads_growth.values()):
            continue
        figure = Figure((WIDTH, 3.2), layout="constrained")
        axes = figure.add_subplot()
        _series(axes, {head: growth.needed for head, growth in heads_growth.items()})
        axes.set(title=f"Gaussian mixture, K = {classes}", xlabel="Features, n", ylabel="Rows needed, m", yscale="log")
        plain_log_ticks(axes.yaxis)
        caption = f"Rows to come near the Bayes error with {classes} classes"
        yield Drawing("Simulation", safe_name("simulation", f"k{classes}"), caption, figure)
    yield from bound_drawings(tables)


def _band(axes: Axes, points: Mapping[int, Estimate], scale: float, style: dict[str, Any]) -> Any:
    values, lows, highs = scale * np.array([(e.value, e.low, e.high) for e in points.values()]).reshape(-1, 3).T
    axes.fill_between(
        list(points), lows, highs, color=style["color"], alpha=0.16, linewidth=0 if len(points) > 1 else 6
    )
    return axes.plot(list(points), values, **style)[0]


def _series(axes: Axes, series: Mapping[str, Mapping[int, Estimate]], scale: float = 1) -> None:
    lines = [_band(axes, points, scale, look(place)) for place, points in enumerate(series.values())]
    axes.legend(lines, [short(name, 28) for name in series], ncols=1 + len(series) // 7)
    axes.set_xscale("log")
    plain_log_ticks(axes.xaxis)


def _learning_curves(tables: Tables, dataset: str, backbone: str, heads: dict[str, Curve]) -> Figure:
    case = tables.regimes.get((dataset, backbone))
    figure = Figure((WIDTH, 4.2 if case else 3.2), layout="constrained")
    panels = figure.subplots(2 if case else 1, squeeze=False, sharex=True, height_ratios=[2.4, 1] if case else None)[
        :, 0
    ]
    _series(panels[0], {head: {m: errors.rate() for m, errors in curve.items()} for head, curve in heads.items()}, 100)
    outlook, (chosen, chosen_head) = tables.forecasts[dataset], tables.final_order(dataset)[0]
    if backbone == chosen and not isinstance(outlook, str):
        ahead = {round(outlook.m * times): outlook.error_at(times) for times in (1, 1.5, 2, 3, 4)}
        _band(panels[0], ahead, 100, look(list(heads).index(chosen_head)) | {"marker": "", "linestyle": "--"})
        plain_log_ticks(panels[0].xaxis)
    title = "\n".join(short(name) for name in (backbone, dataset) if name != NO_BACKBONE)
    panels[0].set(title=title, ylabel="Test error (%)", ylim=(0, None))
    panels[-1].set_xlabel(f"{tables.unit(dataset).capitalize()}, m")
    if case:
        panels[1].axhline(0, color="#777777", linewidth=0.8)
        _band(panels[1], case.lead, 100, {"color": "#333333", "marker": "o"})
        panels[1].set_ylabel(textwrap.fill(f"Lead of {short(tables.rivals['nb'], 10)} (points)", 12))
        for panel in panels if case.crossover else ():
            panel.axvline(case.crossover and case.crossover.value, color="#777777", linestyle=":")
    return figure


def _backbones(tables: Tables, dataset: str) -> Figure:
    """A row per backbone, which stays readable where thirty overlaid curves would not."""
    backbones, sizes = tables.curves[dataset], tables.record["datasets"][dataset]["sizes"]
    order = list(tables.ranking[1].get(dataset, backbones))
    budgets = sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]})
    heads = [head["label"] for head in tables.record["study"]["heads"]]
    figure = Figure((2 * WIDTH, 1.3 + 0.13 * len(order) * max(2, len(heads))), layout="constrained")
    panels = figure.subplots(1, len(budgets), squeeze=False, sharey=True)[0]
    marks = {}
    for panel, m in zip(panels, budgets, strict=True):
        for place, head in enumerate(heads):
            rates = {
                row: curve[m].rate() for row, name in enumerate(order) if m in (curve := backbones[name].get(head, {}))
            }
            values, lows, highs = 100 * np.array([(e.value, e.low, e.high) for e in rates.values()]).reshape(-1, 3).T
            rows = np.array(list(rates)) + 0.6 * ((place + 0.5) / len(heads) - 0.5)
            marks[head] = panel.errorbar(
                values, rows, xerr=[values - lows, highs - values], linestyle="", **look(place)
            )
        panel.set(title=f"{m:,} labels", xlabel="Test error (%)", xlim=(0, None))
    panels[0].set_yticks(range(len(order)), [short(name, 36) for name in order])
    panels[0].set_ylim(len(order) - 0.5, -0.5)
    figure.legend(marks.values(), [short(head, 28) for head in marks], loc="outside right upper")
    return figure


def _distributions(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure((2 * WIDTH, 0.9 + 0.42 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(_DISTRIBUTIONS), sharey=True)
    for panel, (name, label) in zip(panels, _DISTRIBUTIONS.items(), strict=True):
        logs = [np.log10([value for value in row[name] if value > 0]) for row in rows]
        edges = np.histogram_bin_edges(np.concatenate(logs), 50)
        for place, values in enumerate(logs):
            counts = np.histogram(values, edges)[0]
            base = place + 0.42
            panel.stairs(
                base - 0.84 * counts / max(1, counts.max()), 10**edges, baseline=base, fill=True, color=COLOURS[0]
            )
        panel.set(xscale="log", xlabel=label)
        panel.grid(False, axis="y")
        plain_log_ticks(panel.xaxis)
    panels[0].set_yticks(range(len(rows)), [short(row["backbone"], 36) for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    return figure
