"""Features that another cache already has, such as those that were extracted for labelling."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow.compute as pc

from libnbl.cache.features import FeatureStore
from libnbl.cache.shelf import Damaged, Shelf
from libnbl.downloads import download_folder
from libnbl.engine.sources import Extraction


def labelling_cache() -> Path:
    """Give the user's cache for `nbl suggest` and `nbl label`, which run before there is any output folder."""
    return download_folder().absolute() / "labelling"


def reusing(build: Callable[[Shelf], Extraction], cache: Shelf, other: Path) -> Extraction:
    """Build an extraction on `cache`, after copying to it the shards of these images that the cache `other` has.

    A copy keeps the cache whole, and within reach of a cluster's nodes. A read-only cache gets none, so the
    extraction then reads from `other` if that has more of the images.
    """
    own = build(cache)
    if not own.images_left or not Path(other, "features", own.stores[0].key).is_dir():
        return own
    found = build(Shelf(str(other), read_only=True))
    if cache.read_only or not found.precision:
        return min(own, found, key=lambda extraction: extraction.images_left)
    ids = own.data.rows["pixels_id"].combine_chunks()
    for source in found.stores:
        target = FeatureStore(cache, source.key)
        for kind, wanted in ((found.precision, own.missing["pixels_id"].combine_chunks()), ("auto", ids)):
            for name, listing in source.shelf(kind).tables(["id"]):
                if pc.any(pc.is_in(listing["id"], wanted)).as_py() and not target.shelf(kind).has(name):
                    with suppress(Damaged):
                        target.shelf(kind).add(name, source.shelf(kind).read(name))
    return build(cache)
