"""Runs a batch of work on a worker, with whatever the task was given: a team, threads or a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from libnbl.blocks.rows import BLOCK_VALUES
from libnbl.blocks.team import Team, Worker
from libnbl.cache.shelf import Damaged
from libnbl.curves.fitting import Outcome, failed
from libnbl.engine.executor import Allocation, Stranded
from libnbl.engine.work import Work
from libnbl.hashing import digest_values
from libnbl.solvers.logistic_objective import preconditioner_bytes
from libnbl.solvers.logistic_path import PLACEMENT

# A thread has a few copies of its block, and of a result that has a value for each class and feature.
_BYTES_PER_THREAD, _BYTES_PER_WEIGHT = 24 * BLOCK_VALUES, 16
_GPU_SHARE_KEPT = 0.8
# Work this long is faster in blocks even on one core, because a block's scores stay in the CPU's cache.
_LONG_SECONDS = 20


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
    is_faster_in_blocks = allocation.as_threads or (cost.seconds >= _LONG_SECONDS and not allocation.gpus)
    if not cost.blocks or (is_whole and not is_faster_in_blocks):
        return None
    return local_worker(evaluation, allocation._replace(memory=allocation.memory - cost.least_memory))


def local_worker(evaluation: Any, allocation: Allocation) -> Worker:
    """Build a worker for an evaluation's features, with as many threads as the cores and the memory allow."""
    features = evaluation.features
    width, classes = features.shape[1], len(evaluation.design.target.classes)
    per_thread = _BYTES_PER_THREAD + _BYTES_PER_WEIGHT * width * classes + 3 * preconditioner_bytes(width, classes)
    threads = max(1, min(allocation.cpus, allocation.memory // (2 * per_thread)))
    if allocation.gpus:
        from libnbl.backbones.gpu import find_gpu, on_gpu

        return Worker(features, threads, _GPU_SHARE_KEPT * find_gpu().fit_memory - per_thread, on_gpu)
    return Worker(features, threads, allocation.memory - threads * per_thread)
