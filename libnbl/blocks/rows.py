"""`Rows`, a matrix that is never whole, and the functions by which the same code computes on it and on an array.

An array counts as a single block, so for an array each of these functions is one direct call. What is passed as a
function may be sent to another machine: it should be a `partial` of small values, and get per-row values as `columns`.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from libnbl.arrays import Array, Floats, Integers, on_host
from libnbl.blocks.team import Call, Cut, Team, through

# An array, a tensor, `Rows`, or anything else that gives an array when it is indexed with row numbers.
Matrix = Any
BLOCK_VALUES = 1 << 22
_LEAST_BLOCK_ROWS = 256


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows `numbers` of `source`, after the `steps`. `team` computes on them, `block_rows` at a time.

    Indexing reads the chosen rows into an array. Use `subset` for rows that may be too many for that.
    """

    source: Matrix
    team: Team
    block_rows: int
    numbers: Integers
    steps: tuple[Call, ...] = ()
    may_use_gpus: bool = True

    @classmethod
    def of(cls, source: Matrix, team: Team, classes: int) -> "Rows":
        """Take all of `source`, in blocks whose features and whose scores for these classes are both small."""
        return cls(source, team, rows_per_block(source.shape[1], classes), np.arange(len(source)))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Floats:
        numbers = self.numbers[index]
        return through(self.steps, self.source[np.atleast_1d(numbers)])[() if numbers.ndim else 0]

    @cached_property
    def _first(self) -> Floats:
        return self[0]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._first)

    @property
    def dtype(self) -> Any:
        return self._first.dtype

    def cut(self, *columns: Any, **options: Any) -> Cut:
        count = -(-len(self) // self.block_rows)
        edges = len(self) * np.arange(count + 1) // count
        return Cut(self.numbers, self.steps, edges, columns, self.may_use_gpus, **options)


def rows_per_block(width: int, classes: int) -> int:
    return max(_LEAST_BLOCK_ROWS, BLOCK_VALUES // max(width, 2 * classes))


def subset(features: Matrix, rows: Integers) -> Matrix:
    """Take these rows: as `Rows` if the features are such and the rows are many, and otherwise as a new array."""
    if isinstance(features, Rows) and len(rows) > 2 * features.block_rows:
        return replace(features, numbers=features.numbers[rows])
    return features[rows]


def on_cpus(features: Matrix) -> Matrix:
    """Return the features so that every block of them is a NumPy array."""
    return replace(features, may_use_gpus=False) if isinstance(features, Rows) else on_host(features)


def mapped(features: Matrix, step: Call) -> Matrix:
    """Apply a function that treats each row on its own. For `Rows` that is put off until a block is read."""
    return replace(features, steps=(*features.steps, step)) if isinstance(features, Rows) else step(features)


def total(features: Matrix, call: Call, *columns: Any) -> Any:
    """Add up `call(block, *columns)` over the blocks. Each of the `columns` has an entry for every row, or is None."""
    return features.team.total(features.cut(*columns), call) if isinstance(features, Rows) else call(features, *columns)


def each_block(features: Matrix, call: Call, *columns: Any) -> list[Any]:
    """List `call(block, *columns)` for the blocks in order."""
    return _in_order(total(features, partial(_numbered, call), range(len(features)), *columns))


def each_class(features: Matrix, call: Call, codes: Integers) -> list[Any]:
    """List `call(rows, their codes)` for each class. Classes that are no larger than blocks are shared out whole."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    edges = np.append(0, np.cumsum(sizes))
    if not isinstance(features, Rows) or sizes.max() > 2 * features.block_rows:
        return [call(subset(features, rows), codes[rows]) for rows in np.split(order, edges[1:-1])]
    cut = Cut(features.numbers[order], features.steps, edges, (range(len(codes)), codes[order]))
    return _in_order(features.team.total(cut, partial(_numbered, call)))


def each_row(features: Matrix, call: Call, *columns: Any) -> Array:
    """Join what `call(block, *columns)` gives for each row of each block."""
    first, *others = each_block(features, call, *columns)
    return np.concatenate([first, *others]) if others else first


def _numbered(call: Call, block: Floats, places: range, *columns: Any) -> list[tuple[int, Any]]:
    return [(places.start, call(block, *columns))]


def _in_order(numbered: list[tuple[int, Any]]) -> list[Any]:
    return [result for _, result in sorted(numbered, key=lambda pair: pair[0])]


def hold(features: Matrix, make: Call, *columns: Any, values_per_row: int) -> Callable[[Call], Any]:
    """Build `make(read, *columns)` for each block, where `read()` gives the block's rows.

    Returns the function that adds up a call over those objects. Each may hold `values_per_row` numbers for each row.
    A team may drop an object and build it again at any time, so a call must not rely on an earlier one.
    """
    if not isinstance(features, Rows):
        state = make(lambda: features, *columns)
        return lambda call: call(state)
    size = features.block_rows * values_per_row * features.dtype.itemsize
    cut = features.cut(*columns, make=make, state_bytes=size, row_shape=(features.shape[1], features.dtype))
    over_blocks = partial(features.team.total, cut)
    weakref.finalize(over_blocks, features.team.release, cut.key)
    return over_blocks


@dataclass(frozen=True)
class Range:
    """The least and the greatest of some values. The sum of two ranges covers both, so blocks can be added up."""

    low: Any
    high: Any

    @classmethod
    def of_columns(cls, block: Floats) -> "Range":
        return cls(block.min(axis=0), block.max(axis=0))

    def __add__(self, other: "Range") -> "Range":
        return Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def column_means(features: Matrix) -> Floats:
    """Compute each column's mean in float64."""
    return np.asarray(total(features, partial(np.sum, axis=0, dtype=np.float64)) / len(features))


def mean_squared_length(features: Matrix) -> float:
    return float(total(features, lambda block: np.vecdot(block, block).sum(dtype=np.float64)) / len(features))
