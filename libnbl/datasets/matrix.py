"""A matrix of features that may be larger than memory, and is read a block of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from libnbl.arrays import Floats, Integers

# The values in one block, which take 16 MB. A matrix that is no larger is simply held in memory.
BLOCK_VALUES = 1 << 22
_MOST_BLOCK_ROWS = 65_536
_BLOCKS_PER_STRIP = 8


def block_rows(width: int) -> int:
    """Return how many rows of this width make a block."""
    return min(_MOST_BLOCK_ROWS, max(1, BLOCK_VALUES // max(1, width)))


def is_small(shape: tuple[int, int]) -> bool:
    return shape[0] * shape[1] <= BLOCK_VALUES


def in_blocks(rows: Integers, width: int) -> Iterator[Integers]:
    size = block_rows(width)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def placed(rows: Integers, blocks: Iterable[Floats]) -> Iterator[tuple[Integers, Floats]]:
    """Pair each block with the next of `rows`, as many as it holds."""
    start = 0
    for block in blocks:
        yield rows[start : (start := start + len(block))], block


def gathered(blocks: Iterable[tuple[Integers, Floats]], shape: tuple[int, int]) -> Floats:
    """Put blocks, each with its row numbers, into one array."""
    values = np.empty(shape, np.float32)
    for places, block in blocks:
        values[places] = block
    return values


class Matrix(ABC):
    """Rows of float32 features. `numpy.asarray` loads them all. Each block that is yielded is a new array."""

    shape: tuple[int, int]

    @property
    def is_seekable(self) -> bool:
        """Whether any process on this machine can read a few rows from a pickled copy, at the cost of those rows."""
        return False

    @abstractmethod
    def scan(self) -> Iterator[Floats]:
        """Yield all rows, in order."""

    def read(self, rows: Integers) -> Iterator[Floats]:
        """Yield the rows with these numbers, which must be sorted."""
        start = 0
        for block in self.scan() if len(rows) else ():
            first, last = np.searchsorted(rows, [start, start + len(block)])
            if last > first:
                yield block[rows[first:last] - start]
            start += len(block)

    def blocks(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        """Read any rows, in the order in which they are stored. Yields their places among `rows`, and their values."""
        order = np.argsort(rows, kind="stable")
        return placed(order, self.read(rows[order]))

    def take(self, rows: Integers) -> Floats:
        return gathered(self.blocks(rows), (len(rows), self.shape[1]))

    def columns(self) -> Iterator[Floats]:
        """Yield each column. Every few of them take a pass over all rows."""
        step = max(1, _BLOCKS_PER_STRIP * BLOCK_VALUES // len(self))
        for start in range(0, self.shape[1], step):
            strips = (block[:, start : start + step] for block in self.scan())
            yield from gathered(placed(np.arange(len(self)), strips), (len(self), min(step, self.shape[1] - start))).T

    def held_if_small(self) -> "Matrix":
        return InMemory(np.asarray(self)) if is_small(self.shape) else self

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: object = None) -> Floats:
        return gathered(placed(np.arange(len(self)), self.scan()), self.shape)


class InMemory(Matrix):
    def __init__(self, values: Floats) -> None:
        self.values, self.shape = values, (values.shape[0], values.shape[1])

    def scan(self) -> Iterator[Floats]:
        return self.read(np.arange(len(self)))

    def read(self, rows: Integers) -> Iterator[Floats]:
        return (self.values[block] for block in in_blocks(rows, self.shape[1]))

    def held_if_small(self) -> Matrix:
        return self


@dataclass(eq=False)
class Rearranged(Matrix):
    """Another matrix with the columns `zeroed` set to zero, and then with its columns in this `order`, if given."""

    matrix: Matrix
    zeroed: Sequence[int] = ()
    order: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self.shape = self.matrix.shape

    @property
    def is_seekable(self) -> bool:
        return self.matrix.is_seekable

    def scan(self) -> Iterator[Floats]:
        return map(self._rearranged, self.matrix.scan())

    def read(self, rows: Integers) -> Iterator[Floats]:
        return map(self._rearranged, self.matrix.read(rows))

    def _rearranged(self, block: Floats) -> Floats:
        block[:, list(self.zeroed)] = 0
        return block if self.order is None else block.take(self.order, axis=1)


class Stacked(Matrix):
    """The rows of several matrices of one width, one after another."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self.parts, self.shape = parts, (sum(map(len, parts)), parts[0].shape[1])

    @property
    def is_seekable(self) -> bool:
        return all(part.is_seekable for part in self.parts)

    def scan(self) -> Iterator[Floats]:
        return (block for part in self.parts for block in part.scan())

    def read(self, rows: Integers) -> Iterator[Floats]:
        starts = np.cumsum([0, *map(len, self.parts[:-1])])
        for part, start, own in zip(self.parts, starts, np.split(rows, np.searchsorted(rows, starts[1:])), strict=True):
            yield from part.read(own - start)
