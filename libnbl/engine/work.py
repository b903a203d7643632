"""A piece of work has a key, a cost and a way to run. The engine needs to know nothing else about it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from libnbl.blocks.rows import BLOCK_VALUES
from libnbl.blocks.team import Team, Worker
from libnbl.cache.shelf import Damaged, Shelf
from libnbl.config.study import Study
from libnbl.curves.fitting import Outcome, failed
from libnbl.engine.executor import Allocation, Stranded
from libnbl.hashing import digest_values
from libnbl.solvers.logistic_path import PLACEMENT

if TYPE_CHECKING:
    from libnbl.engine.feature_set import FeatureSet


# A thread has a few copies of its block, and of a result that has a value for each class and feature.
_BYTES_PER_THREAD, _BYTES_PER_WEIGHT = 24 * BLOCK_VALUES, 100
_GPU_SHARE_KEPT = 0.8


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


def run_batch(evaluation: Any, batch: Sequence[Work], allocation: Allocation) -> dict[str, Outcome]:
    """Run work of one kind, and store it as one file. A failure is not stored, so that the next run tries again."""
    outcomes = {}
    with threadpool_limits(allocation.cpus):
        for work in batch:
            try:
                with _placed(evaluation, work, allocation):
                    outcomes[work.key] = work.run(evaluation)
            except Exception as error:
                if allocation.gpus:  # Most likely it ran out of memory. The CPU has the last word.
                    raise Stranded(failed(error)["traceback"]) from None
                if evaluation and isinstance(error, Damaged):  # The pipeline extracts those features again.
                    raise
                outcomes[work.key] = failed(error)
    if finished := [{"key": key, **outcome} for key, outcome in outcomes.items() if "failure" not in outcome]:
        table = pa.Table.from_pylist(finished, pa.schema([pa.field("key", pa.string()), *batch[0].schema]))
        batch[0].shelf.add(digest_values(table["key"].to_pylist()), table)
    return outcomes


@contextmanager
def _placed(evaluation: Any, work: Work, allocation: Allocation) -> Iterator[None]:
    """Let the work use what the task was given: a team, threads for blocks of rows, or a GPU for the solver."""
    with ExitStack() as stack:
        if team := evaluation and _team_for(evaluation, work, allocation):
            stack.callback(team.close)
            stack.enter_context(threadpool_limits(1))
            stack.enter_context(evaluation.in_blocks(team))
        elif allocation.gpus:
            from libnbl.backbones.gpu import on_gpu_if_worthwhile

            stack.callback(PLACEMENT.reset, PLACEMENT.set(on_gpu_if_worthwhile))
        yield


def _team_for(evaluation: Any, work: Work, allocation: Allocation) -> Team | None:
    """Give the team that computes on the work's blocks of rows, or None if it is done on whole arrays."""
    if allocation.team:
        return allocation.team()
    cost = work.cost(evaluation.design, evaluation.features.shape[1])
    is_whole = isinstance(evaluation.features, np.ndarray) and cost.memory <= (allocation.memory or cost.memory)
    if not cost.blocks or (is_whole and not allocation.as_threads):
        return None
    return local_worker(evaluation, allocation._replace(memory=allocation.memory - cost.least_memory))


def local_worker(evaluation: Any, allocation: Allocation) -> Worker:
    """Build a worker for an evaluation's features, with as many threads as the cores and the memory allow."""
    features = evaluation.features
    per_thread = _BYTES_PER_THREAD + _BYTES_PER_WEIGHT * features.shape[1] * len(evaluation.design.target.classes)
    threads = max(1, min(allocation.cpus, allocation.memory // (2 * per_thread)))
    if allocation.gpus:
        from libnbl.backbones.gpu import find_gpu, on_gpu

        return Worker(features, threads, _GPU_SHARE_KEPT * find_gpu().fit_memory - per_thread, on_gpu)
    return Worker(features, threads, allocation.memory - threads * per_thread)
