"""What every source gives: a table of rows, and a way to reach each row's image or features."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import pyarrow as pa

from libnbl.arrays import Floats
from libnbl.errors import InputError, some

MAX_ROWS = 20_000_000

Part = Literal["train", "validation", "test", "unlabelled"]
PART_NAMES: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "unlabeled": "unlabelled",
    "unlabelled": "unlabelled",
}
ImageReader = Callable[[pa.Table], Iterator[bytes]]
_Source = TypeVar("_Source")


@dataclass(frozen=True)
class Dataset:
    """`rows` has the columns of `make_rows`, and those that locate an image for `read_images`.

    Ready features have `features` instead, and the column `position` indexes it. If a table named them,
    `columns` has the names in its order, and `features` is in their `name_order`.
    """

    rows: pa.Table
    read_images: ImageReader | None = None
    features: Floats | None = None
    columns: list[str] | None = None
    notes: tuple[str, ...] = ()
    has_sequences: bool = False


def make_rows(
    ids: Sequence[str],
    names: Sequence[str],
    labels: Iterable[str | None],
    part: Part,
    groups: Iterable[str | None] | None = None,
    **locators: object,
) -> pa.Table:
    """An id is the digest of the row's content; a name is what the user knows the row by."""
    return pa.table(
        {
            "id": pa.array(ids, pa.string()),
            "name": pa.array(names, pa.string()),
            "label": pa.array(labels, pa.string()),
            "test": pa.repeat(part in ("validation", "test"), len(ids)),
            "group": pa.nulls(len(ids), pa.string()) if groups is None else pa.array(groups, pa.string()),
            **locators,
        }
    )


def read_parts(
    parts: Mapping[Part, _Source], read: Callable[[_Source, Part], pa.Table]
) -> tuple[pa.Table, tuple[str, ...]]:
    """The training rows, the unlabelled ones, and the test part or else the validation part; and notes."""
    tables = [read(parts[part], part) for part in ("train", "unlabelled") if part in parts]
    notes = []
    held_out: list[Part] = [part for part in ("test", "validation") if part in parts]
    for part in held_out:
        rows = read(parts[part], part)
        if rows["label"].null_count == len(rows):
            notes.append(f"The {part} part has no labels and is not used.")
            continue
        tables.append(rows)
        if part != held_out[-1]:
            notes.append("The validation part is not used: errors are measured on the test part.")
        break
    return pa.concat_tables(tables), tuple(notes)


def part_named_in(name: str) -> Part | None:
    """The part that a path such as `seg_train` or `data/test-00000.parquet` speaks of last."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next((PART_NAMES[word.lower()] for word in reversed(words) if word.lower() in PART_NAMES), None)


def split_by_column(rows: pa.Table, column: pa.ChunkedArray, source: object) -> tuple[pa.Table, tuple[str, ...]]:
    """Like `read_parts`, for rows whose `split` column says which part they are in."""
    values = column.to_pylist()
    parts = {value: PART_NAMES.get(str(value).strip().lower()) for value in dict.fromkeys(values)}
    if None in parts.values() or "train" not in parts.values():
        raise InputError(
            f"{source}: the column split must say train, val or test in every row, not {some(list(parts))}"
        )

    def read(_: object, part: Part) -> pa.Table:
        chosen = rows.filter([parts[value] == part for value in values])
        labels = pa.nulls(len(chosen), pa.string()) if part == "unlabelled" else chosen["label"]
        locators = {name: chosen[name] for name in ("file", "position") if name in chosen.column_names}
        return make_rows(chosen["id"], chosen["name"], labels, part, chosen["group"], **locators)

    return read_parts(dict.fromkeys(filter(None, parts.values())), read)


def check_row_count(count: int, source: object) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{source} has {count:,} rows; the limit is {MAX_ROWS:,}")


def is_clutter(name: str) -> bool:
    """Hidden files, and what file managers and archivers leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
