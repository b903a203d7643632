"""One Parquet, CSV or NumPy file of ready features."""

import csv
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.arrays import Floats
from libnbl.datasets.columns import as_float32, as_matrix, feature_names
from libnbl.datasets.dataset import check_row_count
from libnbl.datasets.spreadsheet import read_csv
from libnbl.errors import InputError, first_line, some

MAX_FEATURES = 65_536
SUFFIXES = (".parquet", ".csv", ".tsv", ".npz")
_IN_ANY_CASE = ("label", "features", "split", "group", "sequence", "position")
_ARRAYS = {"y": "label", "group": "group", "sequence": "sequence", "position": "position"}


@dataclass(frozen=True)
class FeatureFile:
    """`columns` names the features, if each has a column; `others` has the rest, such as `label`."""

    features: Floats
    columns: list[str] | None = None
    others: dict[str, pa.ChunkedArray] = field(default_factory=dict)


def read_feature_file(file: Path, columns: list[str] | None = None, not_a_feature: str | None = None) -> FeatureFile:
    """With `columns`, exactly those are read, in whatever order the file has them."""
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{file}: a feature table must be one of {', '.join(SUFFIXES)}")
    try:
        if suffix == ".npz":
            read = _from_archive(file)
        elif suffix == ".parquet":
            check_row_count(pq.read_metadata(file).num_rows, file)
            read = _from_columns(pq.ParquetFile(file).read(), file, columns, not_a_feature)
        else:
            read = _from_columns(read_csv(file, columns[0] if columns else "label"), file, columns, not_a_feature)
    except InputError:
        raise
    except (pa.ArrowException, ValueError, BadZipFile, EOFError, csv.Error) as error:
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


def _from_archive(file: Path) -> FeatureFile:
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        if "X" not in archive.files:
            raise InputError(f"{file} must hold arrays called X and y; it has {some(archive.files)}")
        features = archive["X"]
        others = {name: archive[key] for key, name in _ARRAYS.items() if key in archive.files}
    is_matrix = features.ndim == 2 and features.dtype.kind in "fiub" and len(features) > 0
    if not is_matrix or any(values.size != len(features) for values in others.values()):
        raise InputError(
            f"{file}: X must be numbers, rows by features, and y one label per row; "
            f"X is {features.dtype} {features.shape} and y is {np.shape(others.get('label', ()))}"
        )
    columns = {name: pa.chunked_array([values.ravel().tolist()]) for name, values in others.items()}
    return FeatureFile(as_float32(features), others=columns)


def _from_columns(table: pa.Table, file: Path, chosen: list[str] | None, not_a_feature: str | None) -> FeatureFile:
    names = [name.lower() if name.lower() in _IN_ANY_CASE else name for name in table.column_names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file} has more than one column called {repeated[0]}")
    if not len(table):
        raise InputError(f"{file} has no rows")
    columns = dict(zip(names, table.columns, strict=True))
    if "features" in columns and pa.types.is_nested(columns["features"].type):
        return FeatureFile(_from_lists(columns.pop("features"), file), others=columns)
    if chosen is None:
        aside = [*(table.schema.pandas_metadata or {}).get("index_columns", []), "label", "split", not_a_feature]
        chosen = feature_names({name: column for name, column in columns.items() if name not in aside})
    elif absent := [name for name in chosen if name not in columns]:
        raise InputError(f"{file} lacks the training file's columns {some(absent)}")
    return FeatureFile(as_matrix({name: columns.pop(name) for name in chosen}, len(table), file), chosen, columns)


def _from_lists(column: pa.ChunkedArray, file: Path) -> Floats:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(uneven := np.flatnonzero(lengths != lengths[0])):
        row = uneven[0]
        raise InputError(f"{file}: data row {row + 1} has {lengths[row]} features, and row 1 has {lengths[0]}")
    return as_float32(pc.list_flatten(column).to_numpy().reshape(len(column), lengths[0]))
