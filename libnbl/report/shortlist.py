"""The backbones that did not get the full study, and why."""

from libnbl.analysis.intervals import Estimate
from libnbl.analysis.metric import METRIC_NAMES
from libnbl.report.formats import percent
from libnbl.report.names import Names
from libnbl.report.section import Grid, Section
from libnbl.results.results import Results


def shortlist_section(results: Results, names: Names, dataset: str) -> Section:
    if not (dropped := results.record.dropped_from(dataset)):
        return Section("")
    kept = results.record.study.shortlist or 0
    sentences = [
        f"The shortlist gave the full study to {kept} of {kept + len(dropped)} backbones. All were first compared on a "
        "sample of the training images, by cross-validation with the head lda, and the sample was doubled for those "
        "that stayed in.",
        "No test image was used for that, so the error to expect is not flattered by it. The errors here come from few "
        "labels, and cannot be compared with the others on this page.",
    ]
    rows = [
        [
            *(names.backbone(each.backbone), names.backbone(each.leader), "behind" if each.is_behind else "no room"),
            *(f"{each.images:,}", f"{100 * each.error:.1f}", percent(Estimate(each.margin, each.low, each.high))),
        ]
        for each in reversed(dropped)
    ]
    metric = METRIC_NAMES[results.record.datasets[dataset].metric]
    header = ["backbone", "leader", "why", "images", f"{metric} (%)", "points behind"]
    note = (
        '"No room" means that it was within noise of the leader, but ranked below the backbones that went on. '
        "To study more of them, raise shortlist; all that was extracted is kept."
    ) * any(not each.is_behind for each in dropped)
    table = Grid(f"Backbones dropped on {names.dataset(dataset)}", header, rows, 3, note)
    return Section(f"The shortlist for {names.dataset(dataset)}", sentences, [table])
