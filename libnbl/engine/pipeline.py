"""Runs what is left of a plan. Each job is one coroutine: extract, list the work, share the features, run the work."""

import asyncio
import logging
import math
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from libnbl.cache.features import Features
from libnbl.cache.shelf import Damaged
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import Outcome
from libnbl.engine import copies
from libnbl.engine import extraction as bodies
from libnbl.engine.batching import LEAST_IMAGES, LEAST_IMAGES_ON_A_GPU, batches, gather, run_or_bisect, shards
from libnbl.engine.choice import check_memory
from libnbl.engine.executor import Allocation, Capacity, Executor, Handle, Task
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.int8_trial import Int8Trial
from libnbl.engine.narrowing import narrow
from libnbl.engine.plan import Job, Plan
from libnbl.engine.preflight import check_nodes
from libnbl.engine.progress import Progress
from libnbl.engine.sources import Extraction, for_workers
from libnbl.engine.splits import record_sides
from libnbl.engine.spreading import spread
from libnbl.engine.stored_rows import StoredRows
from libnbl.engine.work import Agenda, Cost, Work

_MOST_REPAIRS = 2
_SECONDS_BETWEEN_LOOKS = 0.2
_BEFORE_ALL_ELSE = -1
_log = logging.getLogger(__name__)

# Is told of the work that has just finished on a feature set.
Listener = Callable[[FeatureSet, Agenda, Sequence[Work]], None]


class Pipeline:
    def __init__(self, plan: Plan, executor: Executor, progress: Progress, listener: Listener) -> None:
        self.plan, self.executor, self.progress, self.listener = plan, executor, progress, listener
        self._shared_bytes = 0
        self._notes_said = 0
        self._memory_freed = asyncio.Condition()
        self._searching, self._search_queue = 0, asyncio.Lock()
        # The extractions that have yet to end their first pass. A shortlist's wait for the search, and are not here.
        jobs = (job for job in plan.jobs if job.dataset not in plan.shortlists_left)
        self._ahead_of_search = {job.extraction for job in jobs if job.extraction}
        self._is_split = {label: asyncio.Event() for label in plan.searches_left}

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
        widths = await self._check_networks(
            [job.extraction for job in self.plan.jobs if job.extraction and job.images_left]
        )
        capacity = await self._capacity()
        if capacity.node_memory:
            check_memory(self.plan, capacity.node_memory, widths)
        seconds = self.plan.seconds_left(capacity.slots(True), capacity.slots(False))
        self.progress.say(f"Estimated time: about {_duration(seconds)} {self.executor.describe(capacity)}")
        jobs = map(self._run_dataset, self.plan.datasets)
        await gather([*map(self._find_copies, self._is_split), *jobs, self._run_agenda(self.plan.general)])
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

    async def _find_copies(self, label: str) -> None:
        """Find a dataset's edited copies, and settle its split. Extraction goes on meanwhile."""
        search = self.plan.copy_searches[label]

        async def describe(rows: Any) -> None:
            await self._on_a_spare_core(lambda _: search.thumbnail_task(search.missing.take(rows)))
            self.progress.advance(copies.ACTIVITY, len(rows))

        slots = (await self.executor.capacity()).slots(False)
        for _ in range(1 + _MOST_REPAIRS):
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

    async def _check_networks(self, extractions: Sequence[Extraction]) -> dict[str, int]:
        """Try every network before using any at length, so that a bad one is refused early. Returns their widths."""
        widths = {}

        def sample(extraction: Extraction) -> bodies.Shard:
            # Most backbones see too few images in a shortlist's rounds to repay a conversion.
            is_rival = extraction.data.spec.label in self.plan.shortlists_left
            return replace(extraction.sample(), convert=False) if is_rival else extraction.sample()

        async def check(extraction: Extraction, stage: int) -> None:
            label = extraction.data.spec.label
            if extraction.awaits_trial:
                self.progress.say(f"Trying {extraction.spec.label} in int8 on {label}")
                trial = Int8Trial.of(self.plan.datasets[label], extraction.sample(), self.plan.metrics[label][0])
                extraction.follow(await self.executor.run(_network_task(extraction, Int8Trial.run, (trial,), stage)))
                self.progress.say(extraction.notes[-1])
            shard, was_settled = sample(extraction), extraction.is_settled
            arguments = (shard, extraction.precision, was_settled)
            found = await self.executor.run(_network_task(extraction, bodies.check_network, arguments, stage))
            extraction.precision, extraction.seconds_per_image = found.precision, found.seconds_per_image
            extraction.computes_in = found.precision if shard.convert and not was_settled else None
            extraction.decoder_cores = found.decoder_cores
            extraction.read_cache(extraction.data)
            widths[extraction.spec.label] = found.width // len(extraction.backbone.outputs)
            self._note(extraction, found.note)
            self.progress.say(
                f"{extraction.spec.label} on {label}: {found.width:,} features in "
                f"{found.precision}, {1 / found.seconds_per_image:,.1f} images/s per worker ({found.device})"
            )

        calls = [check(extraction, stage) for stage, extraction in enumerate(extractions)]
        if first := next((each for each in extractions if each.backbone.is_network and not each.awaits_trial), None):
            slots = min((await self.executor.capacity()).slots(True), len(first.missing) // LEAST_IMAGES)
            warm_up = _network_task(first, bodies.warm_up, (sample(first),), len(calls))
            calls += [self.executor.run(warm_up) for _ in range(slots - len(calls))]
        await gather(calls)
        return widths

    def _note(self, extraction: Extraction, clause: str) -> None:
        """Tell the user, once, how a network is run."""
        if clause and (note := f"{extraction.spec.label} {clause}.") not in extraction.notes:
            extraction.notes.append(note)
            self.progress.say(note)

    async def _run_dataset(self, label: str) -> None:
        async def extract(extractions: Sequence[Extraction]) -> None:
            await gather(self._extract_missing(each, stage) for stage, each in enumerate(extractions))

        if label in self.plan.shortlists_left:
            if label in self._is_split:  # The sample must have no test row.
                await self._is_split[label].wait()
            await narrow(self.plan, label, extract, self._run_agenda, self.progress)
        await gather(self._run_job(job, stage) for stage, job in enumerate(self.plan.jobs) if job.dataset == label)

    async def _run_job(self, job: Job, stage: int, repairs: int = 0) -> None:
        if job.extraction:
            await self._extract(job, job.extraction, stage)
            self._ahead_of_search.discard(job.extraction)
            if job.dataset in self._is_split:  # The settled split may keep pool rows that the provisional one dropped.
                await self._is_split[job.dataset].wait()
                job.extraction.read_cache(self.plan.datasets[job.dataset])
                await self._extract(job, job.extraction, stage)
        try:
            for feature_set, agenda in job.agendas:
                if agenda.unfinished():
                    with for_workers(feature_set, self.plan.folder.owner, is_local=self.executor.is_local) as readable:
                        async with self._shared(readable) as evaluation:
                            await self._run_agenda(agenda, readable, evaluation)
        except Damaged:  # Reading the damaged shard has removed it.
            if repairs == _MOST_REPAIRS or not job.extraction:
                raise
            job.extraction.read_cache(job.extraction.data)
            await self._run_job(job, stage, repairs + 1)

    async def _extract(self, job: Job, extraction: Extraction, stage: int) -> None:
        await self._extract_missing(extraction, stage)
        extraction.read_cache(self.plan.datasets[job.dataset])
        if job.images_left:  # They cannot be read.
            self.plan.prepare_dataset(job.dataset, extraction.data.survey)
            extraction.read_cache(self.plan.datasets[job.dataset])
        self.plan.list_work(job)

    async def _extract_missing(self, extraction: Extraction, stage: int) -> None:
        async def extract(rows: Any) -> None:
            # Taken and not sliced, since a slice would be pickled whole.
            arguments = (extraction.shard(extraction.missing.take(rows)), extraction.precision)
            await self.executor.run(_network_task(extraction, bodies.extract, arguments, stage))
            self.progress.advance("Extracting", len(rows))

        self.progress.expect("Extracting", len(extraction.missing))
        if not extraction.computes_in and (shard := extraction.sample()).convert:
            recheck = _network_task(
                extraction, bodies.recheck, (shard, extraction.precision, extraction.is_auto), stage
            )
            extraction.computes_in, note = await self.executor.run(recheck)
            self._note(extraction, note)
        capacity, is_network = await self._capacity(), extraction.backbone.is_network
        least = LEAST_IMAGES_ON_A_GPU if is_network and capacity.gpus else LEAST_IMAGES
        cut = shards(len(extraction.missing), extraction.seconds_per_image, capacity.slots(is_network), least)
        await gather(map(extract, cut))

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


def _network_task(extraction: Extraction, body: Callable[..., Any], arguments: tuple[Any, ...], stage: int) -> Task:
    backbone = extraction.backbone
    task = Task(body.__name__, body, arguments, stage, memory=backbone.memory, wants_gpu=backbone.is_network)
    return replace(task, overlaps=body is bodies.extract)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
