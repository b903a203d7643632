"""One Parquet, CSV or NumPy file of ready features."""

import csv
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.arrays import Floats
from libnbl.datasets.columns import as_float32, as_matrix, feature_names, usual_case
from libnbl.datasets.dataset import check_row_count, part_named_in
from libnbl.datasets.spreadsheet import read_csv
from libnbl.errors import InputError, first_line, some

MAX_FEATURES = 65_536
SUFFIXES = (".parquet", ".csv", ".tsv", ".npz")
_ARRAYS = {"y": "label", "groups": "group"} | {name: name for name in ("group", "split", "sequence", "position")}


@dataclass(frozen=True)
class FeatureFile:
    """`columns` names the features, if each has a column; `others` has the rest, such as `label`."""

    features: Floats
    columns: list[str] | None = None
    others: dict[str, pa.ChunkedArray] = field(default_factory=dict)


def read_feature_file(file: Path, columns: list[str] | None = None, not_a_feature: str | None = None) -> FeatureFile:
    """With `columns`, exactly those are read, in that order, from a file that names its own."""
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{file}: a feature table must be one of {', '.join(SUFFIXES)}")
    try:
        if suffix == ".npz":
            read = _from_archive(file, not_a_feature)
        elif suffix == ".parquet":
            check_row_count(pq.read_metadata(file).num_rows, file)
            read = _from_columns(pq.ParquetFile(file).read(), file, columns, not_a_feature)
        else:
            table = read_csv(file, columns[0] if columns else "label", not_a_feature)
            read = _from_columns(table, file, columns, not_a_feature)
    except InputError:
        raise
    except (pa.ArrowException, ValueError, BadZipFile, zlib.error, EOFError, csv.Error) as error:
        raise InputError(f"cannot read {file}: {first_line(error)[:200]}") from error
    count, width = read.features.shape
    check_row_count(count, file)
    if not 0 < width <= MAX_FEATURES:
        raise InputError(f"{file} has {width:,} numeric features; it needs 1 to {MAX_FEATURES:,}")
    if not np.isfinite(read.features).all():
        row, column = np.argwhere(~np.isfinite(read.features))[0]
        name = read.columns[column] if read.columns else column
        raise InputError(f"{file}: data row {row + 1}, column {name} is empty, NaN or infinite in float32")
    return read


def _from_archive(file: Path, group_array: str | None) -> FeatureFile:
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        if "X" not in archive.files:
            raise InputError(f"{file} must hold arrays called X and y; it has {some(archive.files)}")
        if parts := [key for key in archive.files if part_named_in(key)]:
            raise InputError(
                f"{file} has {some(parts)}; save each part's X and y as train.npz and test.npz in a folder"
            )
        features, wanted = archive["X"], ({group_array: group_array} if group_array else {}) | _ARRAYS
        others = {name: archive[key] for key, name in wanted.items() if key in archive.files}
    is_matrix = features.ndim == 2 and features.dtype.kind in "fiub" and len(features) > 0
    if not is_matrix or any(values.size != len(features) for values in others.values()):
        raise InputError(
            f"{file}: X must be numbers, rows by features, and y one label per row; "
            f"X is {features.dtype} {features.shape} and y is {np.shape(others.get('label', ()))}"
        )
    columns = {name: pa.chunked_array([values.ravel().tolist()]) for name, values in others.items()}
    return FeatureFile(as_float32(features), others=columns)


def _from_columns(table: pa.Table, file: Path, chosen: list[str] | None, not_a_feature: str | None) -> FeatureFile:
    names = [usual_case(name) for name in table.column_names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file} has more than one column called {repeated[0]}")
    if not len(table):
        raise InputError(f"{file} has no rows")
    columns = dict(zip(names, table.columns, strict=True))
    lists = {name: found for name, column in columns.items() if (found := _as_lists(column, name)) is not None}
    if "features" in lists:
        del columns["features"]
        return FeatureFile(_from_lists(lists["features"], file), others=columns)
    if chosen is None:
        if lists:
            raise InputError(
                f"{file} has lists of numbers in {some(list(lists))}; call that column features, or drop it"
            )
        aside = [*(table.schema.pandas_metadata or {}).get("index_columns", []), "label", "split", not_a_feature]
        chosen = feature_names({name: column for name, column in columns.items() if name not in aside})
    elif absent := [name for name in chosen if name not in columns]:
        raise InputError(f"{file} lacks the training file's columns {some(absent)}")
    return FeatureFile(as_matrix({name: columns.pop(name) for name in chosen}, len(table), file), chosen, columns)


def _as_lists(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray | None:
    """A column of lists or tensors, if it is called features or holds floats."""
    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array([chunk.storage for chunk in column.chunks])
    if not pa.types.is_nested(column.type):
        return None
    return column if name == "features" or pa.types.is_floating(getattr(column.type, "value_type", pa.null())) else None


def _from_lists(column: pa.ChunkedArray, file: Path) -> Floats:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(uneven := np.flatnonzero(lengths != lengths[0])):
        row = uneven[0]
        raise InputError(f"{file}: data row {row + 1} has {lengths[row]} features, and row 1 has {lengths[0]}")
    return as_float32(pc.list_flatten(column).to_numpy().reshape(len(column), lengths[0]))
