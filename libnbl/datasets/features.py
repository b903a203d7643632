"""`features:PATH`: ready features in Parquet, CSV or NumPy files, as one file or `train.*` and `test.*`."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.arrays import Floats
from libnbl.datasets.columns import as_float32, as_matrix, feature_names
from libnbl.datasets.dataset import PART_NAMES, Dataset, Part, check_row_count, make_rows, read_parts, split_by_column
from libnbl.datasets.labels import column_labels
from libnbl.datasets.spreadsheet import read_csv
from libnbl.errors import InputError, first_line, some
from libnbl.hashing import digest_bytes, digest_values

MAX_FEATURES = 65_536
_SUFFIXES = (".parquet", ".csv", ".tsv", ".npz")


@dataclass(frozen=True)
class _Table:
    features: Floats
    labels: list[str | None]
    columns: list[str] | None = None
    ignored: tuple[str, ...] = ()
    split: pa.ChunkedArray | None = None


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
    if len(tables) == 1 and tables[0].split is not None:
        rows, notes = split_by_column(rows, tables[0].split, path)
    if ignored := tables[0].ignored:
        notes += (f"These columns are not features: {some([repr(name) for name in ignored])}.",)
    if len(rows["id"].unique()) < len(rows) and _rows_tie_by_chance(tables[0].features):
        rows = rows.set_column(0, "id", pa.array(_numbered(rows["id"].to_pylist())))
    features = np.concatenate([table.features for table in tables]) if tables[1:] else tables[0].features
    return Dataset(rows, features=features, notes=notes)


def _rows_tie_by_chance(features: Floats) -> bool:
    """With a few discrete features, equal rows are separate observations and not copies of one."""
    expected_ties = len(features) ** 2 / 2
    for column in features.T:
        shares = np.unique_counts(column).counts / len(column)
        expected_ties *= float(shares @ shares)
        if expected_ties < 1:
            return False
    return True


def _numbered(ids: list[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for row_id in ids:
        seen[row_id] += 1
        yield digest_values(row_id, seen[row_id])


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
    return _Table(as_float32(features), column_labels(pa.chunked_array([labels.ravel().tolist()]), file))


def _from_columns(table: pa.Table, file: Path, training: _Table | None) -> _Table:
    names = [name.lower() if name.lower() in ("label", "features", "split") else name for name in table.column_names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file} has more than one column called {repeated[0]}")
    if "label" not in names:
        raise InputError(f"{file} needs a column called label; it has {some(names)}")
    if not len(table):
        raise InputError(f"{file} has no rows")
    columns = dict(zip(names, table.columns, strict=True))
    labels = column_labels(columns.pop("label"), file)
    split = columns.pop("split", None)
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        columns.pop(str(index), None)
    if "features" in columns and pa.types.is_nested(columns["features"].type):
        return _Table(_from_lists(columns["features"], file), labels, split=split)
    if training and training.columns:
        chosen = training.columns
        if absent := [name for name in chosen if name not in columns]:
            raise InputError(f"{file} lacks the training file's columns {some(absent)}")
    else:
        chosen = feature_names(columns)
    ignored = tuple(sorted(columns.keys() - {"", *chosen}))
    return _Table(as_matrix({name: columns[name] for name in chosen}, len(table), file), labels, chosen, ignored, split)


def _from_lists(column: pa.ChunkedArray, file: Path) -> Floats:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(uneven := np.flatnonzero(lengths != lengths[0])):
        row = uneven[0]
        raise InputError(f"{file}: data row {row + 1} has {lengths[row]} features, and row 1 has {lengths[0]}")
    return as_float32(pc.list_flatten(column).to_numpy().reshape(len(column), lengths[0]))
