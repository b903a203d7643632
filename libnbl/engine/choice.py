"""Chooses where a plan's tasks run, and refuses work that no worker has the memory for."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext

import psutil

from libnbl.engine import memory
from libnbl.engine.executor import Executor, InProcess
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.on_ray.driver import connect_in_child
from libnbl.engine.on_ray.executor import RayExecutor, connect, host_is_connected
from libnbl.engine.on_ray.settings import OWNS_PROCESS
from libnbl.engine.plan import USUAL_WIDTH, Plan
from libnbl.engine.work import Cost, Work
from libnbl.errors import InputError
from libnbl.machine import usable_cores

_SECONDS_TO_START_RAY = 10
# Resident bytes of Ray's own processes, and for each core of an idle worker beside a busy one.
_RAY_MEMORY, _MEMORY_PER_CORE = 1_500_000_000, 1_000_000_000
# Ray sets 30% of the memory aside for shared objects.
_SHARED_SHARE = 0.25
_ENOUGH_WORKERS = 4


def executor_for(plan: Plan) -> AbstractContextManager[Executor]:
    """Use the cluster that is named or already connected. Start a private Ray only if the study would gain from it.

    Where the memory is too tight for Ray's processes, the cores work as threads of this one.
    """
    address, gpus, cap = plan.placement.address, plan.placement.gpus, plan.placement.memory
    if not address and host_is_connected():
        return closing(RayExecutor(gpus, is_local=False))
    cpus = None
    if not is_on_a_cluster(plan):
        most = memory.ceiling(cap)
        wants_cores = bool(address) or plan.seconds_left() * (1 - 1 / usable_cores()) >= _SECONDS_TO_START_RAY
        if not wants_cores or not (cpus := _cores_for_ray(plan, memory.room_under(most))):
            on_gpu, threads = plan.has_images_for_a_network and gpus != 0, usable_cores() if wants_cores else 1
            return nullcontext(InProcess(on_gpu=on_gpu, memory=most, threads=threads))
    in_this_process = OWNS_PROCESS.get() and not host_is_connected()
    return (connect if in_this_process else connect_in_child)(address, gpus, cpus if cap else None)


def is_on_a_cluster(plan: Plan) -> bool:
    return plan.placement.address != "local" and bool(plan.placement.address or host_is_connected())


def _cores_for_ray(plan: Plan, room: int) -> int:
    """Count the cores that a private Ray may use within this much memory, or return 0 if threads would do better."""
    if (memory.address_limit() or float("inf")) < psutil.virtual_memory().total:  # Ray reserves far more than it uses.
        return 0
    sizes = [each.size(USUAL_WIDTH) for each, agenda in plan.agendas if agenda.unfinished()]
    if not plan.placement.memory:
        return usable_cores() if plan.placement.address or max(sizes, default=0) <= _SHARED_SHARE * room else 0
    # Shared features count toward the resident size of every process that reads them.
    tasks = [cost.memory for _, _, cost in _costs(plan, {}, USUAL_WIDTH)] + list(_network_memory(plan).values())
    per_core = _MEMORY_PER_CORE + sum(sizes) + max([*tasks, *sizes], default=0)
    cores = min(usable_cores(), (room - _RAY_MEMORY - sum(sizes)) // per_core)
    return cores if cores >= min(usable_cores(), _ENOUGH_WORKERS) else 0


def _network_memory(plan: Plan) -> dict[str, int]:
    left = (job.extraction for job in plan.jobs if job.extraction and job.images_left)
    return {extraction.spec.label: extraction.backbone.memory for extraction in left}


def _costs(plan: Plan, widths: Mapping[str, int], otherwise: int) -> Iterator[tuple[FeatureSet, Work, Cost]]:
    for job in plan.jobs:
        for feature_set, agenda in job.agendas:
            width = feature_set.features.width or widths.get(job.extraction.spec.label if job.extraction else "")
            for work in agenda.to_run():
                yield feature_set, work, work.cost(feature_set.data.design, width or otherwise)


def check_cap(plan: Plan) -> None:
    """Refuse what a local run's `--memory` rules out, as far as the features' widths are known."""
    if plan.placement.memory and not is_on_a_cluster(plan):
        check_memory(plan, memory.room_under(memory.ceiling(plan.placement.memory)), {})


def check_memory(plan: Plan, room: int, widths: Mapping[str, int]) -> None:
    """Refuse a plan with work that cannot be done in `room` bytes. `widths` has those of features yet to be stored."""
    is_capped = plan.placement.memory and not is_on_a_cluster(plan)
    needs = [(size, f"the backbone {label}", "") for label, size in _network_memory(plan).items() if is_capped]
    for feature_set, work, cost in _costs(plan, widths, 1):
        # A classifier may keep or convert its rows. A cap is a promise, so there two more copies are allowed for.
        if (needed := cost.least_memory * (2 if is_capped and not cost.blocks else 1)) > room:
            what = f"the head {work.cell['head']}" if "head" in work.cell else f"the task {work.name}"
            why = "" if cost.blocks else " cannot work in blocks of rows, so it"
            instead = "" if cost.blocks else ", or use nb, lr, lr-cv, lda or auto"
            needs.append((needed, f"{feature_set.data.spec.label}: {what}{why}", instead))
    needed, what, instead = max(needs, key=lambda need: need[0], default=(0, "", ""))
    if needed > room:
        there_is = f"{'--memory leaves' if is_capped else 'a worker has'} {memory.in_words(room)} for it"
        fix = f"raise --memory to {memory.cap_for(needed)}" if is_capped else "use a machine with more memory"
        raise InputError(f"{what} needs about {memory.in_words(max(needed, 1e6))}, and {there_is}; {fix}{instead}")
