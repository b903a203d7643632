"""Runs the rounds of a dataset's shortlist, with the pipeline's own ways to extract images and to run work."""

from collections.abc import Awaitable, Callable, Sequence

from libnbl.engine.plan import Plan
from libnbl.engine.progress import Progress
from libnbl.engine.sources import Extraction
from libnbl.engine.work import Agenda
from libnbl.errors import RunError

_MOST_SETBACKS = 2


async def narrow(
    plan: Plan,
    dataset: str,
    extract: Callable[[Sequence[Extraction]], Awaitable[None]],
    run: Callable[[Agenda], Awaitable[None]],
    progress: Progress,
) -> None:
    """Return once the plan has only the shortlist's jobs for this dataset, whose split must be settled."""
    shortlist, setbacks = plan.shortlists[dataset], 0
    said = list(shortlist.dropped)
    while True:
        plan.read_shortlist(dataset)
        for dropped in shortlist.dropped:
            if dropped not in said:
                said.append(dropped)
                progress.say(f"{dataset}: {dropped.describe()}")
        if not (current := shortlist.round):
            return
        if unseen := [each for each in current.extractions if len(each.missing)]:
            await extract(unseen)
            for each in unseen:
                each.read_cache(each.data)
            if not any(len(each.missing) for each in unseen):
                continue
            before = plan.datasets[dataset]
            plan.prepare_dataset(dataset, before.survey)  # It leaves out, or refuses, the unreadable images.
            cause = None if len(plan.datasets[dataset].rows) < len(before.rows) else "their features were not stored"
        else:
            await run(current.agenda)
            cause = next((each["failure"] for each in current.agenda.outcomes.values() if "failure" in each), None)
        # A damaged shard is removed when it is read, so another try extracts it again.
        if cause and (setbacks := setbacks + 1) > _MOST_SETBACKS:
            raise RunError(f"{dataset}: the backbones could not be compared on {current.size:,} images ({cause})")
