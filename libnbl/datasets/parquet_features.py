"""A Parquet file of features, of which only a column or a block of rows is in memory at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.arrays import Floats
from libnbl.datasets.columns import as_float32
from libnbl.datasets.matrix import Matrix, block_rows, is_small
from libnbl.datasets.roles import unique_names
from libnbl.datasets.stored_matrices import Unchanged
from libnbl.datasets.table_files import checked_size, explained
from libnbl.errors import InputError

_COLUMNS_READ_TOGETHER = 256


class ParquetColumns(Mapping[str, pa.ChunkedArray]):
    """A file's columns by their usual names, each read when it is asked for. `empty` has their types and no rows."""

    def __init__(self, path: Path) -> None:
        self._source, self._file = Unchanged(path), pq.ParquetFile(path, pre_buffer=False)
        self.count: int = self._file.metadata.num_rows
        if not self.count:
            raise InputError(f"{path} has no rows")
        checked_size(self._file, path)
        self.schema = self._file.schema_arrow
        names = unique_names(self.schema.names, path)
        self.empty = {name: pa.chunked_array([], kind) for name, kind in zip(names, self.schema.types, strict=True)}
        self._written, self._places = self.schema.names, {name: place for place, name in enumerate(names)}
        self._is_flat = [not pa.types.is_nested(storage(self.empty[name]).type) for name in names]
        self._last_read: dict[str, pa.ChunkedArray] = {}

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        written = self._written[place := self._places[name]]
        if written not in self._last_read:
            # A read has a cost for every column of the file, so short columns are read with those that follow.
            after = range(place + 1, min(place + _COLUMNS_READ_TOGETHER, len(self._written)))
            others = [each for each in after if self._is_flat[each] and is_small((self.count, each - place + 1))]
            with explained(self._source.path):
                table = self._file.read([self._written[each] for each in (place, *others)], use_threads=False)
            self._last_read = dict(zip(table.column_names, table.columns, strict=True))
            self._source.check()
        return self._last_read[written]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def lists(self, name: str) -> Matrix:
        """Give a column of lists as a matrix."""
        return _Lists(self._source, self._written[self._places[name]], self.count)


class _Lists(Matrix):
    def __init__(self, source: Unchanged, column: str, count: int) -> None:
        self.source, self.column = source, column
        self.shape = (count, pc.list_value_length(next(self._batches(1)))[0].as_py() or 0)

    def scan(self) -> Iterator[Floats]:
        start, width = 0, self.shape[1]
        with explained(self.source.path):
            for lists in self._batches(block_rows(width)):
                lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
                if len(uneven := np.flatnonzero(lengths != width)):
                    raise InputError(
                        f"{self.source.path}: data row {start + uneven[0] + 1} has {lengths[uneven[0]]} features, "
                        f"and row 1 has {width}"
                    )
                yield as_float32(pc.list_flatten(lists).to_numpy().reshape(len(lists), width))
                start += len(lists)

    def _batches(self, size: int) -> Iterator[pa.ChunkedArray]:
        # A buffered stream holds a page at a time, where the default holds a whole row group.
        with self.source() as stream, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(size, columns=[self.column], use_threads=False):
                yield storage(pa.chunked_array([batch[self.column]]))


def storage(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column of tensors as plain lists, and any other column as it is."""
    if isinstance(column.type, pa.BaseExtensionType):
        return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    return column
