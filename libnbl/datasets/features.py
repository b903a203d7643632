"""`features:PATH`: ready features in Parquet, CSV or NumPy files, as one file or `train.*` and `test.*`."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.arrays import Array, Floats
from libnbl.datasets.dataset import PART_NAMES, Dataset, Part, check_row_count, make_rows, read_parts
from libnbl.datasets.labels import column_labels
from libnbl.datasets.spreadsheet import read_csv
from libnbl.errors import InputError, first_line, some
from libnbl.hashing import digest_bytes

MAX_FEATURES = 65_536
_SUFFIXES = (".parquet", ".csv", ".tsv", ".npz")
_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_NOT_A_FEATURE = re.compile(
    r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|level_\d+|index|idx|row|#|no\.?|path|file|filename|name"
    r"|(.*[ _.-])?id|sequence|position|group|fold|split",
    re.IGNORECASE,
)
_LEAST_ROWS_TO_SPOT_A_COUNTER = 10


@dataclass(frozen=True)
class _Table:
    features: Floats
    labels: list[str | None]
    columns: list[str] | None = None
    ignored: tuple[str, ...] = ()


def open_features(path: Path) -> Dataset:
    tables: list[_Table] = []

    def read(file: Path, part: Part) -> pa.Table:
        table = _read(file, tables[0] if tables else None)
        start = sum(len(earlier.labels) for earlier in tables)
        tables.append(table)
        ids = [digest_bytes(row.data) for row in table.features]
        names = [f"{file.name}:{position}" for position in range(len(ids))]
        labels = [None] * len(ids) if part == "unlabelled" else table.labels
        return make_rows(ids, names, labels, part, position=start + np.arange(len(ids)))

    rows, notes = read_parts(_find_parts(path), read)
    if ignored := tables[0].ignored:
        notes += (f"These columns are not features: {some([repr(name) for name in ignored])}.",)
    features = np.concatenate([table.features for table in tables]) if tables[1:] else tables[0].features
    return Dataset(rows, features=features, notes=notes)


def _find_parts(path: Path) -> dict[Part, Path]:
    if path.is_file():
        return {"train": path}
    parts: dict[Part, Path] = {}
    for file in sorted(path.iterdir()):
        if (part := PART_NAMES.get(file.stem.lower())) and file.suffix.lower() in _SUFFIXES:
            if part in parts:
                raise InputError(f"{path} has both {parts[part].name} and {file.name}; keep one")
            parts[part] = file
    if "train" not in parts:
        raise InputError(f"{path} has no {' or '.join(f'train{suffix}' for suffix in _SUFFIXES)}")
    return parts


def _read(file: Path, training: _Table | None) -> _Table:
    """A later file is read by the names of the training file's columns, in whatever order it has them."""
    suffix = file.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"{file}: a feature table must be one of {', '.join(_SUFFIXES)}")
    try:
        if suffix == ".npz":
            table = _from_archive(file)
        elif suffix == ".parquet":
            check_row_count(pq.read_metadata(file).num_rows, file)
            table = _from_columns(pq.ParquetFile(file).read(), file, training)
        else:
            table = _from_columns(read_csv(file), file, training)
    except InputError:
        raise
    except (pa.ArrowException, ValueError, BadZipFile, EOFError, csv.Error) as error:
        raise InputError(f"cannot read {file}: {first_line(error)[:200]}") from error
    count, width = table.features.shape
    check_row_count(count, file)
    if not 0 < width <= MAX_FEATURES:
        raise InputError(f"{file} has {width:,} numeric features; it needs 1 to {MAX_FEATURES:,}")
    if training and width != training.features.shape[1]:
        raise InputError(f"{file} has {width} features, and the training file {training.features.shape[1]}")
    if not np.isfinite(table.features).all():
        row, column = np.argwhere(~np.isfinite(table.features))[0]
        name = table.columns[column] if table.columns else column
        raise InputError(f"{file}: data row {row + 1}, column {name} is empty, NaN or infinite in float32")
    return table


def _as_float32(values: Array) -> Floats:
    with np.errstate(over="ignore"):  # Reported afterwards, by row and column.
        # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
        return np.add(values, 0, dtype=np.float32, order="C", casting="unsafe")


def _from_archive(file: Path) -> _Table:
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        if not {"X", "y"} <= set(archive.files):
            raise InputError(f"{file} must hold arrays called X and y; it has {some(archive.files)}")
        features, labels = archive["X"], archive["y"]
    if features.ndim != 2 or features.dtype.kind not in "fiub" or labels.size != len(features) or not labels.size:
        raise InputError(
            f"{file}: X must be numbers, rows by features, and y one label per row; "
            f"X is {features.dtype} {features.shape} and y is {labels.shape}"
        )
    return _Table(_as_float32(features), column_labels(pa.chunked_array([labels.ravel().tolist()]), file))


def _from_columns(table: pa.Table, file: Path, training: _Table | None) -> _Table:
    names = [name.lower() if name.lower() in ("label", "features") else name for name in table.column_names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file} has more than one column called {repeated[0]}")
    if "label" not in names:
        raise InputError(f"{file} needs a column called label; it has {some(names)}")
    if not len(table):
        raise InputError(f"{file} has no rows")
    columns = dict(zip(names, table.columns, strict=True))
    labels = column_labels(columns.pop("label"), file)
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        columns.pop(str(index), None)
    if "features" in columns and pa.types.is_nested(columns["features"].type):
        return _Table(_from_lists(columns["features"], file), labels)
    if training and training.columns:
        chosen = training.columns
        if absent := [name for name in chosen if name not in columns]:
            raise InputError(f"{file} lacks the training file's columns {some(absent)}")
    else:
        # In the order of their names, so that a row's content does not depend on that of the columns.
        chosen = sorted((name for name, column in columns.items() if _is_feature(name, column)), key=_natural_order)
    ignored = tuple(sorted(columns.keys() - {"", *chosen}))
    return _Table(_from_numbers({name: columns[name] for name in chosen}, len(table), file), labels, chosen, ignored)


def _natural_order(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def _from_lists(column: pa.ChunkedArray, file: Path) -> Floats:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(uneven := np.flatnonzero(lengths != lengths[0])):
        row = uneven[0]
        raise InputError(f"{file}: data row {row + 1} has {lengths[row]} features, and row 1 has {lengths[0]}")
    return _as_float32(pc.list_flatten(column).to_numpy().reshape(len(column), lengths[0]))


def _is_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _has(text: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def _is_feature(name: str, column: pa.ChunkedArray) -> bool:
    if _NOT_A_FEATURE.fullmatch(name):
        return False
    if _is_text(column):
        # One cell of digits without letters is enough: the other cells are then faults to report.
        return _has(column, r"^[^\pL]*\d([eE][-+]?\d)?[^\pL]*$")
    if pa.types.is_integer(column.type) and len(column) >= _LEAST_ROWS_TO_SPOT_A_COUNTER:
        # A row counter under any name gives the class away when rows are sorted by label.
        return not bool((np.diff(np.sort(column.to_numpy())) == 1).all())
    return any(
        is_kind(column.type)
        for is_kind in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    )


def _from_numbers(columns: dict[str, pa.ChunkedArray], count: int, file: Path) -> Floats:
    by_column = np.empty((len(columns), count), np.float32)
    with_comma, with_point, comma_is_decimal = None, None, False
    for values, (name, column) in zip(by_column, columns.items(), strict=True):
        if _is_text(column):
            text = pc.utf8_trim_whitespace(column)
            if (row := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
                raise InputError(f"{file}: data row {row + 1}, column {name}: {text[row].as_py()!r} is not a number")
            with_comma = name if _has(text, ",") else with_comma
            comma_is_decimal |= _has(text.filter(pc.invert(pc.match_substring_regex(text, _THOUSANDS))), ",")
            with_point = name if _has(text, r"\.") else with_point
            column = pc.replace_substring(text, ",", ".")
        elif pa.types.is_floating(column.type):
            with_point = name
        values[:] = _as_float32(column.cast(pa.float64(), safe=False).to_numpy())
    if with_comma and (with_point or not comma_is_decimal):
        raise InputError(
            f"{file}: the commas in column {with_comma} may mark decimals or thousands; "
            "save it with one decimal mark and no thousands separator"
        )
    return np.ascontiguousarray(by_column.T)
