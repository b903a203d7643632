"""Where a dataset's features come from: the user's own table, or a backbone that is run over its images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from libnbl.backbones import Backbone, BackboneSpec, Precision
from libnbl.backbones.backbone import PreprocessingName, repays_conversion
from libnbl.cache.features import CachedFeatures, Features, FeatureStore, ReadyFeatures
from libnbl.cache.shelf import Shelf
from libnbl.curves.fitting import NO_BACKBONE
from libnbl.engine.data.dataset import DatasetRows
from libnbl.engine.extraction import Shard, in_reading_order
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.int8_trial import Verdict, known_verdict
from libnbl.hashing import digest_values

_CHECKED_IMAGES = 32
# Until a network has been timed: a ResNet-50 takes 40 ms at 224 pixels, and its weights are 100 MB.
_SECONDS_PER_WEIGHT_BYTE, _SECONDS_TO_DECODE = 4e-10, 5e-4

# One output of a backbone has a label, the features, their entries in `study.json`, and the recipe for a saved head.
Output = tuple[str, Features, dict[str, Any], dict[str, Any] | None]


class Extraction:
    """The run of one backbone over one dataset's images, and how much of it is cached.

    `precision` names the stored features. Until `is_settled`, it is only the one that the cache has most of.
    `computes_in` is the precision that has passed the check on the converted network, once that has been checked.
    If the study asks for int8, `awaits_trial` is set until there is a verdict, and no features count as cached.
    `notes` tells the user how the network is run, where that needs saying.
    """

    def __init__(
        self,
        data: DatasetRows,
        spec: BackboneSpec,
        preprocessing: PreprocessingName,
        backbone: Backbone,
        precision: Precision | Literal["auto"],
        cache: Shelf,
    ) -> None:
        self.spec, self.preprocessing, self.data, self._cache = spec, preprocessing, data, cache
        self.notes: list[str] = []
        self.computes_in: Precision | None = None
        self._calibration = ""
        weights = sum(file.stat().st_size for file in backbone.files)
        self.seconds_per_image = (
            _SECONDS_TO_DECODE + _SECONDS_PER_WEIGHT_BYTE * weights * (backbone.preprocessing.size / 224) ** 2
        )
        self._choose(backbone, precision)
        self.awaits_trial = self.precision == "int8"
        if self.awaits_trial and (verdict := known_verdict(self.stores[0], data.rows)):
            self.follow(verdict)

    def follow(self, verdict: Verdict) -> None:
        """Run in int8 if the verdict allows it, and otherwise as `auto` would."""
        self.awaits_trial, self._calibration = False, verdict.calibration
        self._choose(self.backbone.quantised(verdict.calibration), "int8" if verdict.calibration else "auto")
        outcome = "is run in int8:" if verdict.calibration else "is not run in int8, because"
        self.notes.append(f"{self.spec.label} {outcome} {verdict.reason}.")

    def _choose(self, backbone: Backbone, precision: Precision | Literal["auto"]) -> None:
        self.backbone, self.is_auto, data, cache = backbone, precision == "auto", self.data, self._cache
        self.identities = [backbone.identity(output) for output in backbone.outputs]
        self.stores = tuple(FeatureStore.of(identity, cache) for identity in self.identities)
        named = "float32" if not backbone.is_network else None if precision == "auto" else precision
        checked = (store.checked_precision(data.rows["pixels_id"]) for store in self.stores)
        self.precision: Precision | None = named or next(filter(None, checked), None)
        self.is_settled = self.precision is not None
        self.precision = self.precision or self.stores[0].likeliest_precision(data.rows["pixels_id"])
        self.decoder_cores = 0.0  # For each GPU, once the network has been timed.
        self.read_cache(data)

    def read_cache(self, data: DatasetRows) -> None:
        """Find what is stored of these rows. `images_left` counts the distinct images that are not."""
        self.data, ids = data, data.rows["pixels_id"]
        variant = [] if ids.equals(data.rows["id"]) else [asdict(data.rendering)]
        self.features = [CachedFeatures(store, self.precision or "float32", ids, *variant) for store in self.stores]
        self._is_missing = np.zeros(len(ids), bool)
        for features in self.features:
            self._is_missing[features.missing()] = True
        self.images_left = data.count_distinct(self._is_missing)
        vars(self).pop("missing", None)

    @cached_property
    def missing(self) -> pa.Table:
        """A row for each distinct image that is not stored."""
        return self.data.images if self._is_missing.all() else in_reading_order(self.data.rows.filter(self._is_missing))

    def outputs(self) -> Iterator[Output]:
        for output, identity, features in zip(self.backbone.outputs, self.identities, self.features, strict=True):
            label = f"{self.spec.label} {output}".strip()
            provenance = {"precision": self.precision, "store": features.store.key, "cost": features.cost()}
            recipe = {
                "spec": self.spec.only(output).model_dump(mode="json"),
                "preprocessing": self.preprocessing,
                "precision": self.precision,
                "identity": identity,
                "rendering": asdict(self.data.rendering),
            } | ({"quantisation": self._calibration} if self._calibration else {})
            yield label, features, provenance, recipe

    def shard(self, rows: pa.Table) -> Shard:
        assert self.data.source.read_images, "only images are extracted"
        reading = (rows, self.data.source.read_images, self.data.rendering)
        convert = repays_conversion(self.backbone, self.images_left)
        return Shard(*reading, self.spec.label, self.backbone, self.stores, convert, self.computes_in)

    def sample(self) -> Shard:
        """Take the first images by content: a sample of every class, and nearly the same one as the dataset grows."""
        return self.shard(in_reading_order(self.data.rows.slice(0, _CHECKED_IMAGES)))


def ready_output(data: DatasetRows) -> Output:
    assert data.source.features is not None, "the dataset is a table of features"
    return NO_BACKBONE, ReadyFeatures(data.source.features, data.rows["position"].to_numpy()), {}, None


@contextmanager
def for_workers(feature_set: FeatureSet, owner: str, *, is_local: bool) -> Iterator[FeatureSet]:
    """Give the feature set with a handle that workers can read, copying the features into the cache if need be.

    The copy is named after the output folder's `owner`, so a resumed run replaces one that a killed run left.
    """
    name = digest_values(owner, feature_set.names)
    with feature_set.features.for_workers(feature_set.cache, name, is_local=is_local) as features:
        yield replace(feature_set, features=features)
