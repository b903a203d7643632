"""`splits.parquet`: the side that each row took in a split of our own, so that it keeps it."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.cache.shelf import Damaged, Shelf
from libnbl.datasets.dataset import repeated
from libnbl.engine.dataset import PreparedDataset
from libnbl.errors import InputError
from libnbl.machine import release_memory
from libnbl.results.folder import OutputFolder

SPLITS = "splits.parquet"
_SCHEMA = pa.schema({**dict.fromkeys(("dataset", "id", "name", "label"), pa.string()), "test": pa.bool_()})


def earlier_sides(folder: OutputFolder, dataset: str) -> pa.Table:
    """Give the `id` and `test` of recorded rows, latest first. A dataset under a new label is known by its content."""
    recorded = _read(folder, ["dataset", "id", "test"])
    own = recorded.filter(pc.field("dataset") == dataset)
    return (own if len(own) else recorded).drop_columns("dataset")[::-1]


def record_sides(folder: OutputFolder, datasets: Iterable[PreparedDataset]) -> None:
    """Record the splits of our own, except those that still wait for the search for copies."""
    release_memory()
    recorded = earlier = _read(folder)
    for data in datasets:
        if data.has_own_split and not data.is_provisional:
            rows = data.rows.select(["id", "name", "label", "role"])[: len(data.design.labelled)]
            rows = rows.append_column("dataset", repeated(data.spec.label, len(rows)))
            rows = rows.append_column("test", pc.equal(rows["role"], "test"))
            rows = rows.select(_SCHEMA.names)
            if not recorded.slice(max(0, len(recorded) - len(rows))).equals(rows):
                is_own = pc.equal(recorded["dataset"], data.spec.label)
                is_replaced = pc.and_(is_own, pc.is_in(recorded["id"], rows["id"])) if len(recorded) else is_own
                recorded = pa.concat_tables([recorded.filter(pc.invert(is_replaced)), rows])
    if not recorded.equals(earlier):
        folder.write_table(SPLITS, recorded)


def _read(folder: OutputFolder, columns: list[str] | None = None) -> pa.Table:
    shelf = Shelf(str(folder.path), read_only=True)
    try:
        return shelf.read("splits", columns) if shelf.has("splits") else _SCHEMA.empty_table()
    except Damaged as error:
        raise InputError(f"{folder.path / SPLITS} is damaged; delete it to split the rows afresh") from error
