"""What every source gives: a table of rows, and a way to reach each row's image or features."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array, Integers
from libnbl.datasets.matrix import Matrix
from libnbl.errors import InputError, some

MAX_ROWS = 20_000_000
TAG_JOINER = "\x1f"
_ROWS_AS_OBJECTS = 16_384

Part = Literal["train", "validation", "test", "unlabelled"]
PART_NAMES: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
ImageReader = Callable[[pa.Table], Iterator[bytes]]
_UNLABELLED = re.compile(r"(un|non?|not)labell?ed(images|data|set|pool)?|nolabels?|unannotated")


@dataclass(frozen=True)
class Dataset:
    """The rows of one source, with notes that account for whatever was guessed or left out.

    `rows` has the columns of `make_rows`, those that locate an image for `read_images`, and `plain`, which says
    whether it is an ordinary 8-bit picture. Ready features have
    `features` instead, and the column `position` indexes it. If a table named them, `columns` has the names in
    its order, and `features` is in their `name_order`.

    `validation_rows` has the same columns as `rows`. It holds the labelled rows of a validation part when there is
    also a test part, and those rows are not in `rows`.

    If `target` is "tags", `tags` has the sorted names of all that occur, and a row's label is its own tags, sorted
    and joined by `TAG_JOINER`. The empty string is then a labelled row with no tag, and null an unlabelled row.
    """

    rows: pa.Table
    read_images: ImageReader | None = None
    features: Matrix | None = None
    columns: list[str] | None = None
    notes: tuple[str, ...] = ()
    # What a label means, as a key of `libnbl.curves.targets.TARGETS`.
    target: str = "classes"
    validation_rows: pa.Table | None = None
    tags: tuple[str, ...] = ()

    def with_rows(self, change: Callable[[pa.Table], pa.Table]) -> "Dataset":
        """Apply one change to `rows` and to `validation_rows`."""
        validation = None if self.validation_rows is None else change(self.validation_rows)
        return replace(self, rows=change(self.rows), validation_rows=validation)


def make_rows(
    ids: Sequence[str],
    names: Sequence[str],
    labels: Iterable[str | None],
    part: Part,
    groups: Iterable[str | None] | None = None,
    picked: Iterable[str] | None = None,
    **locators: object,
) -> pa.Table:
    """Build a table of rows. An id is the digest of a row's content, and a name is what the user knows it by.

    `picked` says how each row came to be labelled: at `random`, which is the default, or by a `model`'s choice.
    """
    return pa.table(
        {
            "id": pa.array(ids, pa.string()),
            "name": pa.array(names, pa.string()),
            "label": pa.array(labels, pa.string()),
            "test": pa.repeat(part in ("validation", "test"), len(ids)),
            "group": pa.nulls(len(ids), pa.string()) if groups is None else pa.array(groups, pa.string()),
            "picked": pa.repeat("random", len(ids)) if picked is None else pa.array(picked, pa.string()),
            **locators,
        }
    )


def has_own_files(rows: pa.Table) -> bool:
    """Tell whether each row is a file of its own, and not a part of a Parquet file or a table."""
    return "file" in rows.column_names and "position" not in rows.column_names


def row_names(file_name: str, count: int) -> pa.Array:
    """Name a file's rows by their numbers, as in `train.npz:0`."""
    return pc.binary_join_element_wise(file_name, pa.array(np.arange(count)).cast(pa.string()), ":")


def as_lists(column: pa.Array | pa.ChunkedArray) -> Iterator[list[Any]]:
    """Yield a column's values in pieces, so that only a few of them are Python objects at a time."""
    return (column.slice(start, _ROWS_AS_OBJECTS).to_pylist() for start in range(0, len(column), _ROWS_AS_OBJECTS))


def map_rows(function: Callable[..., str | None], *columns: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Compute a text from each row of these columns."""
    pieces = (pa.array(map(function, *cells), pa.string()) for cells in zip(*map(as_lists, columns), strict=True))
    return pa.concat_arrays([pa.array([], pa.string()), *pieces])


def repeated(text: str, count: int) -> pa.ChunkedArray:
    """Give a column that has the same text in every row. Its chunks share their memory."""
    chunk = pa.repeat(text, min(count, _ROWS_AS_OBJECTS))
    return pa.chunked_array([chunk[: count - start] for start in range(0, count, _ROWS_AS_OBJECTS)], pa.string())


def ranks(column: pa.Array | pa.ChunkedArray) -> Integers:
    """Number a column's distinct values from 0, in their sorted order."""
    return np.asarray(pc.rank(column, tiebreaker="dense"), np.int32) - 1


def split_tags(label: str) -> list[str]:
    """List the tags that a row's label joins."""
    return label.split(TAG_JOINER) if label else []


def arrange_parts(rows: pa.Table, parts: Array) -> Dataset:
    """Sort rows by the part that each belongs to. Rows whose part is None are dropped.

    Errors are measured on the test part or, if that has no labels, on the validation part.
    """

    def rows_of(part: Part, is_test: bool = False) -> pa.Table:
        chosen = rows.filter(parts == part)
        return chosen.set_column(rows.column_names.index("test"), "test", pa.repeat(is_test, len(chosen)))

    tables, validation, notes = [rows_of("train"), rows_of("unlabelled")], None, []
    held_out: tuple[Part, ...] = ("test", "validation")
    has_test = False
    for part in held_out:
        if not len(found := rows_of(part, is_test=not has_test)):
            continue
        unlabelled = found["label"].null_count
        if unlabelled == len(found):
            notes.append(f"The {part} part has no labels and is not used. Its rows: {len(found):,}.")
        elif not has_test:
            tables.append(found)
            has_test = True
        else:
            validation = found.filter(found["label"].is_valid())
            notes.append(
                "Errors are measured on the test part, so the curves leave out the validation part. "
                f"Its labelled rows, which only the saved head is fitted on: {len(validation):,}."
            )
            if unlabelled:
                notes.append(f"Validation rows that have no label and are not used: {unlabelled:,}.")
    return Dataset(pa.concat_tables(tables), notes=tuple(notes), validation_rows=validation)


def part_called(name: str) -> Part | None:
    """Return the part that this whole name stands for, in any letter case."""
    plain = unicodedata.normalize("NFKC", name).strip().removesuffix(".").lower()
    return "unlabelled" if means_unlabelled(plain) else PART_NAMES.get(plain)


def part_named_in(name: str) -> Part | None:
    """Return the last part that a longer name, such as `seg_train` or `test-00000`, mentions."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return part_called(name) or next(filter(None, map(part_called, reversed(words))), None)


def means_unlabelled(name: str) -> bool:
    """Tell whether a name such as `_unlabeled` or `no_label` is a labelling tool's way of saying "no label"."""
    return bool(_UNLABELLED.fullmatch(re.sub(r"[ _.()\[\]-]", "", name.lower())))


def one_per_part(named: Mapping[str, Part], source: object) -> dict[str, Part]:
    """Keep one of the paths that claim each part, so that `train_aug` is never pooled with `train`."""
    kept: dict[str, Part] = {path: part for path, part in named.items() if part == "unlabelled"}
    for part in sorted(set(named.values()) - {"unlabelled"}):
        rivals = [path for path in named if named[path] == part]
        chosen = [path for path in rivals if part_called(path.rpartition("/")[2])] or rivals
        if len(chosen) > 1:
            raise InputError(
                f"{source}: {some(chosen)} could each be the {part} part, and are not pooled unasked; "
                f"give the path of one version, or leave a single one called {part}"
            )
        kept[chosen[0]] = part
    return kept


def counted(what: str, names: Sequence[object], advice: str = "", most: int = 5) -> tuple[str, ...]:
    """Write a note that counts some things and names the first few, or no note if there are none."""
    return (f"{what}: {len(names):,} ({some(names, most)}). {advice}".strip(),) if names else ()


def check_row_count(count: int, source: object) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{source} has at least {count:,} rows; the limit is {MAX_ROWS:,}")
