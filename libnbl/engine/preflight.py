"""Before any work, every node shows that it can read the inputs and write the cache."""

import os
from collections.abc import Sequence

from libnbl.backbones import Backbone
from libnbl.cache.shelf import Shelf
from libnbl.engine.executor import Allocation, Executor, Task
from libnbl.engine.plan import Plan
from libnbl.errors import InputError, first_line
from libnbl.locations import locate

_FILES_TRIED_PER_DATASET = 20


async def check_nodes(plan: Plan, executor: Executor) -> None:
    unfinished = [job.extraction for job in plan.jobs if job.extraction and job.images_left]
    files = set()
    for rows in [each.missing for each in unfinished] + [each.missing for each in plan.searches_left.values()]:
        if "file" in rows.column_names:
            distinct = rows["file"].unique()
            files |= set(distinct[:: 1 + len(distinct) // _FILES_TRIED_PER_DATASET].to_pylist())
    backbones = list({extraction.backbone for extraction in unfinished})
    mark = plan.cache.leave_mark()
    try:
        arguments = (plan.cache, mark, sorted(map(os.fsdecode, files)), backbones)
        answers = await executor.on_every_node(Task("check_node", _check_node, arguments))
    finally:
        plan.cache.remove(mark)
    if faults := [f"node {node}: {fault}" for node, fault in answers if fault]:
        raise InputError("; ".join(faults))


def _check_node(
    cache: Shelf, mark: str, files: Sequence[str], backbones: Sequence[Backbone], _: Allocation
) -> str | None:
    try:
        # A node's own disk may have a folder of the same name, which it could write to all day.
        if not cache.has(mark):
            return f"it does not see the cache {cache}; put --cache on a shared disk or in S3"
        cache.remove(cache.leave_mark())
    except OSError as error:
        return f"it cannot write the cache {cache}: {first_line(error)}"
    try:
        for file in files:
            locate(file).open("rb").close()
        for backbone in backbones:
            backbone.on_this_node()
    except (OSError, InputError) as error:
        return f"it cannot read an input: {first_line(error)}"
    return None
