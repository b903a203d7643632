"""Runs what is left of a plan. Each job is one coroutine: extract, list the work, share the features, run the work."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from libnbl.cache.features import Features
from libnbl.cache.shelf import Damaged
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import Outcome
from libnbl.engine import extraction as bodies
from libnbl.engine.batching import MOST_REPAIRS, batches, gather, run_or_bisect
from libnbl.engine.choice import check_memory
from libnbl.engine.copy_searches import CopySearches
from libnbl.engine.executor import Allocation, Capacity, Executor, Handle, Task
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.narrowing import narrow
from libnbl.engine.networks import Networks
from libnbl.engine.plan import Job, Plan
from libnbl.engine.preflight import check_nodes
from libnbl.engine.progress import Progress
from libnbl.engine.sources import Extraction, for_workers
from libnbl.engine.spreading import spread
from libnbl.engine.stored_rows import StoredRows
from libnbl.engine.work import Agenda, Cost, Work

_BEFORE_ALL_ELSE = -1
_log = logging.getLogger(__name__)

# A listener is called with the work that has just finished on a feature set.
Listener = Callable[[FeatureSet, Agenda, Sequence[Work]], None]


class Pipeline:
    """Runs the jobs of a plan on an executor, and records the outcomes in the plan's agendas."""

    def __init__(self, plan: Plan, executor: Executor, progress: Progress, listener: Listener) -> None:
        self.plan, self.executor, self.progress, self.listener = plan, executor, progress, listener
        self._shared_bytes = 0
        self._memory_freed = asyncio.Condition()
        self._notes_said = 0
        self._networks = Networks(plan, executor, progress, self._capacity)
        self._searches = CopySearches(plan, executor, progress)

    def run(self) -> None:
        """Run everything, in a thread of its own, since a notebook's thread already has an event loop."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(self._run())
        has_ended = threading.Event()

        def work() -> None:
            try:
                loop.run_until_complete(asyncio.wait([task]))
                loop.run_until_complete(loop.shutdown_default_executor())
            finally:
                has_ended.set()

        threading.Thread(target=work, daemon=True).start()
        try:
            has_ended.wait()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            has_ended.wait()
            loop.close()
            bodies.unload()
        task.result()

    async def _run(self) -> None:
        if self.plan.placement.gpus and self._has_work_for_gpus():
            await self._request_gpus()
        if not self.executor.is_local:
            await check_nodes(self.plan, self.executor)
        widths = await self._networks.check(
            [job.extraction for job in self.plan.jobs if job.extraction and job.images_left]
        )
        capacity = await self._capacity()
        if capacity.node_memory:
            check_memory(self.plan, capacity.node_memory, widths)
        seconds = self.plan.seconds_left(capacity.slots(True), capacity.slots(False))
        self.progress.say(f"Estimated time: about {_duration(seconds)} {self.executor.describe(capacity)}")
        jobs = map(self._run_dataset, self.plan.datasets)
        await gather([*map(self._searches.run, self.plan.searches_left), *jobs, self._run_agenda(self.plan.general)])
        await self._capacity()

    async def _capacity(self) -> Capacity:
        """Look at the workers, and name any GPU that has been left out since the last look."""
        capacity = await self.executor.capacity()
        for note in capacity.notes[self._notes_said :]:
            self.progress.say(note)
            self._notes_said += 1
        return capacity

    def _has_work_for_gpus(self) -> bool:
        return self.plan.has_images_for_a_network or any(
            work.cost(feature_set.data.design, feature_set.features.width).gpu_memory
            for feature_set, agenda in self.plan.agendas
            for work in agenda.to_run()
        )

    async def _request_gpus(self) -> None:
        if not self.executor.is_local and not (await self._capacity()).gpus:
            self.progress.say("Waiting up to 10 minutes for the cluster to start a GPU node")
        await self.executor.request_gpus()
        if not (await self._capacity()).gpus:
            self.progress.say("There is no GPU, so the study goes on with the CPUs")

    async def _run_dataset(self, label: str) -> None:
        async def extract(extractions: Sequence[Extraction]) -> None:
            await gather(self._networks.extract_missing(each, stage) for stage, each in enumerate(extractions))

        if label in self.plan.shortlists_left:
            await self._searches.wait_for_split(label)  # The sample must have no test row.
            await narrow(self.plan, label, extract, self._run_agenda, self.progress)
        await gather(self._run_job(job, stage) for stage, job in enumerate(self.plan.jobs) if job.dataset == label)

    async def _run_job(self, job: Job, stage: int, repairs: int = 0) -> None:
        """Extract a job's images and run its work. The tasks of a job with a lower `stage` start first."""
        if job.extraction:
            await self._extract(job, job.extraction, stage)
            self._searches.stop_yielding_to(job.extraction)
            # The settled split may keep pool rows that the provisional one dropped.
            if await self._searches.wait_for_split(job.dataset):
                job.extraction.read_cache(self.plan.datasets[job.dataset])
                await self._extract(job, job.extraction, stage)
        try:
            for feature_set, agenda in job.agendas:
                if agenda.unfinished():
                    with for_workers(feature_set, self.plan.folder.owner, is_local=self.executor.is_local) as readable:
                        async with self._shared(readable) as evaluation:
                            await self._run_agenda(agenda, readable, evaluation)
        except Damaged:  # Reading the damaged shard has removed it.
            if repairs == MOST_REPAIRS or not job.extraction:
                raise
            job.extraction.read_cache(job.extraction.data)
            await self._run_job(job, stage, repairs + 1)

    async def _extract(self, job: Job, extraction: Extraction, stage: int) -> None:
        """Extract the missing images, leave out or refuse the unreadable ones, and list the job's work."""
        await self._networks.extract_missing(extraction, stage)
        extraction.read_cache(self.plan.datasets[job.dataset])
        if job.images_left:  # Any image that is still missing cannot be read.
            self.plan.prepare_dataset(job.dataset, extraction.data.survey)
            extraction.read_cache(self.plan.datasets[job.dataset])
        self.plan.list_work(job)

    @asynccontextmanager
    async def _shared(self, feature_set: FeatureSet) -> AsyncIterator[Handle]:
        """Hold a feature set in the workers' shared memory. Sets enter only while they fit in half of it, or alone.

        One that is too large for it stays in its files.
        """
        design, capacity = feature_set.data.design, await self.executor.capacity()
        size, room = feature_set.size(), capacity.shared_memory // 2
        async with self._memory_freed:
            await self._memory_freed.wait_for(lambda: not self._shared_bytes or self._shared_bytes + size <= room)
            self._shared_bytes += size
        try:
            arguments = (feature_set.features, design, feature_set.uses_pool, is_whole := capacity.can_share(size))
            memory = 2 * size * is_whole
            task = Task("assemble", assemble, arguments, _BEFORE_ALL_ELSE, memory=memory, stays_remote=True)
            yield (handle := await self.executor.run(task))
            await self.executor.release(handle)
        finally:
            async with self._memory_freed:
                self._shared_bytes -= size
                self._memory_freed.notify_all()

    async def _run_agenda(
        self, agenda: Agenda, feature_set: FeatureSet | None = None, shared: Handle | None = None
    ) -> None:
        design, width = (feature_set.data.design, feature_set.features.width) if feature_set else (None, 0)
        costs = {work.key: work.cost(design, width) for work in agenda.to_run()}
        cells: dict[str, list[Work]] = {}
        for work in agenda.unfinished():
            cells.setdefault(work.key, []).append(work)
        for activity, steps in Counter(work.activity for work in agenda.unfinished() if work.activity).items():
            self.progress.expect(activity, steps)

        def finish(outcomes: dict[str, Outcome]) -> None:
            agenda.outcomes |= outcomes
            finished = [work for key in outcomes for work in cells[key]]
            for key, outcome in outcomes.items():
                if "failure" in outcome:
                    _log.debug("%s %s failed:\n%s", finished[0].name, cells[key][0].cell, outcome.get("traceback"))
            if finished[0].activity:
                self.progress.advance(finished[0].activity, len(finished))
            if feature_set:
                self.listener(feature_set, agenda, finished)

        capacity = await self.executor.capacity()
        for stage in agenda.stages():
            of_stage = {work.key: costs[work.key] for work in stage}
            if feature_set:
                of_stage = spread(of_stage, capacity, self._seconds_beside(feature_set, of_stage, capacity))
            run = partial(run_or_bisect, self.executor, shared, of_stage, finish)
            await gather(map(run, batches(stage, of_stage, capacity.slots(False))))

    def _seconds_beside(self, feature_set: FeatureSet, costs: dict[str, Cost], capacity: Capacity) -> float:
        """Estimate the work that can run beside this set's: that of the other sets that share the memory with it."""
        others = sum(bool(agenda.unfinished()) for _, agenda in self.plan.agendas) - 1
        beside = min(others, capacity.shared_memory // 2 // max(1, feature_set.size()) - 1)
        return max(0, beside) * sum(cost.seconds for cost in costs.values())


def assemble(features: Features, design: Design, with_pool: bool, is_whole: bool, allocation: Allocation) -> Evaluation:
    """Build what all of a feature set's work reads, the pool's graph included. A node holds one copy."""
    with threadpool_limits(allocation.cpus):
        rows = features.take(np.arange(design.row_count)) if is_whole else StoredRows(features, design.row_count)
        return Evaluation(design, rows, with_pool=with_pool)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
