"""`features:PATH`: ready features in Parquet, CSV or NumPy files, as one file or `train.*` and `test.*`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from libnbl.arrays import Floats
from libnbl.datasets.columns import name_order
from libnbl.datasets.dataset import PART_NAMES, Dataset, Part, make_rows, read_parts, split_by_column
from libnbl.datasets.feature_files import SUFFIXES, FeatureFile, read_feature_file
from libnbl.datasets.labels import column_labels, group_names
from libnbl.datasets.sequences import COLUMNS, as_tokens, sequences_in
from libnbl.errors import InputError, some
from libnbl.hashing import digest_bytes, digest_values


def open_features(path: Path, group_column: str | None) -> Dataset:
    files: list[FeatureFile] = []
    chained: set[bool] = set()

    def read(file: Path, part: Part) -> pa.Table:
        table = read_feature_file(file, files[0].columns if files else None, group_column)
        count, width = table.features.shape
        if files and width != files[0].features.shape[1]:
            raise InputError(f"{file} has {width} features, and the training file {files[0].features.shape[1]}")
        # A part with no column names has them in the training file's order.
        if columns := (files[0] if files else table).columns:
            table = replace(table, features=table.features.take(name_order(columns), axis=1))
        if part != "unlabelled" and "label" not in table.others:
            raise InputError(
                f"{file} needs a column called label, or an array called y; it has {some(list(table.others))}"
            )
        labels = [None] * count if part == "unlabelled" else column_labels(table.others["label"], file)
        start = sum(len(earlier.features) for earlier in files)
        files.append(table)
        ids = [digest_bytes(row.data) for row in table.features]
        names = [f"{file.name}:{position}" for position in range(count)]
        groups = group_names(table.others, group_column, file)
        if sequences := sequences_in(table.others, file):
            ids, groups = as_tokens(sequences, ids, labels, groups or [None] * count, file)
        chained.add(bool(sequences))
        return make_rows(ids, names, labels, part, groups, position=start + np.arange(count))

    rows, notes = read_parts(_find_parts(path), read)
    if len(chained) > 1:
        raise InputError(f"{path}: only some of its files have the columns sequence and position")
    first, has_sequences = files[0], chained.pop()
    if len(files) == 1 and "split" in first.others:
        rows, notes = split_by_column(rows, first.others["split"], path)
    if ignored := sorted(first.others.keys() - {"", "label", "split", "group", group_column, *COLUMNS * has_sequences}):
        notes += (f"These columns are not features: {some([repr(name) for name in ignored])}.",)
    if not has_sequences and len(rows["id"].unique()) < len(rows) and _rows_tie_by_chance(first.features):
        rows = rows.set_column(0, "id", pa.array(_numbered(rows["id"].to_pylist())))
    features = np.concatenate([file.features for file in files]) if files[1:] else first.features
    return Dataset(rows, None, features, first.columns, notes, has_sequences)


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
        if (part := PART_NAMES.get(file.stem.lower())) and file.suffix.lower() in SUFFIXES:
            if part in parts:
                raise InputError(f"{path} has both {parts[part].name} and {file.name}; keep one")
            parts[part] = file
    if "train" not in parts:
        raise InputError(f"{path} has no {' or '.join(f'train{suffix}' for suffix in SUFFIXES)}")
    return parts
