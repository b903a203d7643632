"""One dataset's features, with the heads that are fitted on them."""

from dataclasses import dataclass, field
from typing import Any

from libnbl.cache.features import Features
from libnbl.cache.shelf import Shelf
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.hashing import digest_values
from libnbl.heads.head import Head
from libnbl.heads.names import ClassVectors


@dataclass(frozen=True)
class FeatureSet:
    """The features that one output of one backbone gives a dataset, or those that the user brought.

    `label` names the backbone in the results. `provenance` has what `study.json` says of the extraction, and
    `recipe` what a saved head needs to compute the same features again. Ready features have neither.
    `class_vectors` has the vector of each class's name, if the backbone has a text tower and the study a use for it.
    """

    data: PreparedDataset
    label: str
    features: Features
    heads: dict[str, Head]
    cache: Shelf
    provenance: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] | None = None
    class_vectors: ClassVectors | None = None

    @property
    def names(self) -> dict[str, Any]:
        return {"dataset": self.data.spec.label, "backbone": self.label}

    @property
    def uses_pool(self) -> bool:
        return any(head.uses_pool for head in self.heads.values())

    def size(self, usual_width: int = 0) -> int:
        """Count the bytes of all rows' features. `usual_width` stands in for the width until some are stored."""
        return 4 * (self.features.width or usual_width) * self.data.design.row_count

    def shelf(self, kind: str, *inputs: object) -> Shelf:
        """Give the shelf for work of this kind that depends on these features and `inputs`."""
        return self.cache / kind / digest_values(self.features.key, *inputs)

    def identity(self, head: Head) -> dict[str, Any]:
        """Describe all that decides the head's weights, besides the labelled rows that it is fitted on."""
        return head.identity() | ({"pool": self.data.design.pool_digest} if head.uses_pool else {})
