"""Which rows no split may separate."""

import re
import time
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from libnbl.arrays import Integers
from libnbl.datasets.dataset import map_rows, ranks
from libnbl.datasets.split import inseparable
from libnbl.errors import InputError, some

# A pattern that backtracks can take for ever. A sound one takes a few microseconds for each name.
_SECONDS_IN_ALL, _SECONDS_PER_NAME = 1.0, 5e-5
_MOST_REPEATS = 10**6
_WHOLE_CLASS = 0.8


def with_groups(rows: pa.Table, pattern: str | None) -> pa.Table:
    """Take the rows' groups from their names, if there is a pattern."""
    return (
        rows.set_column(rows.column_names.index("group"), "group", _matching_groups(rows, pattern)) if pattern else rows
    )


def numbered_units(rows: pa.Table, links: Mapping[str, str] | None, notes: list[str]) -> pa.Table:
    """Give columns of numbers that say which rows belong together. `links` is None unless copies were searched for.

    `id` is the rank of a row's id. `copy` is the same for identical images and edited copies, and null without a
    search. `given_unit` is the least `id` among rows that are identical or share a group. `unit` joins the two.
    """
    ids, copies = ranks(rows["id"]), pa.nulls(len(rows), pa.int32())
    given = inseparable(ids, rows["group"].combine_chunks())
    if links is not None:
        pixels = rows["pixels_id"]
        own = ids if pixels.equals(rows["id"]) else ranks(pixels)
        firsts = pa.array(links.values(), pa.string())
        first_rows = pc.index_in(firsts, pixels).take(pc.index_in(pixels, pa.array(links, pa.string())))
        numbers = pc.coalesce(pa.array(own).take(first_rows), own).to_numpy()
        copies = pa.array(_without_whole_classes(rows, own, numbers, notes) if links else own)
    return pa.table(
        {"id": ids, "copy": copies, "given_unit": given, "unit": inseparable(given, copies) if links else given}
    )


def copy_numbers(rows: pa.Table) -> pa.Array:
    """Number the sets of copies among these rows. A row that has no copy gets null."""
    repeated = np.flatnonzero(np.bincount(rows["copy"].drop_null().to_numpy()) > 1)
    return pc.index_in(rows["copy"], pa.array(repeated, pa.int32())).cast(pa.int64())


def _without_whole_classes(rows: pa.Table, images: Integers, copies: Integers, notes: list[str]) -> Integers:
    """Undo the sets that are whole classes, if most classes are such a set, since nothing could then be held out."""
    labelled = pa.table({"label": rows["label"], "copy": copies, "image": images}).drop_null()
    distinct = labelled.group_by(labelled.column_names).aggregate([])
    totals = {row["values"]: row["counts"] for row in distinct["label"].value_counts().to_pylist()}
    sets = distinct.group_by(["label", "copy"]).aggregate([([], "count_all")]).filter(pc.field("count_all") > 1)
    sizes = zip(*(sets[name].to_pylist() for name in ("label", "copy", "count_all")), strict=True)
    whole = {label: copy for label, copy, size in sizes if size > _WHOLE_CLASS * totals[label]}
    if not whole or 2 * len(whole) < len(totals):
        return copies
    notes.append(
        f"Classes whose images all look like copies of one picture: {some(sorted(map(repr, whole)))}. They are split "
        "like different images, so the error says nothing about other pictures of those classes."
    )
    return np.where(np.isin(copies, list(whole.values())), images, copies)


def _matching_groups(rows: pa.Table, pattern: str) -> pa.Array:
    repeats = 1
    for count in re.findall(r"\{(\d+)", pattern):  # Compiling writes counted repeats out in full.
        repeats *= max(1, int(count))
    try:
        if repeats > _MOST_REPEATS and ")" in pattern.partition("{")[2]:
            raise ValueError(f"its counted repeats multiply past the limit of {_MOST_REPEATS:,}")
        compiled = regex.compile(pattern)
    except (regex.error, ValueError, RecursionError) as error:
        raise InputError(f"group_pattern {pattern[:80]} cannot be used: {error}") from error
    deadline = time.process_time() + _SECONDS_IN_ALL

    def group(number: int, name: str) -> str | None:
        seconds = max(deadline + number * _SECONDS_PER_NAME - time.process_time(), 1e-6)
        try:
            match = compiled.search(PurePosixPath(name).name, timeout=seconds) or compiled.search(name, timeout=seconds)
        except TimeoutError:
            raise InputError(
                f"group_pattern {pattern} takes too long on {name}; avoid a repeat within a repeat, such as (a+)+"
            ) from None
        return match[1 if compiled.groups else 0] if match else None

    groups = map_rows(group, pa.array(np.arange(len(rows))), rows["name"])
    if strays := rows["name"].filter(pc.and_(rows["label"].is_valid(), groups.is_null())).to_pylist():
        raise InputError(f"group_pattern {pattern} does not match {some(strays)}")
    return groups
