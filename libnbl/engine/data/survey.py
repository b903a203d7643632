"""A look at a sample of a dataset's images, which decides how all of them are shown to a network."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.backbones.backbone import PreprocessingName
from libnbl.config.keys import DatasetSpec
from libnbl.copies.feature_rows import near_copies
from libnbl.curves.targets import TARGETS
from libnbl.datasets import Dataset
from libnbl.datasets.dataset import map_rows
from libnbl.datasets.images import SAMPLE_SIZE, ImageOptions, Rendering, aspect_ratio, find_rendering
from libnbl.errors import InputError
from libnbl.hashing import digest_values
from libnbl.machine import release_memory

# Above 3:2, the shape of ordinary photographs. A centre crop would show little more than half of such an image.
_LONG = 1.6
_SHAPES_SAMPLED = 31


@dataclass(frozen=True)
class Survey:
    """`source` is the dataset with the survey's notes, and with the column `pixels_id`.

    That id names what a network sees of an image. It is the file's own id, unless the rendering decides the pixels.
    """

    source: Dataset
    rendering: Rendering
    has_long_images: bool = False
    # For a table of features, the id of the first row of each set of near copies, by the id of each member.
    links: dict[str, str] | None = None

    def settled(self, preprocessing: PreprocessingName) -> PreprocessingName:
        """Say what the preprocessing `auto` means for these images. Any other is returned as it is."""
        return preprocessing if preprocessing != "auto" else "whole" if self.has_long_images else "native"

    def with_note(self, note: str) -> "Survey":
        return replace(self, source=replace(self.source, notes=(*self.source.notes, note)))


def survey(source: Dataset, options: DatasetSpec, earlier: Rendering | None) -> Survey:
    """Look at a sample of the images, or search a table of features for near copies.

    `earlier` is the rendering of this dataset's last run, which is kept while it still serves.
    """
    release_memory()
    if not (read_images := source.read_images):
        if given := [key for key in ImageOptions.model_fields if getattr(options, key) is not None]:
            raise InputError(f"{given[0]} is for images, and this dataset is a table of features")
        links = _near_copies(source) if options.find_copies is not False else None
        source = source.with_rows(lambda rows: rows.append_column("pixels_id", rows["id"]))
        return Survey(source, Rendering(), links=links)

    def sample(rows: pa.Table, size: int) -> Iterator[tuple[str, bytes]]:
        """Take the first images by content, which are as good as random and change little as a dataset grows."""
        rows = rows.take(pc.sort_indices(rows["id"])[:size].sort())
        return zip(rows["name"].to_pylist(), read_images(rows), strict=True)

    def with_pixel_ids(rows: pa.Table) -> pa.Table:
        if not rendering.changes(pc.all(rows["plain"]).as_py() is not False):
            return rows.append_column("pixels_id", rows["id"])
        ids = map_rows(
            lambda name, plain: digest_values(name, fields) if rendering.changes(plain) else name,
            rows["id"],
            rows["plain"],
        )
        return rows.append_column("pixels_id", ids)

    deep = source.rows.filter(~pc.field("plain"))
    plain_share = 1 - len(deep) / max(1, len(source.rows))
    rendering, notes = find_rendering(sample(deep, SAMPLE_SIZE), options, earlier, plain_share=plain_share)
    fields = asdict(rendering)
    ratios = list(filter(None, (aspect_ratio(content) for _, content in sample(source.rows, _SHAPES_SAMPLED))))
    source = replace(source.with_rows(with_pixel_ids), notes=(*source.notes, *notes))
    return Survey(source, rendering, bool(ratios) and median(ratios) >= _LONG)


def _near_copies(source: Dataset) -> dict[str, str] | None:
    if source.features is None or not TARGETS[source.target].has_independent_rows:
        return None
    rows = pa.concat_tables(filter(None, [source.rows, source.validation_rows]))
    own, places = np.arange(len(source.features)), near_copies(len(source.features), source.features.read)
    ids, firsts = (rows["id"].take(pc.index_in(each[places != own], rows["position"])) for each in (own, places))
    pairs = pa.table({"id": ids, "first": firsts}).filter(pc.not_equal(ids, firsts))
    return dict(zip(*pairs.to_pydict().values(), strict=True)) or None
