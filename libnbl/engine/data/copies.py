"""The search for a dataset's edited copies: what of it is cached, and the bodies of its tasks."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from libnbl.cache.shelf import Damaged, Shelf
from libnbl.config.keys import DatasetSpec
from libnbl.copies import LINKING_VERSION, SIDE, THUMBNAIL, THUMBNAIL_VERSION, group_copies, thumbnail
from libnbl.datasets.builtin import BUILTIN
from libnbl.datasets.dataset import ImageReader, as_lists, ranks
from libnbl.datasets.images import DECODER_VERSION, READER_VERSIONS, Rendering, UnreadableImage, decode
from libnbl.engine.data.survey import Survey
from libnbl.engine.executor import Allocation, Task
from libnbl.engine.extraction import checked_contents, in_reading_order
from libnbl.hashing import digest_long_list, digest_values

ACTIVITY = "Looking for copies"
SECONDS_PER_THUMBNAIL, _SECONDS_PER_LINK = 1e-3, 2e-3
_BYTES_PER_LINK = 8000
_MOST_LINKING_THREADS = 8  # They share Python's lock.
# Every fit waits for the search, so its tasks go first.
_STAGE = -1


class CopySearch:
    """One dataset's search. `links` is None until it has finished, and `missing` has the images yet to be read.

    `links` maps the `pixels_id` of each image that has edited copies to the least such id among them.
    """

    def __init__(self, survey: Survey, cache: Shelf, *, with_pool: bool) -> None:
        source = survey.source
        rows = pa.concat_tables([source.rows, *filter(None, [source.validation_rows])])
        is_whole = with_pool or not rows["label"].null_count
        self.survey, self._rows = survey, rows if is_whole else rows.filter(pc.field("label").is_valid())
        ids = self._rows["pixels_id"]
        self._ids = ids.take(np.unique(ranks(ids), return_index=True)[1]).combine_chunks()
        # The readers' versions count too, since an image that cannot be read is stored without a thumbnail.
        shelf = cache / "copies" / digest_values(THUMBNAIL_VERSION, DECODER_VERSION, READER_VERSIONS)
        self._thumbnails, self._links = shelf / "thumbnails", shelf / "links"
        self._key = digest_long_list(as_lists(self._ids), LINKING_VERSION)
        self.read_cache()

    @classmethod
    def of(cls, spec: DatasetSpec, survey: Survey, cache: Shelf, *, with_pool: bool) -> "CopySearch | None":
        """Return the search that a dataset needs, if any. A public benchmark has none unless it asks for one."""
        is_wanted = spec.name not in BUILTIN if spec.find_copies is None else spec.find_copies
        return cls(survey, cache, with_pool=with_pool) if is_wanted and survey.source.read_images else None

    def read_cache(self) -> None:
        self.links: dict[str, str] | None = None
        with suppress(Damaged):
            if self._links.has(self._key):
                self.links = {row["id"]: row["first"] for row in self._links.read(self._key).to_pylist()}
        self._is_missing = np.zeros(len(self._rows), bool)
        if self.links is None:
            stored = (chunk for _, table in self._thumbnails.tables(["id"]) for chunk in table["id"].chunks)
            self._is_missing = ~pc.is_in(self._rows["pixels_id"], pa.chunked_array(stored, pa.string())).to_numpy()
        vars(self).pop("missing", None)

    @cached_property
    def missing(self) -> pa.Table:
        return in_reading_order(self._rows if self._is_missing.all() else self._rows.filter(self._is_missing))

    def seconds_left(self, workers: int) -> float:
        linking = _SECONDS_PER_LINK * len(self._ids) if self.links is None else 0
        return SECONDS_PER_THUMBNAIL * int(self._is_missing.sum()) / workers + linking

    def thumbnail_task(self, rows: pa.Table) -> Task:
        arguments = (rows, self.survey.source.read_images, self.survey.rendering, self._thumbnails)
        return Task("make_thumbnails", make_thumbnails, arguments, _STAGE)

    def linking_task(self, cores: int = 1) -> Task:
        """Give the task that links the thumbnails. It reserves one core and uses up to `cores`, since fits await it."""
        arguments = (self._ids, self._thumbnails, self._links, self._key, min(cores, _MOST_LINKING_THREADS))
        return Task("link_copies", link_copies, arguments, _STAGE, memory=_BYTES_PER_LINK * len(self._ids))


def make_thumbnails(
    rows: pa.Table, read_images: ImageReader, rendering: Rendering, shelf: Shelf, _: Allocation
) -> None:
    """Store each row's thumbnail, or null. Extraction is the step that reports an image that cannot be read."""
    found: dict[str, bytes | None] = {}
    for pixels_id, content in checked_contents(rows, read_images):
        found[pixels_id] = None
        with suppress(UnreadableImage):
            found[pixels_id] = thumbnail(decode(content, 2 * SIDE, rendering))
    table = pa.table({"id": list(found), "thumbnail": pa.array(found.values(), pa.binary())})
    shelf.add(digest_values(list(found)), table)


def link_copies(ids: pa.Array, thumbnails: Shelf, links: Shelf, key: str, threads: int, allocation: Allocation) -> None:
    """Link the images with these sorted ids, and store those that have copies."""
    records = np.zeros(len(ids), THUMBNAIL)
    is_stored, is_described = np.zeros((2, len(ids)), bool)
    for _, table in thumbnails.tables():
        table = table.append_column("place", pc.index_in(table["id"], ids)).filter(pc.field("place").is_valid())
        is_stored[table["place"].to_numpy()] = True
        places = (described := table.drop_null())["place"].to_numpy()
        records[places] = np.frombuffer(b"".join(described["thumbnail"].to_pylist()), THUMBNAIL)
        is_described[places] = True
    if not is_stored.all():
        raise Damaged(f"a file in {thumbnails} is missing or damaged")
    ids, records = ids.filter(is_described), records[is_described]
    with threadpool_limits(1):  # So that sums round the same way on any number of cores.
        first = group_copies(records, max(threads, allocation.cpus))
    links.add(key, pa.table({"id": ids, "first": ids.take(first)}).filter(np.bincount(first)[first] > 1))
