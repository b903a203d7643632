"""The vectors of a dataset's class names, from a backbone's text tower or from the cache."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from libnbl.backbones import Backbone
from libnbl.backbones.text import HasTextTower, in_words
from libnbl.cache.shelf import Shelf
from libnbl.config.study import Study
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.errors import InputError, some
from libnbl.hashing import digest_values
from libnbl.heads.head import Head
from libnbl.heads.names import ClassVectors

MAX_NAMED_CLASSES = 5000


def class_vectors(
    backbone: Backbone,
    labels: Iterable[str],
    cache: Shelf,
    class_names: Mapping[str, str] | None = None,
    output: str = "",
) -> ClassVectors | None:
    """Give each label the vector of its name, or return None if this output of the backbone has no text tower.

    A label's name is its entry in `class_names`, or else the label tidied. Each name is read once and then cached.
    If the tower cannot be used, this raises an `InputError` whose message is a clause about the backbone.
    """
    if not isinstance(backbone, HasTextTower) or not (tower := backbone.text_tower(output)):
        return None
    names = {label: (class_names or {}).get(label) or in_words(label) for label in labels}
    if len(names) > MAX_NAMED_CLASSES:
        raise InputError(f"its text tower reads at most {MAX_NAMED_CLASSES:,} class names, not {len(names):,}")
    if backbone.needs_download:  # Only a plan gets here, and it finds nothing cached for such a backbone.
        return dict.fromkeys(names, np.zeros(1))
    shelf, wanted = cache / "names" / digest_values(tower.identity()), set(names.values())
    known = {row["name"]: np.array(row["vector"], np.float32) for row in shelf.rows() if row["name"] in wanted}
    if missing := sorted(wanted - known.keys()):
        vectors = list(tower.embed(missing))
        known |= dict(zip(missing, vectors, strict=True))
        if not shelf.read_only:
            shelf.add(digest_values(missing), pa.table({"name": missing, "vector": vectors}))
    return {label: known[name] for label, name in names.items()}


def vectors_by_output(
    backbone: Backbone, data: PreparedDataset, study: Study, cache: Shelf
) -> list[ClassVectors | None]:
    """Give the dataset's class vectors for each of the backbone's outputs, if the study has a use for them."""
    is_wanted = study.uses_names and data.design.target.is_single_label
    return [
        class_vectors(backbone, data.classes, cache, data.spec.class_names, output) if is_wanted else None
        for output in backbone.outputs
    ]


def serves(head: Head, vectors: ClassVectors | None, data: PreparedDataset) -> bool:
    """Tell whether the head has anything to go by: class vectors, or else labels that it learns from."""
    return bool(vectors) or (len(data.design.labelled) > 0 and not head.knows_classes)


def lack_of_names(heads: list[str], data: PreparedDataset) -> str:
    """Word the refusal of heads that need class vectors, where no backbone gives any."""
    if not data.design.target.is_single_label:
        return f"the head {some(heads)} takes one class for each row; for tags use nb, lr, lr-cv or auto"
    who = f"the head {some(heads)}" if len(data.design.labelled) else "a dataset with no labels"
    return f"{who} needs images and a backbone with a text tower; add one such as open_clip:ViT-B-32:openai"
