"""Matrices whose values lie uncompressed in a file. They are read and not mapped, so that they take no memory."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from libnbl.arrays import Array, Floats, Integers
from libnbl.datasets.columns import as_float32
from libnbl.datasets.matrix import InMemory, Matrix, block_rows, in_blocks, is_small
from libnbl.errors import InputError
from libnbl.machine import scratch_folder

# NumPy lacks this type, which is the upper half of a float32.
BFLOAT16 = np.dtype([("upper_half", "<u2")])
# One read takes the rows on both sides of a gap of up to this many bytes, on a disk and in S3.
_GAP, _REMOTE_GAP = 1 << 13, 1 << 19
_LONGEST_READ = 1 << 22
_REMOTE_READS_AT_ONCE = 16

Opener = Callable[[], AbstractContextManager[pa.NativeFile]]


class Unchanged:
    """Opens a file when called, and refuses it if it has been written to since this object was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._stamp_now()

    def _stamp_now(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        if not self.path.exists() or self._stamp_now() != self._stamp:
            raise InputError(f"{self.path} changed while the study ran; run it again")

    @contextmanager
    def __call__(self) -> Iterator[pa.NativeFile]:
        self.check()
        with pa.OSFile(bytes(self.path)) as file:
            yield file
        self.check()


def as_numbers(content: Any, dtype: np.dtype[Any]) -> Array:
    values = np.frombuffer(content, dtype)
    return (values["upper_half"].astype("<u4") << 16).view("<f4") if dtype == BFLOAT16 else values


def read_exactly(file: pa.NativeFile, size: int, offset: int) -> bytes:
    content: bytes = file.read_at(size, offset)
    if len(content) < size:
        raise EOFError("it is cut short")
    return content


def read_rows(file: pa.NativeFile, offset: int, size: int, rows: Integers, *, is_remote: bool = False) -> Array:
    """Read the bytes of some sorted rows, each of `size` bytes, of those that lie one after another from `offset`."""
    starts, found = rows.astype(np.int64) * size, np.empty((len(rows), size), np.uint8)
    is_cut = (np.diff(starts) - size > (_REMOTE_GAP if is_remote else _GAP)) | (np.diff(starts // _LONGEST_READ) > 0)

    def read(span: tuple[int, int]) -> None:
        start, stop = span
        first, last = int(rows[start]), int(rows[stop - 1])
        content = np.frombuffer(read_exactly(file, (last - first + 1) * size, offset + first * size), np.uint8)
        found[start:stop] = content if first == last else content.reshape(-1, size)[rows[start:stop] - first]

    spans = pairwise([0, *(np.flatnonzero(is_cut) + 1).tolist(), len(rows)])
    with ThreadPoolExecutor(_REMOTE_READS_AT_ONCE) as readers:
        list(readers.map(read, spans) if is_remote else map(read, spans))
    return found


@dataclass(eq=False)
class _Uncompressed(Matrix):
    open: Opener
    shape: tuple[int, int]
    dtype: np.dtype[Any] = np.dtype("<f4")  # noqa: RUF009
    offset: int = 0


@dataclass(eq=False)
class RowMajor(_Uncompressed):
    """Rows that lie one after another, from `offset` on."""

    is_remote: bool = False

    @property
    def is_seekable(self) -> bool:
        return True

    def scan(self) -> Iterator[Floats]:
        (count, width), step = self.shape, block_rows(self.shape[1])
        size = width * self.dtype.itemsize
        with self.open() as file:
            for start in range(0, count, step):
                rows = min(step, count - start)
                content = read_exactly(file, rows * size, self.offset + start * size)
                yield as_float32(as_numbers(content, self.dtype).reshape(rows, width))

    def read(self, rows: Integers) -> Iterator[Floats]:
        width = self.shape[1]
        for block in in_blocks(rows, width):
            with self.open() as file:
                content = read_rows(file, self.offset, width * self.dtype.itemsize, block, is_remote=self.is_remote)
            yield as_float32(as_numbers(content, self.dtype).reshape(len(block), width))


class ColumnMajor(_Uncompressed):
    """Columns that lie one after another, as NumPy saves the values of a data frame."""

    def scan(self) -> Iterator[Floats]:
        (count, width), step = self.shape, block_rows(self.shape[1])
        with self.open() as file:
            for start in range(0, count, step):
                stop = min(start + step, count)
                yield as_float32(np.array([self._piece(file, column, start, stop) for column in range(width)]).T)

    def columns(self) -> Iterator[Floats]:
        with self.open() as file:
            yield from (as_float32(self._piece(file, column, 0, len(self))) for column in range(self.shape[1]))

    def _piece(self, file: pa.NativeFile, column: int, start: int, stop: int) -> Array:
        size = self.dtype.itemsize
        content = read_exactly(file, (stop - start) * size, self.offset + (column * len(self) + start) * size)
        return as_numbers(content, self.dtype)


def from_columns(pieces: Iterable[Floats], shape: tuple[int, int]) -> Matrix:
    """Make a matrix of float32 values that come column by column. A large one is kept in a nameless temporary file."""
    if is_small(shape) or not shape[1]:
        return InMemory(np.concatenate([np.empty(0, np.float32), *pieces], axis=None).reshape(shape[::-1]).T.copy())
    file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
    weakref.finalize(matrix := ColumnMajor(lambda: nullcontext(reader), shape), file.close)
    file.writelines(piece.data for piece in pieces)
    reader = pa.PythonFile(file, "r")
    return matrix
