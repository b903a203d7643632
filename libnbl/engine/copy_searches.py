"""Runs the searches for edited copies beside the extraction, and settles the splits that wait for them."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from libnbl.cache.shelf import Damaged
from libnbl.engine.batching import MOST_REPAIRS, gather, shards
from libnbl.engine.data import copies
from libnbl.engine.data.splits import record_sides
from libnbl.engine.executor import Executor, Task
from libnbl.engine.plan import Plan
from libnbl.engine.progress import Progress
from libnbl.engine.sources import Extraction

_SECONDS_BETWEEN_LOOKS = 0.2


class CopySearches:
    """Schedules the searches that a plan has left, on the cores that no GPU's decoders need."""

    def __init__(self, plan: Plan, executor: Executor, progress: Progress) -> None:
        self.plan, self.executor, self.progress = plan, executor, progress
        self._searching, self._search_queue = 0, asyncio.Lock()
        # These extractions go ahead of the searches. Those of a shortlist are left out, since they wait for a search.
        jobs = (job for job in plan.jobs if job.dataset not in plan.shortlists_left)
        self._ahead_of_search = {job.extraction for job in jobs if job.extraction}
        self._is_split = {label: asyncio.Event() for label in plan.searches_left}

    def stop_yielding_to(self, extraction: Extraction) -> None:
        """Let the searches have the cores of an extraction that has been through its images once."""
        self._ahead_of_search.discard(extraction)

    async def wait_for_split(self, label: str) -> bool:
        """Wait until a dataset's split is settled, and tell whether it was provisional when the run began."""
        return label in self._is_split and await self._is_split[label].wait()

    async def run(self, label: str) -> None:
        """Find a dataset's edited copies, and settle its split. Extraction goes on meanwhile."""
        search = self.plan.copy_searches[label]

        async def describe(rows: Any) -> None:
            await self._on_a_spare_core(lambda _: search.thumbnail_task(search.missing.take(rows)))
            self.progress.advance(copies.ACTIVITY, len(rows))

        slots = (await self.executor.capacity()).slots(False)
        for _ in range(1 + MOST_REPAIRS):
            self.progress.expect(copies.ACTIVITY, len(search.missing))
            await gather(map(describe, shards(len(search.missing), copies.SECONDS_PER_THUMBNAIL, slots)))
            with suppress(Damaged):  # Reading the damaged file has removed it.
                await self._on_a_spare_core(search.linking_task)
            search.read_cache()
            if search.links is not None:
                break
        else:
            raise Damaged(f"the thumbnails of {label} in {self.plan.cache} are damaged each time they are written")
        told = self.plan.datasets[label].notes
        self.plan.prepare_dataset(label, search.survey)
        record_sides(self.plan.folder, [self.plan.datasets[label]])
        for note in self.plan.datasets[label].notes:
            if note not in told:
                self.progress.say(f"{label}: {note}")
        self._is_split[label].set()

    async def _on_a_spare_core(self, make_task: Callable[[int], Task]) -> None:
        """Run a task of the search for copies, but not on a core that a GPU's decoders need.

        `make_task` is told how many cores of one node are to spare.
        """
        async with self._search_queue:
            while self._searching + 1 > (spare := await self._spare_cores()):
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self._searching += 1
        try:
            await self.executor.run(make_task(int(min(spare, (await self.executor.capacity()).node_cpus))))
        finally:
            self._searching -= 1

    async def _spare_cores(self) -> float:
        capacity = await self.executor.capacity()
        needs = [each.decoder_cores for each in self._ahead_of_search if each.images_left and each.backbone.is_network]
        return capacity.cpus - capacity.gpus * max(needs) if needs and capacity.gpus else math.inf
