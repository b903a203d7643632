"""A team computes sums over blocks of rows. This has its interface, and the worker that is a team of one."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from libnbl.arrays import Floats, Integers, Tensor, on_host
from libnbl.blocks.spool import Spool

Call = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Cut:
    """Some rows of a team's matrix, cut into blocks at `edges`. A worker can rebuild any block from this alone.

    A block's rows go through the `steps` in turn, and it has its own part of each of the `columns`. With `make`, a
    worker builds the object `make(read, *columns)` for each block, in which `read()` gives the rows. It keeps that
    object, of about `state_bytes`, between calls if memory allows. `row_shape` has the width and type of those rows.
    """

    numbers: Integers
    steps: tuple[Call, ...]
    edges: Integers
    columns: tuple[Any, ...] = ()
    may_use_gpus: bool = True
    make: Call | None = None
    state_bytes: int = 0
    row_shape: tuple[int, Any] = (0, np.float32)
    key: int = field(default_factory=itertools.count().__next__)

    @property
    def count(self) -> int:
        return len(self.edges) - 1

    def span(self, block: int) -> slice:
        return slice(*self.edges[block : block + 2].tolist())

    def rows_of(self, block: int, source: Any) -> Floats:
        return through(self.steps, source[self.numbers[self.span(block)]])

    def columns_of(self, block: int) -> list[Any]:
        return [None if column is None else column[self.span(block)] for column in self.columns]


class Team(ABC):
    """Workers that can each read any row of one matrix."""

    @abstractmethod
    def total(self, cut: Cut, call: Call) -> Any:
        """Add up what `call` gives for each block. It gets the block's object, or else its rows and columns."""

    @abstractmethod
    def release(self, key: int) -> None:
        """Free what is kept of the blocks of the cut with this key."""

    @abstractmethod
    def close(self) -> None:
        """Free all that is kept. The team takes no more calls."""


@dataclass
class _Kept:
    """What a worker keeps of a block. `size` counts the bytes of memory that were set aside for it."""

    size: int
    keeps_state: bool
    place: tuple[Spool, int] | None
    read: Callable[[], Tensor] | None = None
    state: Any = None


class Worker(Team):
    """Computes on blocks of `source` with this many `threads`, and keeps up to `memory` bytes of them between calls.

    Rows that do not fit go to a temporary file, and objects that do not fit are rebuilt for every call. With
    `to_device`, kept blocks are moved by that function, and `memory` is the device's. A source that has
    `prefetch` is first told of all the rows that a call will read.
    """

    def __init__(self, source: Any, threads: int = 1, memory: float = math.inf, to_device: Call | None = None) -> None:
        self.source, self.threads, self.memory, self.to_device = source, threads, memory, to_device
        self._kept: dict[int, dict[int, _Kept]] = {}
        self._pool = ThreadPoolExecutor(threads)

    def total(self, cut: Cut, call: Call, blocks: Sequence[int] | None = None) -> Any:
        """Add up over these `blocks`, by default all, and forget the cut's others."""
        blocks = range(cut.count) if blocks is None else blocks
        unread = [block for block in blocks if block not in self._kept.get(cut.key, ())]
        if unread and hasattr(self.source, "prefetch"):
            self.source.prefetch(np.concatenate([cut.numbers[cut.span(block)] for block in unread]))
        move = self.to_device if cut.make and cut.may_use_gpus else None
        if cut.make:
            self._make_room(cut, blocks)
            call = _with_arrays(move, call) if move else call

        @np.errstate(over="ignore", invalid="ignore")  # Whoever asked checks that the total is finite.
        def total_of(share: Sequence[int]) -> Any:
            if cut.make:
                return added(call(self._state(cut, block, move or on_host)) for block in share)
            return added(call(cut.rows_of(block, self.source), *cut.columns_of(block)) for block in share)

        threads = 1 if move else min(self.threads, len(blocks))
        total = added(self._pool.map(total_of, [blocks[first::threads] for first in range(threads)]))
        return _with_arrays(on_host, total) if move else total

    def release(self, key: int) -> None:
        self._kept.pop(key, None)

    def close(self) -> None:
        self._kept.clear()
        self._pool.shutdown()

    def _make_room(self, cut: Cut, blocks: Sequence[int]) -> None:
        """Decide what to keep of each new block. Objects come first, since rows are quick to map from a file."""
        earlier = self._kept.get(cut.key, {})
        kept = self._kept[cut.key] = {block: earlier[block] for block in blocks if block in earlier}
        if not (new := [block for block in blocks if block not in kept]):
            return
        free = self.memory - sum(each.size for of_cut in list(self._kept.values()) for each in of_cut.values())
        rows, (width, dtype) = int(np.diff(cut.edges).max()), cut.row_shape
        size, spool = cut.state_bytes + rows * width * np.dtype(dtype).itemsize, None
        if len(new) * size > free:
            size, spool = cut.state_bytes, Spool(len(new) * rows, width, dtype)
        for place, block in enumerate(new):
            fits = (place + 1) * size <= free
            kept[block] = _Kept(size * fits, fits, (spool, place * rows) if spool else None)

    def _state(self, cut: Cut, block: int, move: Call) -> Any:
        assert cut.make
        kept = self._kept[cut.key][block]
        if kept.state is not None:
            return kept.state
        if not kept.read:
            rows = cut.rows_of(block, self.source)
            if kept.place:
                (spool, start), stop = kept.place, kept.place[1] + len(rows)
                spool.write(np.arange(start, stop), rows)
                kept.read = lambda: move(spool.window(start, stop))
            else:
                moved = move(rows)
                kept.read = lambda: moved
        state = _with_arrays(move, cut.make)(kept.read, *cut.columns_of(block))
        kept.state = state if kept.keeps_state else None
        return state


def through(steps: Iterable[Call], rows: Floats) -> Floats:
    return reduce(lambda result, step: step(result), steps, rows)


def added(results: Iterable[Any]) -> Any:
    """Add up the blocks' results. Plain tuples are added entry by entry."""

    def add(first: Any, second: Any) -> Any:
        return tuple(map(add, first, second)) if type(first) is tuple else first + second

    return reduce(add, results)


def _with_arrays(convert: Call, value: Any) -> Any:
    """Convert each array within tuples and the arguments of partial functions."""
    if isinstance(value, partial):
        return partial(value.func, *_with_arrays(convert, value.args), **value.keywords)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_with_arrays(convert, each) for each in value)
    return convert(value) if getattr(value, "ndim", 0) else value
