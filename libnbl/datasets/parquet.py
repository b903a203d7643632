"""`parquet:PATH`: images in Parquet files, as the Hugging Face `datasets` library writes them."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.datasets.columns import ID_NAME
from libnbl.datasets.dataset import Dataset, Part, check_row_count, counted, make_rows, row_names
from libnbl.datasets.labels import check_class_count, label_text
from libnbl.datasets.options import COLUMN_KEYS, LABEL_KEYS, ReadOptions, refuse_other_keys
from libnbl.datasets.roles import (
    TableFile,
    find_label,
    keys_by_column,
    match_column,
    missing_label,
    named_columns,
    read_roles,
    unique_names,
)
from libnbl.datasets.scanning import Piece, scan
from libnbl.datasets.shards import find_shards
from libnbl.errors import InputError, first_line, some
from libnbl.locations import Location, S3Path, locate

_LABEL_COLUMNS = ("label", "fine_label", "labels")
_BATCH_ROWS = 64
# A piece is some row groups, which one thread or task hashes.
_BYTES_PER_PIECE, _ROWS_PER_PIECE = 1 << 26, 16_384
_SECONDS_PER_BYTE, _SECONDS_PER_IMAGE = 3e-9, 1e-5


def open_parquet(path: Location, options: ReadOptions) -> Dataset:
    refuse_other_keys(options, (*LABEL_KEYS, *COLUMN_KEYS, "image_column"), path, "a Parquet dataset of images")
    if path.is_file():
        return open_parquet_files({path: "train"}, options)
    if not path.is_dir():
        raise InputError(f"{path} does not exist")
    parts, notes = find_shards(path)
    dataset = open_parquet_files(parts, options)
    return replace(dataset, notes=dataset.notes + notes)


def open_parquet_files(parts: Mapping[Location, Part], options: ReadOptions) -> Dataset:
    """Read files whose parts are known. Labels are checked first, since digesting the images takes longest."""
    paths = sorted(parts, key=lambda path: parts[path] != "train")
    total, size, unused, pieces = 0, 0, set(), list[Piece]()
    for path in paths:
        with _open(path) as file:
            check_row_count(total := total + file.metadata.num_rows, path.parent if paths[1:] else path)
            names = unique_names(file.schema_arrow.names, path)
            if path == paths[0]:
                claimed = keys_by_column(names, options, path)
            unused |= set(names) - {_image_column(file, path, options.image_column)}
            pieces += [partial(images_in, path, options.image_column, groups) for groups in _in_pieces(file)]
            size += sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    files, declared = zip(*(_read_columns(path, parts[path], options) for path in paths), strict=True)
    roles = read_roles(files, claimed, options, "declared" if declared[0] else "cells")

    ids, plain = scan(pieces, _SECONDS_PER_BYTE * size + _SECONDS_PER_IMAGE * total)
    numbers = np.repeat(np.arange(len(files), dtype=np.int32), [table.count for table in files])
    rows = make_rows(
        ids,
        pa.concat_arrays([row_names(table.path.name, table.count) for table in files]),
        roles.labels,
        "train",
        roles.groups,
        roles.picked,
        plain=plain,
        file=pa.DictionaryArray.from_arrays(numbers, [str(table.path) for table in files]),
        position=np.concatenate([np.arange(table.count) for table in files]),
    )
    dataset = roles.dataset(rows, roles.parts)
    notes = counted("Columns that are not used", list(map(repr, sorted(unused - roles.columns))), most=20)
    read_images = partial(read_embedded, image_column=options.image_column)
    return replace(dataset, read_images=read_images, notes=dataset.notes + notes)


def _in_pieces(file: pq.ParquetFile) -> Iterator[range]:
    start, share = 0, 0.0
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        share += max(group.total_byte_size / _BYTES_PER_PIECE, group.num_rows / _ROWS_PER_PIECE)
        if share >= 1 or number + 1 == file.num_row_groups:
            yield range(start, number + 1)
            start, share = number + 1, 0.0


def images_in(path: Location, image_column: str | None = None, groups: range | None = None) -> Iterator[bytes]:
    """Yield the bytes of every image in a file, or in some of its row groups. A row without one gives no bytes."""
    with _open(path) as file:
        check_row_count(file.metadata.num_rows, path)
        column = _image_column(file, path, image_column)
        for batch in _image_batches(file, column, groups or range(file.num_row_groups)):
            if batch.null_count == len(batch):
                raise InputError(f"{path} holds the images' paths but not their bytes; use folder:PATH")
            yield from (content or b"" for content in batch.to_pylist())


def read_embedded(rows: pa.Table, image_column: str | None = None) -> Iterator[bytes]:
    """Yield the images of these rows, reading only the row groups that hold them."""
    locations = zip(rows["file"].to_pylist(), rows["position"].to_pylist(), strict=True)
    for name, in_file in groupby(locations, key=lambda location: location[0]):
        positions = np.array([position for _, position in in_file])
        with _open(locate(name)) as file:
            column = _image_column(file, locate(name), image_column)
            # A split column interleaves the parts, so the rows come as several passes through the file.
            for wanted in np.split(positions, np.flatnonzero(np.diff(positions) < 0) + 1):
                sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                starts = np.cumsum([0, *sizes])
                groups = np.searchsorted(starts, wanted, side="right") - 1
                for group in np.unique(groups):
                    offsets = wanted[groups == group] - starts[group]
                    for batch in _image_batches(file, column, [group]):
                        here = offsets[offsets < len(batch)]
                        yield from (content or b"" for content in batch.take(here).to_pylist())
                        offsets = offsets[len(here) :] - len(batch)
                        if not len(offsets):
                            break


@contextmanager
def _open(path: Location) -> Iterator[pq.ParquetFile]:
    try:
        # A buffered stream holds a page at a time, where the default holds a whole row group.
        source, size = (
            (path.open_for_arrow(), 1 << 23) if isinstance(path, S3Path) else (pa.OSFile(bytes(path)), 1 << 20)
        )
        with source, pq.ParquetFile(source, buffer_size=size, pre_buffer=False) as file:
            yield file
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error
    except OSError as error:  # Arrow raises this for a damaged page as for a lost connection, and names no file.
        raise OSError(f"cannot read {path}, which may be damaged or have changed: {first_line(error)}") from error


def _holds_images(kind: pa.DataType) -> bool:
    is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return bool(is_bytes or (pa.types.is_struct(kind) and "bytes" in kind.names))


def _image_column(file: pq.ParquetFile, path: Location, asked: str | None) -> str:
    columns: list[str] = [field.name for field in file.schema_arrow if _holds_images(field.type)]
    if asked:
        if not (found := match_column(columns, asked)):
            raise InputError(f"{path}: image_column names {asked}, which is not a column of image bytes")
        return found
    if not columns:
        raise InputError(
            f"{path} has no column of image bytes among {some(file.schema_arrow.names)}; "
            "for a table of features use features:PATH"
        )
    usual = [name for name in columns if len(columns) == 1 or name.lower() in ("image", "img")]
    if len(usual) != 1:
        raise InputError(f"{path} has the image columns {some(columns)}; choose one with --set image_column=NAME")
    return usual[0]


def _image_batches(file: pq.ParquetFile, column: str, groups: Sequence[int]) -> Iterator[pa.Array]:
    for batch in file.iter_batches(_BATCH_ROWS, row_groups=groups, columns=[column], use_threads=False):
        yield batch[0].field("bytes") if pa.types.is_struct(batch[0].type) else batch[0]


def _read_columns(path: Location, part: Part, options: ReadOptions) -> tuple[TableFile, bool]:
    """Read the columns that may give a label, a part or a group. Also tell whether the file declares its classes."""
    with _open(path) as file:
        schema = file.schema_arrow
        fields = dict(zip(unique_names(schema.names, path), schema, strict=True))
        declared = _declared_classes(schema, path)
        label = None if part == "unlabelled" else _label_column(fields, declared, options)
        if part == "train" and not label:
            raise missing_label(path, fields, options)
        wanted = {label, "split", "group", "picked", *(match_column(fields, name) for name in named_columns(options))}
        columns = {
            name: file.read([field.name])[0]
            for name, field in fields.items()
            if name in wanted or ID_NAME.fullmatch(name)
            if name == label or not _holds_images(field.type)
        }
        is_declared = False
        for name, column in columns.items():
            if fields[name].name in declared and pa.types.is_integer(column.type):
                columns[name] = _as_class_names(column, declared[fields[name].name], path)
                is_declared |= name == label
            elif fields[name].name in declared and pa.types.is_list(column.type):
                lists = column.combine_chunks()
                tags = _as_class_names(pa.chunked_array([lists.values]), declared[fields[name].name], path)
                lists = pa.ListArray.from_arrays(lists.offsets, tags.combine_chunks(), mask=lists.is_null())
                columns[name], is_declared = pa.chunked_array([lists]), is_declared or label in (name, (name,))
        return TableFile(path, part, file.metadata.num_rows, columns, label), is_declared


def _declared_classes(schema: pa.Schema, path: Location) -> dict[str, list[str]]:
    """Return the class names of each column of `ClassLabel`, or of lists of it."""
    try:
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        items = {name: about.get("feature", about) for name, about in described.items() if isinstance(about, dict)}
        return {name: list(about["names"]) for name, about in items.items() if "names" in about}
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{path} has damaged Hugging Face metadata: {first_line(error)}") from error


def _label_column(
    fields: Mapping[str, pa.Field], declared: Mapping[str, object], options: ReadOptions
) -> str | tuple[str, ...] | None:
    if options.label_column:
        return find_label(fields, options.label_column)
    taken = {"split", "group", "picked", *(match_column(fields, name) for name in named_columns(options))}
    free = [name for name in fields if name not in taken]
    usual = [found for name in _LABEL_COLUMNS if (found := match_column(free, name))]
    candidates = usual[:1] or [name for name in free if fields[name].name in declared]
    return candidates[0] if len(candidates) == 1 else None


def _as_class_names(numbers: pa.ChunkedArray, classes: list[str], path: Location) -> pa.ChunkedArray:
    """Replace numbers by names, because two files may number their classes differently. -1 is no label."""
    check_class_count(pc.count_distinct(numbers).as_py(), path, spellings=2)
    names = list(map(label_text, classes))
    uses = Counter(names)  # ImageNet has two classes called crane.
    names = [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]
    if (pc.max(numbers).as_py() or 0) >= len(names):
        raise InputError(f"{path} has a label beyond its {len(names)} class names")
    return pa.chunked_array([names], pa.string()).take(pc.if_else(pc.less(numbers, 0), None, numbers))
