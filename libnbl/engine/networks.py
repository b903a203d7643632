"""Hands the executor the tasks that run a network: first a check of each, and then its images, a shard at a time."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from libnbl.engine import extraction as bodies
from libnbl.engine.batching import LEAST_IMAGES, LEAST_IMAGES_ON_A_GPU, gather, shards
from libnbl.engine.executor import Capacity, Executor, Task
from libnbl.engine.int8_trial import Int8Trial
from libnbl.engine.plan import Plan
from libnbl.engine.progress import Progress
from libnbl.engine.sources import Extraction


class Networks:
    """Schedules the extractions of a plan. `look` gives the workers' capacity, and reports any GPU that is left out."""

    def __init__(
        self, plan: Plan, executor: Executor, progress: Progress, look: Callable[[], Awaitable[Capacity]]
    ) -> None:
        self.plan, self.executor, self.progress, self._capacity = plan, executor, progress, look

    async def check(self, extractions: Sequence[Extraction]) -> dict[str, int]:
        """Try every network before using any at length, so that a bad one is refused early. Returns their widths."""
        widths = {}

        def sample(extraction: Extraction) -> bodies.Shard:
            # Most backbones see too few images in a shortlist's rounds to repay a conversion.
            is_rival = extraction.data.spec.label in self.plan.shortlists_left
            return replace(extraction.sample(), convert=False) if is_rival else extraction.sample()

        async def check_one(extraction: Extraction, stage: int) -> None:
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

        calls = [check_one(extraction, stage) for stage, extraction in enumerate(extractions)]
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

    async def extract_missing(self, extraction: Extraction, stage: int) -> None:
        """Store the features of the images that the cache lacks. Tasks with a lower `stage` start first."""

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


def _network_task(extraction: Extraction, body: Callable[..., Any], arguments: tuple[Any, ...], stage: int) -> Task:
    backbone = extraction.backbone
    task = Task(body.__name__, body, arguments, stage, memory=backbone.memory, wants_gpu=backbone.is_network)
    return replace(task, overlaps=body is bodies.extract)
