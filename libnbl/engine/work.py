"""A piece of work has a key, a cost and a way to run. The engine needs to know nothing else about it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import pyarrow as pa

from libnbl.cache.shelf import Shelf
from libnbl.config.study import Study
from libnbl.curves.fitting import Outcome

if TYPE_CHECKING:
    from libnbl.engine.feature_set import FeatureSet


class BlockCost(NamedTuple):
    """What work needs when it is done in blocks of rows.

    `serial_seconds` is the part of its time that only the leader can do, and `bytes_per_member` what passes between
    the leader and each member. The team would like to keep `kept_memory` bytes between passes, but needs none.
    """

    serial_seconds: float
    bytes_per_member: float
    kept_memory: int = 0


class Cost(NamedTuple):
    """Rough needs on one core, by which work is ordered and batched. `gpu_memory` is 0 if a GPU is no help.

    `blocks` is None if the work cannot be done in blocks of rows. It cannot be done at all in less than
    `least_memory`. `cores` is how many the planner has given it.
    """

    seconds: float
    memory: int = 0
    gpu_memory: int = 0
    least_memory: int = 0
    blocks: BlockCost | None = None
    cores: int = 1

    def times(self, count: float) -> "Cost":
        """Give the cost of doing this several times, one after another."""
        blocks = self.blocks and self.blocks._replace(
            serial_seconds=count * self.blocks.serial_seconds, bytes_per_member=count * self.blocks.bytes_per_member
        )
        return self._replace(seconds=count * self.seconds, blocks=blocks)


@dataclass(frozen=True)
class Work(ABC):
    """Something to compute once. Its outcome is stored on `shelf` under `key`, which covers all that decides it.

    `cell` has the columns that identify it in the output tables. A new kind of work is a subclass that overrides
    `for_features` or `for_study`, and that `libnbl.api` hands to the engine.
    """

    key: str
    shelf: Shelf
    cell: dict[str, Any]

    # The name of its Ray tasks, and of its progress bar if it has one.
    name: ClassVar[str]
    activity: ClassVar[str] = ""
    # On a feature set, work starts once all work of an earlier stage has finished.
    stage: ClassVar[int] = 0
    # The columns of a stored outcome, and of each output table that it adds rows to.
    schema: ClassVar[pa.Schema]
    tables: ClassVar[dict[str, pa.Schema]] = {}

    @classmethod
    def for_features(cls, feature_set: "FeatureSet") -> Iterable["Work"]:
        """List the work of this kind on one feature set. It will be run on that set's `Evaluation`."""
        return ()

    @classmethod
    def for_study(cls, study: Study, cache: Shelf) -> Iterable["Work"]:
        """List the work of this kind that needs no features. It will be run on None."""
        return ()

    @classmethod
    def describe(cls, study: Study) -> dict[str, Any]:
        """Give any entries that this kind adds to `study.json`."""
        return {}

    def after(self, outcomes: Mapping[str, Outcome]) -> "Work":
        """Return this work with whatever it needs of the earlier stages' outcomes, which are given by key."""
        return self

    @abstractmethod
    def cost(self, design: Any, width: int) -> Cost:
        """Estimate the cost under this `Design`, on this many features."""

    @abstractmethod
    def run(self, evaluation: Any) -> Outcome: ...

    def rows(self, table: str, outcome: Outcome) -> Iterable[dict[str, Any]]:
        """Give this work's rows of one of its output tables."""
        return [self.cell | outcome]


class Agenda:
    """Some work, and the `outcomes` of as much of it as is finished, by key. Work that shares a key is done once."""

    def __init__(self, work: Iterable[Work]) -> None:
        self.work = list(work)
        keys = {each.key for each in self.work}
        stored = (row for shelf in {each.shelf for each in self.work} for row in shelf.rows())
        self.outcomes: dict[str, Outcome] = {row["key"]: row for row in stored if row["key"] in keys}

    def unfinished(self) -> list[Work]:
        return [each for each in self.work if each.key not in self.outcomes]

    def to_run(self) -> list[Work]:
        return list({each.key: each for each in self.unfinished()}.values())

    def stages(self) -> Iterator[list[Work]]:
        """Yield the work to run, a stage at a time. Each must have its outcomes before the next is asked for."""
        left = self.to_run()
        for stage in sorted({each.stage for each in left}):
            yield [each.after(self.outcomes) for each in left if each.stage == stage]

    def rows(self, table: str) -> Iterator[dict[str, Any]]:
        for each in self.work:
            if table in each.tables:
                yield from each.rows(table, self.outcomes[each.key])
