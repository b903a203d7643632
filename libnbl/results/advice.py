"""`advice.json`: for each dataset, the backbone and head to use, and the error to expect."""

from collections.abc import Mapping
from typing import Any, Self

from libnbl.errors import some
from libnbl.results.assessment import Assessment
from libnbl.results.record import DatasetRecord, Entry, ExtractionCost, HeadRecord


class DatasetAdvice(Entry):
    """The chosen pair's `metric` with m labels is `value`, and its 95 % interval runs from `low` to `high`.

    Those are from 0 to 1, and None if they are withheld. `baseline` is what the best constant answer would score.
    `beats_baseline` says whether the whole interval is below it, and `withheld` gives the cause of a missing estimate.
    `predict` uses `saved_backbone` with `saved_head`. If the chosen head was not `saved`, the `note` says why.
    It also names any classes of which the error says nothing.
    With class names and no labels, m is 0 and there is no baseline.
    `cheapest_backbone` takes the least time for an image, of the chosen one and those tied with it, and `cheapest_head`
    is its best head. They are None for ready features.
    """

    dataset: str
    backbone: str
    head: str
    metric: str
    m: int
    value: float | None
    low: float | None
    high: float | None
    baseline: float | None
    beats_baseline: bool | None = None
    withheld: str | None = None
    saved: bool = True
    saved_backbone: str | None = None
    saved_head: str | None = None
    note: str | None = None
    cheapest_backbone: str | None = None
    cheapest_head: str | None = None

    @classmethod
    def of(
        cls,
        dataset: str,
        assessment: Assessment,
        used: HeadRecord | None = None,
        note: str | None = None,
        costs: Mapping[str, ExtractionCost] | None = None,
    ) -> Self:
        backbone, head = assessment.chosen
        estimate = vars(assessment.estimate) if assessment.estimate else dict.fromkeys(("value", "low", "high"))
        shared = {name: getattr(assessment, name) for name in ("metric", "m", "baseline", "beats_baseline", "withheld")}
        if assessment.unscored_classes:
            note = f"{note or ''} No row was scored of the classes {some(assessment.unscored_classes)}.".strip()
        shared |= {"saved_backbone": used and used.backbone, "saved_head": used and used.head, "note": note}
        shared["saved"] = used is not None and (used.backbone, used.head, used.is_earlier) == (backbone, head, False)
        if costs and backbone in costs:
            # Times from different devices say nothing about the backbones.
            seconds = {
                name: cost.seconds_per_image for name, cost in costs.items() if cost.device == costs[backbone].device
            }
            pairs = (pair for pair in (assessment.chosen, *assessment.ties) if pair[0] in seconds)
            shared["cheapest_backbone"], shared["cheapest_head"] = min(pairs, key=lambda pair: seconds[pair[0]])
        return cls(dataset=dataset, backbone=backbone, head=head, **estimate, **shared)

    @classmethod
    def without_labels(cls, data: DatasetRecord, used: HeadRecord) -> Self:
        unknown: dict[str, Any] = dict.fromkeys(("value", "low", "high", "baseline"))
        pair = {"backbone": used.backbone, "head": used.head, "saved_backbone": used.backbone, "saved_head": used.head}
        return cls(dataset=used.dataset, metric=data.metric, m=0, withheld=data.withheld, **unknown | pair)


class Advice(Entry):
    format: int
    datasets: list[DatasetAdvice]
