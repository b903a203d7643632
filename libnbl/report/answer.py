"""The answer for each dataset, in everyday words."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, floor, inf
from typing import NamedTuple

from libnbl.analysis.forecast import FARTHEST
from libnbl.analysis.metric import METRIC_NAMES
from libnbl.curves.fitting import NO_BACKBONE
from libnbl.curves.targets import TARGETS
from libnbl.errors import some
from libnbl.heads.descriptions import describe_head
from libnbl.report.charts import Figure
from libnbl.report.comparison import curve_figures
from libnbl.report.formats import in_percent, percent, rounded
from libnbl.report.names import Names
from libnbl.results.advice import DatasetAdvice
from libnbl.results.assessment import Assessment
from libnbl.results.results import Results


class _Words(NamedTuple):
    """The words for one metric: its meaning, the best constant answer, and the things that the headline counts."""

    meaning: str
    constant_answer: str
    counted: str


_FOR_CLASSES = {
    "error": _Words("the share of wrong answers", "always answering the commonest class", "new {rows}"),
    "balanced_error": _Words(
        "the share of wrong answers in each class, averaged over the classes",
        "always answering one class",
        "new {rows}, counting every class equally",
    ),
}
_FOR_TAGS = {
    "error": _Words(
        "the Hamming loss: the share of wrong answers, with one answer of yes or no for each tag",
        "always giving each tag its commoner answer",
        "answers of yes or no about the tags of new {rows}",
    ),
    "balanced_error": _Words(
        "the mean of the share of a tag that is missed and the share of the rest that is given it, over the tags",
        "never giving a tag",
        "answers about the tags of new {rows}, counting yes and no equally",
    ),
}


def _words(found: Assessment) -> _Words:
    return {"tags": _FOR_TAGS}.get(found.target, _FOR_CLASSES)[found.metric]


@dataclass(frozen=True)
class Answer:
    """What opens the report for one dataset.

    `warnings` qualify the headline. `facts` are a few large numbers, each with a title and a remark. The terminal
    prints the `findings` too, and only the page has the `explanations`.
    """

    headline: str
    warnings: list[str]
    facts: list[tuple[str, str, str]]
    findings: list[str]
    explanations: list[str]
    figure: Figure

    @property
    def lines(self) -> list[str]:
        return [self.headline, *self.warnings, *self.findings]


def answer(results: Results, names: Names, dataset: str) -> Answer:
    found, unit = results.assessments[dataset], names.size_unit(dataset)
    findings = [*_expectation(found, unit, names.row_noun(dataset))]
    if found.metric == "balanced_error":
        findings.append(_why_this_metric(found))
    if found.ties:
        findings.append(f"The choice is tied, within noise, with {some([names.pair(pair) for pair in found.ties], 3)}.")
    (advice,) = (each for each in results.advice.datasets if each.dataset == dataset)
    findings += _cheapest(results, names, advice)
    if found.estimate:
        findings += [*_forecast(found, unit), *_target(found, unit, results.record.study.target_error)]
    return Answer(
        _headline(found, names, dataset),
        [*_warnings(found, names.row_noun(dataset)), *filter(None, [advice.note])],
        list(_facts(found, unit)),
        findings,
        list(_explanations(results, names, found)),
        curve_figures(results, names, dataset)[found.chosen[0]],
    )


def _headline(found: Assessment, names: Names, dataset: str) -> str:
    (backbone, head), rows, start = found.chosen, names.row_noun(dataset), f"For {names.dataset(dataset)},"
    pair = f"the head {head}" if backbone == NO_BACKBONE else f"{names.backbone(backbone)} with the head {head}"
    if not found.estimate:
        return f"{start} {pair} ranks first, but its error on new {rows} cannot be stated."
    if not found.beats_baseline:
        return f"{start} nothing is shown to beat always giving the same answer. The nearest is {pair}."
    low, high = floor(100 * found.estimate.low), ceil(100 * found.estimate.high)
    mistakes = f"{low} to {high} mistakes" if low else f"up to {high} mistake{'s' * (high != 1)}"
    return f"{start} use {pair}. Expect {mistakes} in 100 {_words(found).counted.format(rows=rows)}."


def _warnings(found: Assessment, rows: str) -> Iterator[str]:
    if found.withheld:
        yield (
            f"The estimate is withheld, because {found.withheld}. "
            f"The errors in the curves and tables describe the scored {rows} only."
        )
    elif not found.beats_baseline:
        yield (
            "It does not beat the baseline by more than chance could explain, so do not rely on it. "
            "Check the labels, add more of them, or try another backbone."
        )
    if found.unscored_classes:
        noun = TARGETS[found.target].noun
        yield f"The error says nothing about the {noun} that have no scored {rows}: {some(found.unscored_classes)}."


def _facts(found: Assessment, unit: str) -> Iterator[tuple[str, str, str]]:
    title, error = f"{METRIC_NAMES[found.metric].capitalize()} to expect", found.estimate
    if error:
        yield title, f"{100 * error.value:.1f} %", f"with {found.m:,} {unit}"
    else:
        yield title, "withheld", ""
    yield "Trivial baseline", f"{100 * found.baseline:.1f} %", _words(found).constant_answer
    if not isinstance(found.forecast, str):
        yield "Forecast", f"{100 * found.forecast.error_at(2).value:.1f} %", f"with {2 * found.forecast.m:,} {unit}"


def _an_error(found: Assessment) -> str:
    return "an error" if found.metric == "error" else "a balanced error"


def _expectation(found: Assessment, unit: str, rows: str) -> Iterator[str]:
    baseline = f"{100 * found.baseline:.1f} %"
    if not found.estimate:
        yield f"The trivial baseline, {_words(found).constant_answer}, has {_an_error(found)} of {baseline}."
        return
    yield (
        f"With {found.m:,} {unit}, expect {_an_error(found)} of {in_percent(found.estimate)}, "
        f"against {baseline} for {_words(found).constant_answer}."
    )
    if found.estimate.value - (measured := found.curve[found.m].mean) >= 0.005 and not found.unscored_share:
        yield f"That is above the {100 * measured:.1f} % measured, since the best of several choices is partly lucky."
    if left_out := found.rows_with_copy + found.rows_with_group:
        yield (
            f"That leaves out the test {rows} that have a copy, or others of their group, in training: {left_out:,}. "
            f"With them, as in results.parquet, it reads {100 * found.error_on_all_rows.value:.1f} %."
        )


def _cheapest(results: Results, names: Names, advice: DatasetAdvice) -> Iterator[str]:
    """Name the cheapest backbone that ties with the chosen one, if the study has several."""
    found, costs = results.assessments[advice.dataset], results.record.costs_on(advice.dataset)
    if len(costs) < 2 or not advice.cheapest_backbone or not advice.cheapest_head:
        return
    pair = (advice.cheapest_backbone, advice.cheapest_head)
    cheap, chosen = (f"{rounded(1000 * costs[name].seconds_per_image, 2)} ms" for name in (pair[0], advice.backbone))
    if pair == found.chosen:
        yield f"The chosen backbone takes {chosen} an image. No cheaper one that was studied in full ties with it."
    else:
        yield (
            f"The cheapest backbone that ties with it is {names.backbone(pair[0])}, with the head {pair[1]}: "
            f"{cheap} an image against {chosen}, for {percent(found.rankings[found.m][pair].behind)} points more "
            f"{METRIC_NAMES[found.metric]}."
        )


def _why_this_metric(found: Assessment) -> str:
    name, meaning = METRIC_NAMES[found.metric], _words(found).meaning
    return f"The {name} is {meaning}. It ranks the choices because {found.metric_reason}."


def _explanations(results: Results, names: Names, found: Assessment) -> Iterator[str]:
    backbone, head = found.chosen
    if backbone != NO_BACKBONE:
        yield f"The backbone, {names.backbone(backbone)}, turns each image into numbers, and is not trained here."
    (spec,) = (spec for spec in results.record.study.heads if spec.label == head)
    yield f"The head, {head}, is the classifier that learns from your labels: {describe_head(spec.name)}."
    if found.metric == "error":
        yield _why_this_metric(found)
    if found.estimate:
        groups = f" in {found.units:,} independent groups" * (found.units < found.rows)
        chosen = ", and allows for the choice having been made on them" * (len(found.rankings[found.m]) > 1)
        yield f"The error's range is a 95 % interval. It rests on {found.rows:,} held-out rows{groups}{chosen}."


def _forecast(found: Assessment, unit: str) -> Iterator[str]:
    if isinstance(outlook := found.forecast, str):
        yield f"There is no forecast for more {unit}: {outlook}."
    else:
        ahead = (f"{in_percent(outlook.error_at(times))} with {times * outlook.m:,} {unit}" for times in (2, 4))
        yield f"The forecast, with 90 % ranges, is {' and '.join(ahead)}."


def _target(found: Assessment, unit: str, target: float | None) -> Iterator[str]:
    """Say how many labels reach the study's `target_error`."""
    if target is None or not found.estimate:
        return
    goal, curve, outlook = f"{_an_error(found).capitalize()} of {100 * target:g} %", found.curve, found.forecast
    enough = [m for m in curve if all(curve[later].mean <= target for later in curve if later >= m)]
    if target >= found.baseline:
        yield f"{goal} is no better than the trivial baseline; set a lower target_error."
    elif enough and found.estimate.value <= target:
        yield f"{goal} is reached with {enough[0]:,} {unit}."
    elif not isinstance(outlook, str):
        needed, farthest = outlook.labels_for(target), f"{FARTHEST * outlook.m:,}"
        low, middle, high = (
            rounded(count, 2) if count < inf else f"over {farthest}"
            for count in (needed.low, needed.value, needed.high)
        )
        if needed.low == inf:
            yield f"{goal} is out of reach of this curve up to {farthest} {unit}; try another backbone."
        else:
            yield f"{goal} should take {middle} {unit} (90 % range: {low} to {high})."
