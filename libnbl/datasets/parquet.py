"""`parquet:PATH`: images in Parquet files, as the Hugging Face `datasets` library writes them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from libnbl.datasets.columns import usual_case
from libnbl.datasets.dataset import (
    Dataset,
    Part,
    check_row_count,
    is_clutter,
    make_rows,
    part_named_in,
    read_parts,
    split_by_column,
)
from libnbl.datasets.labels import column_labels, group_names, label_text
from libnbl.errors import InputError, first_line, some
from libnbl.files import FORMAT_KEY
from libnbl.hashing import digest_bytes

_LABEL_COLUMNS = ("label", "fine_label", "labels")
_BATCH_ROWS = 64


def open_parquet(path: Path, group_column: str | None) -> Dataset:
    if path.is_file():
        return open_parquet_parts({"train": [path]}, group_column)
    parts: dict[Part | None, list[Path]] = {}
    for file in sorted(path.rglob("*.parquet")):
        route = file.relative_to(path)
        if not any(map(is_clutter, route.parts)) and not _is_our_output(file):
            parts.setdefault(part_named_in(str(route)), []).append(file)
    if not parts:
        raise InputError(f"{path} holds no .parquet files")
    if None in parts and len(parts) > 1:
        raise InputError(f"cannot tell whether {parts[None][0]} is train or test; put that in its name")
    if not parts.keys() & {"train", None}:
        raise InputError(f"{path} has no training file; name it train.parquet or train-*.parquet")
    return open_parquet_parts({part or "train": files for part, files in parts.items()}, group_column)


def open_parquet_parts(parts: Mapping[Part, Sequence[Path]], group_column: str | None = None) -> Dataset:
    rows, notes = read_parts(
        parts, lambda files, part: pa.concat_tables(scan_parquet(file, part, group_column) for file in files)
    )
    check_row_count(len(rows), parts["train"][0].parent)
    if len(parts) == 1 and all(splits := [_columns(pq.ParquetFile(file), "split") for file in parts["train"]]):
        column = pa.concat_tables(map(pa.table, splits))["split"]
        rows, notes = split_by_column(rows, column, parts["train"][0])
    return Dataset(rows, read_images=read_embedded, notes=notes)


def read_embedded(rows: pa.Table) -> Iterator[bytes]:
    """Reads only the row groups that hold these rows, which must be in file order."""
    locations = zip(rows["file"].to_pylist(), rows["position"].to_pylist(), strict=True)
    for name, in_file in groupby(locations, key=lambda location: location[0]):
        wanted = np.array([position for _, position in in_file])
        with _open(Path(name)) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            starts = np.cumsum([0, *sizes])
            groups = np.searchsorted(starts, wanted, side="right") - 1
            for group in np.unique(groups):
                offsets = wanted[groups == group] - starts[group]
                for batch in _image_batches(file, Path(name), [group]):
                    here = offsets[offsets < len(batch)]
                    yield from (content or b"" for content in batch.take(here).to_pylist())
                    offsets = offsets[len(here) :] - len(batch)
                    if not len(offsets):
                        break


def _is_our_output(file: Path) -> bool:
    """A study's folder may lie among its data."""
    with suppress(pa.ArrowException, OSError):  # `scan_parquet` says what is wrong with it.
        return FORMAT_KEY in (pq.read_schema(file).metadata or {})
    return False


def _open(path: Path) -> pq.ParquetFile:
    # A buffered stream holds a page at a time, where the default holds a whole row group.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _columns(file: pq.ParquetFile, wanted: str) -> dict[str, pa.ChunkedArray]:
    """That one, if the file has it."""
    names = [name for name in file.schema_arrow.names if usual_case(name) == usual_case(wanted)]
    return {usual_case(name): file.read([name])[0] for name in names}


def scan_parquet(path: Path, part: Part, group_column: str | None = None) -> pa.Table:
    try:
        with _open(path) as file:
            check_row_count(file.metadata.num_rows, path)
            labels = _labels(file, path, part)
            groups = group_names(_columns(file, group_column or "group"), group_column, path)
            ids = []
            for batch in _image_batches(file, path, range(file.num_row_groups)):
                if batch.null_count == len(batch):
                    raise InputError(f"{path} holds the images' paths but not their bytes; use folder:PATH")
                ids += [digest_bytes(content or b"") for content in batch.to_pylist()]
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error
    names = [f"{path.name}:{position}" for position in range(len(ids))]
    return make_rows(
        ids, names, labels, part, groups, file=pa.repeat(str(path), len(ids)), position=np.arange(len(ids))
    )


def _image_batches(file: pq.ParquetFile, path: Path, groups: Sequence[int]) -> Iterator[pa.Array]:
    def is_bytes(kind: pa.DataType) -> bool:
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    columns = [
        field.name
        for field in file.schema_arrow
        if is_bytes(field.type) or (pa.types.is_struct(field.type) and "bytes" in field.type.names)
    ]
    if len(columns) > 1:
        columns = [name for name in columns if name.lower() in ("image", "img")]
    if len(columns) != 1:
        raise InputError(
            f"{path} needs one image column, or one called image, among {some(file.schema_arrow.names)}; "
            "for a table of features use features:PATH"
        )
    for batch in file.iter_batches(_BATCH_ROWS, row_groups=groups, columns=columns, use_threads=False):
        yield batch[0] if is_bytes(batch[0].type) else batch[0].field("bytes")


def _labels(file: pq.ParquetFile, path: Path, part: Part) -> list[str | None]:
    schema = file.schema_arrow
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {
        name: about["names"] for name, about in described.items() if isinstance(about, dict) and "names" in about
    }
    by_lower_name = {name.lower(): name for name in schema.names}
    candidates = [by_lower_name[name] for name in _LABEL_COLUMNS if name in by_lower_name][:1] or list(class_names)
    if part == "unlabelled" or (part != "train" and not candidates):
        return [None] * int(file.metadata.num_rows)
    if len(candidates) != 1:
        raise InputError(f"{path} needs a column called label; it has {some(schema.names)}")
    column = file.read(columns=candidates)[0]
    if candidates[0] not in class_names or not pa.types.is_integer(column.type):
        return column_labels(column, path)
    # Numbers become names because two files may number their classes differently. -1 is no label.
    names = [label_text(name) for name in class_names[candidates[0]]]
    # ImageNet has two classes called crane.
    names = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names)]
    numbers = column.to_pylist()
    if any(number is not None and number >= len(names) for number in numbers):
        raise InputError(f"{path} has a label beyond its {len(names)} class names")
    return [None if number is None or number < 0 else names[number] for number in numbers]
