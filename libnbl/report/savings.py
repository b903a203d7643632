"""What choosing the labels saves, against labelling at random."""

from statistics import geometric_mean

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.analysis.metric import METRIC_NAMES
from libnbl.analysis.savings import labels_needed
from libnbl.files import safe_name
from libnbl.report.charts import Axis, Figure, Panel, Series
from libnbl.report.formats import rounded
from libnbl.report.names import Names
from libnbl.report.section import Grid, Section
from libnbl.results.results import Results


def savings_section(results: Results, names: Names, dataset: str) -> Section:
    """Compare the chosen pair on chosen and on random labels. The section is empty unless the sampling was active."""
    found, table = results.assessments[dataset], results.tables.get("random_labels")
    backbone, head = found.chosen

    def curve(fits: pa.Table) -> dict[int, float]:
        is_pair = (pc.field("dataset") == dataset) & (pc.field("backbone") == backbone) & (pc.field("head") == head)
        means = fits.filter(is_pair & pc.field("failure").is_null()).group_by("m").aggregate([(found.metric, "mean")])
        return dict(sorted((row["m"], row[f"{found.metric}_mean"]) for row in means.to_pylist()))

    if not table or not (random := curve(table)):
        return Section("")
    chosen = {m: error for m, error in curve(results.table).items() if m in random}
    # Past the largest size the random curve is unknown, so there is nothing to compare the last point with.
    # Below the smallest, it is taken to start from all answers wrong, so that a loss shows as one.
    needed = {m: labels_needed({1: 1.0} | random, error) for m, error in chosen.items() if m < max(random)}
    if not needed:
        return Section("")

    def in_words(count: float) -> str:
        return f"{'at least ' * (count >= max(random))}{count:,.0f}"

    rows = [
        [f"{m:,}", f"{100 * chosen[m]:.1f}", f"{100 * random[m]:.1f}", in_words(count), f"{count / m:.1f}"]
        for m, count in needed.items()
    ]
    metric = METRIC_NAMES[found.metric]
    header = ["labels", f"{metric} (%), chosen", "random", "random labels for the same", "times as many"]
    note = "Every label is counted, the random quarter too. The errors are means over the seeds, and may be noisy."
    sizes = f"in the geometric mean over {min(needed):,} to" if len(needed) > 1 else "at"
    sentence = (
        f"For {names.pair(found.chosen)}, random labels need "
        f"{rounded(geometric_mean(count / m for m, count in needed.items()), 2)} times as many as chosen ones "
        f"for the same {metric}, {sizes} {max(needed):,} chosen labels."
    )
    series = [
        Series(name, list(errors), [100 * error for error in errors.values()], colour)
        for colour, (name, errors) in enumerate({"chosen labels": chosen, "random labels": random}.items())
    ]
    y = Axis.linear(f"{metric.capitalize()} (%)", (value for each in series for value in each.y))
    panel = Panel(names.pair(found.chosen), Axis.log("Number of labels", random), y, series)
    figure = Figure(safe_name("savings", dataset), [panel])
    title = f"What choosing the labels saves on {names.dataset(dataset)}"
    return Section(title, [sentence], [Grid("", header, rows, 0, note)], [figure])
