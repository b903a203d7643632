"""One file of ready features, as a table or as arrays."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Floats
from libnbl.datasets.array_files import ARRAY_FORMATS, read_arrays
from libnbl.datasets.columns import ID_NAME, INDEX_NAME, as_features, names_rows, why_not_a_feature
from libnbl.datasets.labels import column_text
from libnbl.datasets.limits import check_shape
from libnbl.datasets.listing import TABLE_SUFFIXES
from libnbl.datasets.matrix import Matrix
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.parquet_features import ParquetColumns, storage
from libnbl.datasets.roles import find_label, match_column, named_columns
from libnbl.datasets.stored_matrices import from_columns
from libnbl.datasets.table_files import columns_of, explained, read_table
from libnbl.errors import InputError, some
from libnbl.locations import is_file

SUFFIXES = (".parquet", ".csv", ".tsv", *ARRAY_FORMATS)


@dataclass(frozen=True)
class RawFile:
    """A file's columns, before the features are chosen.

    If one array or list column holds all the features, `matrix` has them, and that column in `columns` is empty.
    `index` names the columns that pandas saved as its index.
    """

    path: Path
    count: int
    columns: Mapping[str, pa.ChunkedArray]
    matrix: Matrix | None = None
    matrix_name: str | None = None
    index: Collection[str] = ()


@dataclass(frozen=True)
class FeatureFile:
    """A file's features. `columns` names them if each has a column, and `others` has the remaining columns."""

    features: Matrix
    columns: list[str] | None = None
    others: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def read_raw(file: Path, options: ReadOptions, known_columns: Collection[str], is_training: bool = True) -> RawFile:
    """Read a file's columns. The header of a CSV file is the first line that names one of `known_columns`."""
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{file}: a feature table must be one of {', '.join(SUFFIXES)}")
    with explained(file):
        if suffix in ARRAY_FORMATS:
            return _read_arrays(file, options, is_training)
        if suffix == ".parquet":
            return _read_parquet(file, options, known_columns)
        table = _read_table(file, options, known_columns)
        return RawFile(file, len(table), columns_of(table))


def _read_parquet(file: Path, options: ReadOptions, known_columns: Collection[str]) -> RawFile:
    columns = ParquetColumns(file)
    if (name := _list_column(columns.empty, options, file, known_columns)) is None:
        index = (columns.schema.pandas_metadata or {}).get("index_columns", [])
        return RawFile(file, columns.count, columns, index=[each for each in index if isinstance(each, str)])
    empty = pa.chunked_array([pa.nulls(columns.count)])
    others = {each: empty if each == name else columns[each] for each in columns}
    return RawFile(file, columns.count, others, columns.lists(name).held_if_small(), name)


def tables_beside(file: Path) -> list[Path]:
    """List the tables of the same stem, which may label an array file's rows. An `.npz` holds its own labels."""
    if file.suffix.lower() not in ARRAY_FORMATS.keys() - {".npz"}:
        return []
    return [table for suffix in TABLE_SUFFIXES if is_file(table := file.with_suffix(suffix))]


def _read_table(file: Path, options: ReadOptions, known_columns: Collection[str]) -> pa.Table:
    known = {name.lower() for name in known_columns}
    text = {"label", "group", *map(str.lower, named_columns(options))}
    return read_table(
        file, lambda name: name.lower() in known, lambda name: name.lower() in text or ID_NAME.fullmatch(name)
    )


def _read_arrays(file: Path, options: ReadOptions, is_training: bool) -> RawFile:
    name, matrix, columns = read_arrays(file, options, is_training)
    if not find_label(columns, options.label_column or "label") and (tables := tables_beside(file)):
        # Rows to be labelled need no table, which then only gives them names.
        with suppress(*() if is_training else (InputError,)):
            if tables[1:]:
                raise InputError(f"both {tables[0]} and {tables[1]} could label {file.name}; keep one")
            table = _read_table(tables[0], options, ["label", *named_columns(options)])
            if len(table) != len(matrix):
                raise InputError(
                    f"{tables[0]} has {len(table):,} rows that are not blank, and {file.name} has {len(matrix):,}; "
                    "the table needs a header, and then a row for each row of features, in the same order"
                )
            columns |= _in_order_of(columns, columns_of(table), file, tables[0])
    columns[name] = pa.chunked_array([pa.nulls(len(matrix))])
    return RawFile(file, len(matrix), columns, matrix.held_if_small(), name)


def _in_order_of(
    arrays: Mapping[str, pa.ChunkedArray], columns: dict[str, pa.ChunkedArray], file: Path, table: Path
) -> dict[str, pa.ChunkedArray]:
    """Put a table's rows in the array file's order, by the ids that both have. Without such ids, they keep theirs."""
    inside, beside = (
        {
            name: column_text(column, source)
            for name, column in side.items()
            if names_rows(name) and not column.null_count and not pa.types.is_nested(column.type)
        }
        for side, source in ((arrays, file), (columns, table))
    )
    namesakes = [pair for pair in product(inside, beside) if len({name.lower().removesuffix("s") for name in pair}) < 2]
    pairs = [pair for pair in (*namesakes, *product(inside, beside)) if not any(map(INDEX_NAME.fullmatch, pair))]
    for key, name in (*pairs, *namesakes):
        rows = pc.index_in(inside[key], beside[name])
        if pc.count_distinct(rows).as_py() == len(rows):
            return {each: column.take(rows) for each, column in columns.items()}
    for key, name in namesakes:
        if inside[key] != beside[name]:
            raise InputError(
                f"{key} in {file} and the column {name} of {table.name} differ, so their rows cannot be matched; "
                "make them agree, or rename that column to match the rows by their order"
            )
    return columns


def guess_features(raw: RawFile, taken: Collection[str]) -> dict[str, str | None]:
    """Map each column that is not `taken` to the reason why it is no feature, or to None if it is one."""
    return {
        name: "an index" if name in raw.index else why_not_a_feature(name, column)
        for name, column in raw.columns.items()
        if name not in taken
    }


def take_features(raw: RawFile, names: list[str] | None, taken: Collection[str] = ()) -> FeatureFile:
    """Take the columns with these names, in this order. With no names, guess among those that are not `taken`."""
    if raw.matrix is not None:
        return FeatureFile(raw.matrix, None, _columns_besides(raw, {raw.matrix_name}))
    if names is None:
        names = [name for name, reason in guess_features(raw, taken).items() if reason is None]
    if absent := [name for name in names if name not in raw.columns]:
        raise InputError(f"{raw.path} lacks the training file's columns {some(absent)}")
    check_shape(raw.count, len(names), raw.path)
    with explained(raw.path):
        values = as_features(((name, raw.columns[name]) for name in names), raw.path)
        return FeatureFile(from_columns(values, (raw.count, len(names))), names, _columns_besides(raw, set(names)))


def _columns_besides(raw: RawFile, names: Collection[str | None]) -> dict[str, pa.ChunkedArray]:
    return {name: raw.columns[name] for name in raw.columns if name not in names}


def finite_blocks(features: Matrix, columns: list[str] | None, file: Path) -> Iterator[Floats]:
    """Yield all rows of a file's features, refusing any value that is not a number. `columns` names the features."""
    start = 0
    with explained(file):
        for block in features.scan():
            if not np.isfinite(block).all():
                row, column = np.argwhere(~np.isfinite(block))[0]
                name = columns[column] if columns else column
                raise InputError(
                    f"{file}: data row {start + row + 1}, column {name} is empty, NaN or infinite in float32"
                )
            yield block
            start += len(block)


def _list_column(
    columns: dict[str, pa.ChunkedArray], options: ReadOptions, file: Path, known_columns: Collection[str]
) -> str | None:
    """Find the column of lists that holds the features, if there is one."""
    ignored = {match_column(columns, name) for name in ("label", *named_columns(options))}
    kinds = {name: storage(column).type for name, column in columns.items() if name not in ignored}
    lists = [name for name, kind in kinds.items() if pa.types.is_nested(kind)]
    if options.feature_columns is not None:
        chosen = [found for name in options.feature_columns if (found := match_column(lists, name))]
        if chosen and len(options.feature_columns) > 1:
            raise InputError(f"{file}: {chosen[0]} holds lists, so feature_columns must name it alone")
        return chosen[0] if chosen else None
    if "features" in lists:
        return "features"
    floats = [name for name in lists if pa.types.is_floating(getattr(kinds[name], "value_type", pa.null()))]
    if floats and set(known_columns) <= {"label", *named_columns(options)}:
        raise InputError(
            f"{file} has lists of numbers in {some(floats)}; name that column in feature_columns or ignore_columns"
        )
    return None
