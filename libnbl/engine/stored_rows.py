"""A feature set that is too large for memory, read by row number as if it were an array."""

from typing import Any

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.blocks.spool import Spool
from libnbl.cache.features import Features


class StoredRows:
    """Reads `count` rows of `features`. Rows that will be read many times are first copied to this machine's disk.

    A study orders its rows by content, so neighbouring rows are scattered over the files that they came from.
    The copy has them in the study's order. It belongs to one process, and does not travel with this object.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, features: Features, count: int) -> None:
        self.features, self.shape = features, (count, features.width)
        self._spool: Spool | None = None
        self._is_copied = np.zeros(count, bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.features, len(self))

    def __len__(self) -> int:
        return self.shape[0]

    def prefetch(self, rows: Integers) -> None:
        """Copy those of these rows that are not copied yet, in one pass over their files."""
        if len(rows := rows[~self._is_copied[rows]]):
            spool = self._spool = self._spool or Spool(*self.shape)
            for places, block in self.features.blocks(rows):
                spool.write(rows[places], block)
            self._is_copied[rows] = True

    def __getitem__(self, index: Integers | slice) -> Floats:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        return self._spool[rows] if self._spool and self._is_copied[rows].all() else self.features.take(rows)
