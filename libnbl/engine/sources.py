"""Where a dataset's features come from: the user's own table, or a backbone that is run over its images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from libnbl.backbones import Backbone, BackboneSpec, Precision
from libnbl.backbones.backbone import PreprocessingName
from libnbl.cache.features import CachedFeatures, Features, FeatureStore, ReadyFeatures
from libnbl.cache.shelf import Shelf
from libnbl.curves.fitting import NO_BACKBONE
from libnbl.engine.dataset import DatasetRows
from libnbl.engine.extraction import Shard, in_reading_order
from libnbl.engine.feature_set import FeatureSet
from libnbl.hashing import digest_values

_CHECKED_IMAGES = 32
# Until a network has been timed: a ResNet-50 takes 40 ms at 224 pixels, and its weights are 100 MB.
_SECONDS_PER_WEIGHT_BYTE, _SECONDS_TO_DECODE = 4e-10, 5e-4

# A label, the features, their entries in `study.json`, and the recipe for a saved head.
Output = tuple[str, Features, dict[str, Any], dict[str, Any] | None]


class Extraction:
    """One backbone over one dataset. Until `is_settled`, `precision` is only the one that the cache has most of."""

    def __init__(
        self,
        data: DatasetRows,
        spec: BackboneSpec,
        preprocessing: PreprocessingName,
        backbone: Backbone,
        precision: Precision | Literal["auto"],
        cache: Shelf,
    ) -> None:
        self.spec, self.preprocessing, self.backbone = spec, preprocessing, backbone
        self.identities = [backbone.identity(output) for output in backbone.outputs]
        self.stores = tuple(FeatureStore.of(identity, cache) for identity in self.identities)
        named = "float32" if not backbone.is_network else None if precision == "auto" else precision
        checked = (store.checked_precision(data.rows["pixels_id"]) for store in self.stores)
        self.precision: Precision | None = named or next(filter(None, checked), None)
        self.is_settled = self.precision is not None
        self.precision = self.precision or self.stores[0].likeliest_precision(data.rows["pixels_id"])
        weights = sum(file.stat().st_size for file in backbone.files)
        self.seconds_per_image = (
            _SECONDS_TO_DECODE + _SECONDS_PER_WEIGHT_BYTE * weights * (backbone.preprocessing.size / 224) ** 2
        )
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
            }
            yield label, features, provenance, recipe

    def shard(self, rows: pa.Table) -> Shard:
        assert self.data.source.read_images, "only images are extracted"
        return Shard(
            rows, self.data.source.read_images, self.data.rendering, self.spec.label, self.backbone, self.stores
        )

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
