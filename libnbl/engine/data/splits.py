"""Splits a dataset that came with no split, and records each row's side in `splits.parquet` so that it keeps it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.cache.shelf import Damaged, Shelf
from libnbl.curves.targets import Target
from libnbl.datasets.dataset import repeated
from libnbl.datasets.split import TEST, TRAIN, UNPLACED, split_by_class
from libnbl.engine.data.dataset import HAS_LABEL, PreparedDataset, label_list
from libnbl.errors import InputError
from libnbl.machine import release_memory
from libnbl.results.folder import OutputFolder

SPLITS = "splits.parquet"
_SCHEMA = pa.schema({**dict.fromkeys(("dataset", "id", "name", "label"), pa.string()), "test": pa.bool_()})
# A unit that an earlier run put on both sides goes to training, which can leave few test rows or none. Below the first
# share, earlier training rows may become test rows, and below the second the rows are split afresh.
_LEAST_TEST_SHARES = (0.15, 0.05, 0)
_NOTABLE_SHARE = 0.05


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


def with_own_split(
    rows: pa.Table, kind: type[Target], digests: pa.Array, earlier_sides: pa.Table | None, notes: list[str]
) -> pa.Table:
    """Hold out a stratified share of the labelled rows, and keep as many as possible on their earlier sides.

    `digests` has the id that each number in the columns `id` and `unit` stands for.
    """
    labelled, count = rows.filter(HAS_LABEL), len(digests)
    ids, units = labelled["id"].to_numpy(), labelled["unit"].to_numpy()
    strata = pa.array(kind.strata(label_list(labelled["label"])), pa.string()).dictionary_encode().indices.to_numpy()
    is_group = np.bincount(units[np.unique(ids, return_index=True)[1]], minlength=count) > 1
    before = np.full(len(ids), UNPLACED)
    if earlier_sides:
        found = earlier_sides["test"].take(pc.index_in(digests, earlier_sides["id"]))
        before = found.cast(pa.int8()).fill_null(UNPLACED).to_numpy()[ids]
    was_trained, was_tested = (np.bincount(units[before == side], minlength=count) > 0 for side in (TRAIN, TEST))
    kept = np.select([was_trained, was_tested], [TRAIN, TEST], UNPLACED)
    choices = (kept, np.where(was_tested, kept, UNPLACED), np.full(count, UNPLACED))
    for earlier, least in zip(choices, _LEAST_TEST_SHARES, strict=True):
        sides = split_by_class(units, strata, digests, earlier, is_group)
        share = sides.sum() / max(1, len(sides))
        if not (was_trained & was_tested).any() or share >= least:
            break
    notes.append(f"No split was given, so a seeded, stratified {share:.0%} is held out for testing.")
    if moved := np.count_nonzero((before != UNPLACED) & (before != sides)):
        notes.append(f"Rows that changed sides since the last run: {moved:,}.")
    tested = np.bincount(units[sides], minlength=count)
    if tested[is_group].max(initial=0) > _NOTABLE_SHARE * tested.sum():
        notes.append(
            f"Groups and single rows held out: {np.count_nonzero(tested):,}. "
            f"The largest is {tested.max() / tested.sum():.0%} of the test rows."
        )
    roles = pc.if_else(sides, "test", "train")
    return pa.concat_tables(
        [labelled.set_column(rows.column_names.index("role"), "role", roles), rows.filter(~HAS_LABEL)]
    )
