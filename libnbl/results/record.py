"""`study.json`: all that decided a study's results. Reading it imports no code that it names."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from libnbl.analysis.metric import Metric
from libnbl.cache.shelf import check_format
from libnbl.config.keys import StudyKeys
from libnbl.datasets.images import Rendering
from libnbl.errors import InputError
from libnbl.files import RECORD
from libnbl.locations import Location, is_file


class Entry(BaseModel):
    """A field that format 1 lacked has a default, so that those records open unchanged."""

    model_config = ConfigDict(frozen=True)


class DatasetRecord(Entry):
    """`test_rows` counts the rows that are scored. `test_lengths` is set if those form sequences.
    If the `target` is tags, `classes` names those.

    `metric_reason` says why the `metric` was taken, and `withheld` why no error may be stated for new data, if so.
    `no_forecast` says why the curves cannot be extended, if so. All are clauses that can follow "because".
    `passed_over` is the share of the random picks that were given no label.
    """

    digest: str
    train_rows: int
    test_rows: int
    folds: int
    classes: list[str]
    test_rows_by_class: list[int]
    test_lengths: list[int] | None
    sizes: list[int]
    profile: str | None
    notes: list[str]
    target: Literal["classes", "sequences", "tags"] = "classes"
    rendering: Rendering = Rendering()
    metric: Metric = "error"
    metric_reason: str = "the version that ran the study had no other"
    withheld: str | None = None
    no_forecast: str | None = None
    passed_over: float = 0.0


class ExtractionCost(Entry):
    seconds_per_image: float
    device: str


class FeatureSetRecord(Entry):
    """`data` and `features` are digests, `heads` has each head's identity, and `store` names the cached shards."""

    dataset: str
    backbone: str
    data: str
    features: str
    sampling: dict[str, Any]
    heads: dict[str, dict[str, Any]]
    precision: str | None = "float32"
    cost: ExtractionCost | None = None
    store: str | None = None


class HeadRecord(Entry):
    """A saved head. Rank 1 is its dataset's best. One that `is_earlier` was saved by an earlier run in this folder."""

    dataset: str
    backbone: str
    head: str
    file: str
    rank: int
    is_earlier: bool = False


class UnsavedHead(Entry):
    dataset: str
    backbone: str
    head: str
    failure: str


class UnsavableHead(Entry):
    """A head that worked, but cannot be stored as plain numbers. The `reason` is a clause that can follow "because"."""

    dataset: str
    backbone: str
    head: str
    reason: str


class DroppedBackbone(Entry):
    """A backbone that the shortlist dropped, after a sample of this many `images`.

    Its `error` there, in the dataset's metric, was `margin` above that of the `leader`. The margin's 95 % interval runs
    from `low` to `high`. If that holds zero, the backbone was dropped only for lack of room.
    """

    dataset: str
    backbone: str
    images: int
    error: float
    leader: str
    margin: float
    low: float
    high: float

    @property
    def is_behind(self) -> bool:
        return self.low > 0

    def describe(self) -> str:
        """Say in one sentence when and why it was dropped."""
        margin = f"{100 * self.margin:.1f} points ({100 * self.low:.1f} to {100 * self.high:.1f}) behind {self.leader}"
        room = "" if self.is_behind else ", which is within noise, but there is no room for it"
        return f"{self.backbone} is dropped after {self.images:,} images: it is {margin}{room}."


class Record(Entry):
    """`tables` names the Parquet files beside it, and `cache` is None for the folder's own. Work may add other keys."""

    model_config = ConfigDict(frozen=True, extra="allow")

    format: int
    study: StudyKeys
    datasets: dict[str, DatasetRecord]
    backbones: dict[str, dict[str, Any]]
    missing_backbones: dict[str, str]
    dropped_backbones: list[DroppedBackbone] = []
    feature_sets: list[FeatureSetRecord]
    saved_heads: list[HeadRecord]
    unsaved_heads: list[UnsavedHead]
    unsavable_heads: list[UnsavableHead] = []
    tables: list[str] | None = None
    cache: str | None = None
    versions: dict[str, str]
    hardware: dict[str, Any]

    @property
    def tried_backbones(self) -> list[str]:
        """The label of every backbone that has results, and of those that a shortlist dropped."""
        studied = [each.backbone for each in self.feature_sets]
        return list(dict.fromkeys([*studied, *(each.backbone for each in self.dropped_backbones)]))

    def costs_on(self, dataset: str) -> dict[str, ExtractionCost]:
        """Give the time that each backbone took for an image of this dataset, where that was recorded."""
        return {each.backbone: each.cost for each in self.feature_sets if each.cost and each.dataset == dataset}

    def dropped_from(self, dataset: str) -> list[DroppedBackbone]:
        """List the backbones that the shortlist dropped on this dataset, the first to go first."""
        return [each for each in self.dropped_backbones if each.dataset == dataset]

    @classmethod
    def read(cls, folder: Location) -> Self:
        if not is_file(path := folder / RECORD):
            raise InputError(f"{folder} has no {RECORD}; give the output folder of a finished nbl run")
        try:
            fields = json.loads(path.read_bytes())
            check_format(fields["format"], path)
            return cls.model_validate(fields)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged; run the study again to rewrite it") from error
