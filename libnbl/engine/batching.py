"""Cuts images into shards and work into batches, so that each task is worth starting, and runs the tasks together."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from libnbl.curves.fitting import Outcome, failed
from libnbl.engine.executor import Executor, Handle, Task, WorkerLost
from libnbl.engine.running import run_batch
from libnbl.engine.work import Cost, Work

# A longer task loses more when it is killed, and a shorter one spends more of its time on starting and on its file.
_SECONDS_PER_SHARD = 15.0
_SECONDS_PER_BATCH = 2.0
# How often a damaged file is computed again before the run gives up.
MOST_REPAIRS = 2
LEAST_IMAGES, LEAST_IMAGES_ON_A_GPU, _MOST_IMAGES = 16, 256, 4096


def shards(images: int, seconds_per_image: float, slots: int, least: int = LEAST_IMAGES) -> Iterator[Any]:
    """Cut row numbers into shards, which shrink toward the end so that the workers finish together."""
    start = 0
    while start < images:
        share = max(least, (images - start) / (2 * slots))
        size = int(np.clip(min(_SECONDS_PER_SHARD / seconds_per_image, share), LEAST_IMAGES, _MOST_IMAGES))
        yield np.arange(start, min(start + size, images))
        start += size


def batches(work: Sequence[Work], costs: dict[str, Cost], slots: int) -> Iterator[list[Work]]:
    """Give long work a task of its own, and join short work of one kind into tasks that are worth starting."""
    target = min(_SECONDS_PER_BATCH, sum(cost.seconds for cost in costs.values()) / (4 * slots))
    for _, of_kind in groupby(work, lambda each: each.shelf):
        batch, total = [], 0.0
        for each in of_kind:
            if costs[each.key].seconds >= target or costs[each.key].cores > 1:
                yield [each]
                continue
            batch.append(each)
            if (total := total + costs[each.key].seconds) >= target:
                yield batch
                batch, total = [], 0.0
        if batch:
            yield batch


def task_for(batch: list[Work], shared: Handle | None, costs: dict[str, Cost]) -> Task:
    """Describe the task that runs a batch on the `shared` features. Only work that is alone in it can be spread."""
    first, memory = costs[batch[0].key], max(costs[work.key].memory for work in batch)
    if first.blocks and first.cores > 1:
        memory = first.blocks.kept_memory
    # Joined batches are all about as long, and in the order given they finish one curve after another.
    seconds = 0 if batch[1:] else first.seconds
    task = Task(batch[0].name, run_batch, (shared, batch), 0, seconds, memory, gpu_memory=first.gpu_memory)
    return replace(task, can_spread=bool(first.blocks and shared and not batch[1:]), workers=first.cores)


async def run_or_bisect(
    executor: Executor,
    shared: Handle | None,
    costs: dict[str, Cost],
    finish: Callable[[dict[str, Outcome]], None],
    batch: list[Work],
) -> None:
    """Run a batch, and halve it if its worker dies, so that one piece of work cannot take the others with it."""
    task = task_for(batch, shared, costs)
    try:
        finish(await executor.run(task))
    except WorkerLost as error:
        if not batch[1:]:
            finish({batch[0].key: failed(error)})
            return
        halves = (batch[: len(batch) // 2], batch[len(batch) // 2 :])
        await gather(run_or_bisect(executor, shared, costs, finish, half) for half in halves)


async def gather(calls: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run the calls together. The first error cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(call)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
