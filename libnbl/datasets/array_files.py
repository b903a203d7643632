"""Features in a NumPy, safetensors or HDF5 file. Nothing is unpickled, and shapes are checked before loading."""

import json
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np
import pyarrow as pa
import safetensors

from libnbl.arrays import Array, Floats, Integers
from libnbl.datasets.columns import as_float32, names_rows, usual_case
from libnbl.datasets.dataset import part_named_in
from libnbl.datasets.labels import label_text
from libnbl.datasets.limits import check_memory, check_shape
from libnbl.datasets.matrix import Matrix, block_rows
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.roles import named_columns
from libnbl.datasets.sequences import COLUMNS as SEQUENCE_COLUMNS
from libnbl.datasets.stored_matrices import (
    BFLOAT16,
    ColumnMajor,
    RowMajor,
    Unchanged,
    as_numbers,
    from_columns,
    read_exactly,
)
from libnbl.errors import InputError, first_line, some

_COLUMN_NAMES = {"labels": "label", "y": "label", "groups": "group"}
_LABEL_ARRAYS = ("y", "label", "labels")
_CELLS_AT_ONCE = 65_536
_MOST_BLOCKS_PER_CHUNK = 8
_TENSOR_TYPES: dict[str, Any] = {"BOOL": "?", "BF16": BFLOAT16} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True)
class _Stored:
    """An array in a file. `load` reads all of it, and `matrix` gives a way to read it in blocks."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    matrix: Callable[[], Matrix]


def read_arrays(file: Path, options: ReadOptions, is_training: bool) -> tuple[str, Matrix, dict[str, pa.ChunkedArray]]:
    """Return the name and values of the features, and every other array as a column, which is empty if of no use.

    `y` and `groups` become the columns `label` and `group`, unless a key names them.
    """
    named = named_columns(options)
    with ARRAY_FORMATS[file.suffix.lower()](file) as arrays:
        name = _matrix_name(arrays, options, file)
        parts = [key for key in arrays if part_named_in(key) and "dev" not in key and key not in (name, *named)]
        if parts and is_training:
            raise InputError(
                f"{file} has {some(parts)}; "
                f"save each part's X and y as train{file.suffix} and test{file.suffix} in a folder"
            )
        matrix = arrays.pop(name)
        if len(matrix.shape) != 2 or matrix.dtype.kind not in "fiub" or not matrix.shape[0]:
            raise InputError(
                f"{file}: {name} must be numbers, rows by features, such as {name}.astype(float); "
                f"it is {matrix.dtype} {matrix.shape}"
            )
        count, width = matrix.shape
        check_shape(count, width, file)
        labels = named_columns(options, ["label_column"]) or [key for key in _LABEL_ARRAYS if key in arrays][:1]
        roles = {"groups", "group", "split", "picked", *labels} if is_training else set()
        needed = {*SEQUENCE_COLUMNS, *named, *roles} - set(options.ignore_columns or ())
        loaded = []
        for key, array in arrays.items():
            has_tags = key in labels and len(array.shape) == 2 and array.shape[0] == count
            is_needed = key in needed or usual_case(key) in needed
            if (math.prod(array.shape) == count or has_tags) and not array.dtype.hasobject:
                loaded += [key] * (is_needed or names_rows(key))
            elif key in needed and array.dtype.hasobject:
                raise InputError(
                    f"{file}: {key} holds Python objects, which libnbl never unpickles; "
                    f"save it as text or numbers, with np.savez(..., {key}=np.asarray({key}, dtype=str))"
                )
            elif key in needed:
                raise InputError(
                    f"{file}: {key} must have one value per row of {name}; "
                    f"{name} is {matrix.shape} and {key} is {array.shape}"
                )
        sizes = (math.prod(arrays[key].shape) * arrays[key].dtype.itemsize for key in loaded)
        check_memory(sum(sizes), file)
        columns = {}
        for key in sorted(arrays, key=lambda key: (key in labels, key in _COLUMN_NAMES)):
            column = _as_column(arrays[key].load().reshape(count, -1)) if key in loaded else pa.nulls(count)
            columns[key if key in named else _COLUMN_NAMES.get(key, key)] = pa.chunked_array([column])
        return name, matrix.matrix(), columns


def _matrix_name(arrays: dict[str, _Stored], options: ReadOptions, file: Path) -> str:
    taken = (*_LABEL_ARRAYS, *named_columns(options))
    chosen = [name for name in (*(options.feature_columns or ()), "X") if name in arrays][:1]
    found = chosen or [name for name, array in arrays.items() if len(array.shape) == 2 and name not in taken]
    if len(found) != 1:
        raise InputError(
            f"{file} must hold arrays called X and y, or feature_columns must name the features; "
            f"it has {some(list(arrays)) or 'none'}"
        )
    return found[0]


def _as_column(values: Array) -> pa.Array:
    pieces = np.split(values.ravel(), range(_CELLS_AT_ONCE, values.size, _CELLS_AT_ONCE))
    cells = pa.concat_arrays(
        [
            pa.array([label_text(cell) for cell in piece.tolist()], pa.string())
            if piece.size and isinstance(piece[0], bytes)
            else pa.array(piece.tolist())
            for piece in pieces
        ]
    )
    return cells if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(cells, values.shape[1])


def _header(stream: IO[bytes]) -> tuple[Any, bool, np.dtype[Any]]:
    """Read the start of a `.npy` file: the shape, whether it is stored column by column, and the type."""
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(stream)


@contextmanager
def _open_npy(file: Path) -> Iterator[dict[str, _Stored]]:
    with file.open("rb") as stream:
        (shape, by_column, dtype), offset = _header(stream), stream.tell()
    matrix = partial(ColumnMajor if by_column else RowMajor, Unchanged(file), shape, dtype, offset)
    yield {"X": _Stored(shape, dtype, partial(np.load, file), matrix)}


class _Zipped(Matrix):
    """An array in an `.npz` file. A scan verifies its checksum, and single rows can be read unless it is compressed."""

    def __init__(self, source: Unchanged, name: str, shape: tuple[int, int], direct: Matrix | None) -> None:
        self.source, self.name, self.shape, self.direct = source, name, shape, direct

    @property
    def is_seekable(self) -> bool:
        return self.direct is not None

    def scan(self) -> Iterator[Floats]:
        (count, width), step = self.shape, block_rows(self.shape[1])
        with self.source() as file, ZipFile(file) as archive, archive.open(self.name) as stream:
            dtype = _header(stream)[2]
            for start in range(0, count, step):
                rows = min(step, count - start)
                yield as_float32(np.frombuffer(stream.read(rows * width * dtype.itemsize), dtype).reshape(rows, width))

    def read(self, rows: Integers) -> Iterator[Floats]:
        return super().read(rows) if self.direct is None else self.direct.read(rows)


@contextmanager
def _open_npz(file: Path) -> Iterator[dict[str, _Stored]]:
    def stored(member: ZipInfo) -> _Stored:
        with archive.open(member) as stream:
            (shape, by_column, dtype), start = _header(stream), stream.tell()

        def load() -> Array:
            with archive.open(member) as stream:
                return np.lib.format.read_array(stream, allow_pickle=False)

        def matrix() -> Matrix:
            if by_column:
                return from_columns(_Zipped(source, member.filename, shape[::-1], None).scan(), shape)
            with source() as content:  # A member's own header ends with the lengths of the two fields that follow it.
                start_of_file = 30 + sum(struct.unpack("<HH", read_exactly(content, 4, member.header_offset + 26)))
            direct = RowMajor(source, shape, dtype, member.header_offset + start_of_file + start)
            return _Zipped(source, member.filename, shape, direct if member.compress_type == ZIP_STORED else None)

        return _Stored(shape, dtype, load, matrix)

    source = Unchanged(file)
    with ZipFile(file) as archive:
        yield {each.filename[:-4]: stored(each) for each in archive.infolist() if each.filename.endswith(".npy")}


@contextmanager
def _open_safetensors(file: Path) -> Iterator[dict[str, _Stored]]:
    def stored(tensor: dict[str, Any]) -> _Stored:
        shape, dtype = tuple(tensor["shape"]), np.dtype(_TENSOR_TYPES.get(tensor["dtype"], "V"))
        start, stop = (8 + length + offset for offset in tensor["data_offsets"])

        def load() -> Array:
            return as_numbers(read_exactly(content, stop - start, start), dtype).reshape(shape)

        shown = np.dtype("<f4") if dtype == BFLOAT16 else dtype
        return _Stored(shape, shown, load, partial(RowMajor, source, shape, dtype, start))

    try:  # The library validates the header, but does not tell where a tensor lies.
        names = safetensors.safe_open(file, "numpy").keys()  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from error
    with (source := Unchanged(file))() as content:
        header = json.loads(content.read(length := int.from_bytes(content.read(8), "little")))
        yield {name: stored(header[name]) for name in sorted(names)}


@contextmanager
def _hdf5_root(file: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(file, "r", locking=False) as root:
            yield root
    except OSError as error:
        raise InputError(f"cannot read {file} as HDF5: {first_line(error)}") from error


class _Chunked(Matrix):
    """An HDF5 array that is stored in chunks, which may be compressed."""

    def __init__(self, source: Unchanged, name: str, shape: tuple[int, int]) -> None:
        self.source, self.name, self.shape = source, name, shape

    def scan(self) -> Iterator[Floats]:
        with self.source(), _hdf5_root(self.source.path) as root:
            array, size = root[self.name], block_rows(self.shape[1])
            # Whole chunks are read where memory allows, so that none is unpacked twice.
            most = max(1, _MOST_BLOCKS_PER_CHUNK * size * 4 // max(4, array.dtype.itemsize))
            chunk = min(array.chunks[0], most) if array.chunks else 1
            step = chunk * max(1, size // chunk)
            for start in range(0, len(self), step):
                values = array[start : start + step]
                yield from map(as_float32, np.split(values, range(size, len(values), size)))
                del values  # Never two in memory.


@contextmanager
def _open_hdf5(file: Path) -> Iterator[dict[str, _Stored]]:
    import h5py

    def stored(array: Any) -> _Stored:
        def matrix() -> Matrix:
            is_plain = array.id.get_storage_size() and array.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
            if is_plain and (offset := array.id.get_offset()) is not None:
                return RowMajor(source, array.shape, dtype, offset)
            return _Chunked(source, array.name, array.shape)

        dtype = np.dtype("S64") if h5py.check_string_dtype(array.dtype) else array.dtype
        return _Stored(array.shape or (), dtype, lambda: array[()], matrix)

    source = Unchanged(file)
    with _hdf5_root(file) as root:
        # Links and external storage lead to other files, which the user did not name.
        items = {name: root[name] for name in root if isinstance(root.get(name, getlink=True), h5py.HardLink)}
        yield {
            name: stored(item)
            for name, item in items.items()
            if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual
        }


ARRAY_FORMATS = {
    ".npz": _open_npz,
    ".npy": _open_npy,
    ".safetensors": _open_safetensors,
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
}
