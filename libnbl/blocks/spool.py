"""A matrix in a temporary file, of which only the rows in use take memory."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.machine import scratch_folder

_WINDOW_BYTES = 1 << 24
# Linux can map all of a window's pages in one call, which is quicker than a fault for each.
_WHOLE: dict[str, Any] = (
    {"flags": mmap.MAP_SHARED | mmap.MAP_POPULATE, "prot": mmap.PROT_READ}
    if hasattr(mmap, "MAP_POPULATE")
    else {"access": mmap.ACCESS_READ}
)


class Spool:
    """Raw rows on this machine's disk. Indexing it with row numbers or a slice reads them, as it would from an array.

    The file has no name, so the system removes it when the process ends, even after a crash.
    """

    def __init__(self, count: int, width: int, dtype: Any = np.float32) -> None:
        self.shape, self.dtype = (count, width), np.dtype(dtype)
        self._row_bytes = width * self.dtype.itemsize
        self._file, self._lock = tempfile.TemporaryFile(dir=scratch_folder()), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @classmethod
    def of(cls, count: int, width: int, blocks: Iterable[tuple[Integers, Floats]]) -> "Spool":
        """Store float32 blocks, each of which comes with the numbers of its rows."""
        spool = cls(count, width)
        for numbers, block in blocks:
            spool.write(numbers, block)
        return spool

    def __len__(self) -> int:
        return self.shape[0]

    def write(self, numbers: Integers, block: Floats) -> None:
        """Store the rows of `block` under these numbers."""
        block = np.ascontiguousarray(block, self.dtype)
        starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
        with self._lock:
            try:
                for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=False):
                    self._file.seek(int(numbers[start]) * self._row_bytes)
                    self._file.write(block[start:stop].data)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot keep features that exceed the memory in {scratch_folder()}: {error.strerror}; "
                    "set TMPDIR to a folder on a larger disk"
                ) from error

    def window(self, start: int, stop: int, *, is_all_used: bool = True) -> Floats:
        """Map these rows for reading. They count as the process's memory until the array is dropped."""
        skipped = start * self._row_bytes % mmap.ALLOCATIONGRANULARITY
        options = _WHOLE if is_all_used else {"access": mmap.ACCESS_READ}
        size, offset = skipped + (stop - start) * self._row_bytes, start * self._row_bytes - skipped
        mapped = mmap.mmap(self._file.fileno(), size, offset=offset, **options)
        return np.frombuffer(mapped, self.dtype, offset=skipped).reshape(stop - start, -1)

    def __getitem__(self, rows: Integers | slice) -> Floats:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        if not len(numbers):
            return np.empty((0, self.shape[1]), self.dtype)
        if (np.diff(numbers) < 0).any():
            distinct, places = np.unique(numbers, return_inverse=True)
            return self[distinct][places]
        taken, done = np.empty((len(numbers), self.shape[1]), self.dtype), 0
        while done < len(numbers):
            first = int(numbers[done])
            end = int(numbers.searchsorted(first + _WINDOW_BYTES // self._row_bytes, "right"))
            stop = int(numbers[end - 1]) + 1
            window = self.window(first, stop, is_all_used=2 * (end - done) > stop - first)
            np.take(window, numbers[done:end] - first, axis=0, out=taken[done:end], mode="clip")
            done = end
        return taken
