"""Where tasks run. The scheduling is written once, and each kind of executor only starts a task and waits for it."""

import asyncio
import heapq
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from libnbl.blocks.team import Team
from libnbl.engine.memory import ceiling, room_under
from libnbl.errors import RunError
from libnbl.machine import usable_cores

# One task running and one waiting per slot: no worker idles, and a node that joins finds work unassigned.
TASKS_PER_SLOT = 2
_MEMORY_STEP = 1 << 28
_log = logging.getLogger(__name__)


class WorkerLost(RunError):
    """A task's process or node died on every attempt."""


class Stranded(Exception):
    """A started task cannot have what it was promised, or its GPU has failed it, so it must queue again."""


class Allocation(NamedTuple):
    """What one task is given: cores, GPUs and bytes of memory.

    A task whose cores or GPUs are in other processes has a `team`, which it calls once to gather them. With
    `as_threads`, work that can be done in blocks should be, so that all the cores take part.
    """

    cpus: int = 1
    gpus: int = 0
    memory: int = 0
    team: Callable[[], Team] | None = None
    as_threads: bool = False


class Handle(NamedTuple):
    """Stands for a result that stays on the workers. As an argument of a later task, it becomes that result."""

    number: int


@dataclass(frozen=True)
class Task:
    """A call of `body(*arguments, allocation)`, with an estimate of its `seconds` and `memory`.

    Tasks start in the order of their `stage`, and within one stage the longest first. One that `wants_gpu` waits for
    a GPU if there are any, and shares it with another if both have `overlaps` set. One with `gpu_memory` takes an
    idle GPU that has as many bytes, but does not wait for one. With `stays_remote` the result is a `Handle`.

    A task that `can_spread` is ready to lead a team on the features in its first argument. It then gets several idle
    GPUs if one is too small, and otherwise its number of `workers` in cores.
    """

    name: str
    body: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    stage: int = 0
    seconds: float = 0.0
    memory: int = 0
    wants_gpu: bool = False
    overlaps: bool = False
    gpu_memory: int = 0
    stays_remote: bool = False
    can_spread: bool = False
    workers: int = 1


@dataclass(frozen=True)
class Capacity:
    """The workers' resources. `node_memory` and `node_cpus` are those of the node with the most memory.

    `gpu_memory` is what a fit may take on any GPU that has been tried, and `notes` names the GPUs that are left out.
    The cores of every node can be shared out in groups of `member_cpus`, and each has `memory_per_cpu` bytes or more.
    """

    cpus: int
    gpus: int = 0
    node_memory: int = 0
    node_cpus: int = 1
    shared_memory: int = 0
    gpu_memory: float = math.inf
    notes: tuple[str, ...] = ()
    member_cpus: int = 1
    memory_per_cpu: int = 0

    def slots(self, wants_gpu: bool) -> int:
        """Count the tasks of this kind that can run at once."""
        return self.gpus if wants_gpu and self.gpus else max(1, self.cpus)

    def team_shape(self, cores: int) -> list[int]:
        """Give the cores of each member of a team that has this many in all."""
        return [min(self.member_cpus, cores - start) for start in range(0, cores, self.member_cpus)]

    def gpus_for(self, task: Task) -> int:
        """Count the GPUs that would hold a fit, or return 0 if it should stay on the CPUs."""
        needed = max(1, math.ceil(task.gpu_memory / self.gpu_memory)) if task.gpu_memory and self.gpu_memory else 0
        return needed if needed == 1 or task.can_spread else 0

    def can_share(self, size: int) -> bool:
        """Tell whether features of this many bytes can be held in memory for all tasks to read."""
        return size <= (0.9 * self.shared_memory or self.node_memory / 3 or math.inf)

    def allocate(self, task: Task) -> Allocation:
        # Rounded, because Ray leases workers anew for each distinct demand;
        # and within a node's reach, because a task that fits nowhere waits for ever.
        memory = min((task.memory // _MEMORY_STEP + 1) * _MEMORY_STEP, self.node_memory)
        if task.wants_gpu and self.gpus:
            # It reserves no cores, and the executor says how many it may use.
            return Allocation(0, task.workers, memory)
        if task.workers > 1:
            return Allocation(task.workers, 0, min(task.memory, task.workers * self.memory_per_cpu))
        # Where memory allows fewer tasks than cores, each takes the cores that would idle.
        at_once = self.node_memory // memory if memory else 1
        return Allocation(max(1, self.node_cpus // at_once), 0, memory)

    def can_hold(self, allocation: Allocation) -> bool:
        """Tell whether the workers could give this much. With no workers at all, a task may wait for one to join."""
        fits = allocation.cpus <= self.cpus and allocation.memory <= self.node_memory
        return fits or not self.cpus


class Executor(ABC):
    """Runs tasks for the pipeline. `is_local` says that every worker shares this machine's disks."""

    is_local = True

    @abstractmethod
    async def capacity(self) -> Capacity: ...

    @abstractmethod
    async def run(self, task: Task) -> Any:
        """Return the task's result, or raise its exception."""

    @abstractmethod
    async def release(self, handle: Handle) -> None:
        """Free the result that a handle stands for."""

    async def request_gpus(self) -> None:
        """Ask for the GPUs that the user has counted on, and wait a while for the first."""
        return

    def describe(self, capacity: Capacity) -> str:
        return f"on {capacity.cpus} CPUs and {capacity.gpus} GPUs"

    async def on_every_node(self, task: Task) -> list[tuple[str, Any]]:
        """Run the task once on each node. Returns each node's name with its result, or the error that it met."""
        return [("localhost", await self.run(task))]


class Scheduler(Executor):
    """Starts waiting tasks by priority, and only a few for each slot, so that later tasks can still go first."""

    tasks_per_slot = TASKS_PER_SLOT

    def __init__(self) -> None:
        self._waiting: dict[bool, list[tuple[int, float, int, Task, asyncio.Future[Task]]]] = {True: [], False: []}
        self._running = {True: 0, False: 0}
        self._teams = 0
        self._kept: dict[Handle, Any] = {}
        self._numbers = count()

    @abstractmethod
    def current_capacity(self) -> Capacity: ...

    @abstractmethod
    async def execute(self, task: Task, allocation: Allocation) -> Any:
        """Run a task whose turn has come. Its arguments hold no handles."""

    async def capacity(self) -> Capacity:
        return self.current_capacity()

    async def run(self, task: Task) -> Any:
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[Task] = loop.create_future()
        heapq.heappush(self._waiting[task.wants_gpu], (task.stage, -task.seconds, next(self._numbers), task, turn))
        loop.call_soon(self.admit)  # Not at once, so that tasks that arrive together are ranked together.
        admitted = await turn
        arguments = tuple(self._kept[each] if isinstance(each, Handle) else each for each in task.arguments)
        try:
            result = await self.execute(
                replace(admitted, arguments=arguments), self.current_capacity().allocate(admitted)
            )
        except Stranded as cause:
            _log.debug("%s must queue again. %s", admitted.name, cause)
            result = Stranded
        finally:
            self._count(admitted, -1)
            loop.call_soon(self.admit)
        if result is Stranded:
            # A fit tries the GPUs again only if they have turned out to be smaller than was thought.
            needs_more = admitted.wants_gpu and self.current_capacity().gpus_for(task) > admitted.workers
            return await self.run(task if needs_more else replace(task, gpu_memory=0))
        if admitted.gpu_memory and admitted.wants_gpu:
            _log.debug("%s finished", admitted.name)
        if task.stays_remote:
            self._kept[handle := Handle(next(self._numbers))] = result
            return handle
        return result

    async def release(self, handle: Handle) -> None:
        del self._kept[handle]

    def admit(self) -> None:
        """Start as many waiting tasks as the workers have room for."""
        capacity = self.current_capacity()
        for queue in self._waiting.values():
            while queue:
                *_, task, turn = queue[0]
                if not turn.cancelled():
                    if not (placed := self._placed(task, capacity)):
                        break
                    self._count(placed, 1)
                    turn.set_result(placed)
                heapq.heappop(queue)

    def _placed(self, task: Task, capacity: Capacity) -> Task | None:
        """Return the task with the kind and number of workers that it can have now, or None if it must wait."""
        slots, running = capacity.slots(task.wants_gpu), self._running[task.wants_gpu]
        workers = min(task.workers, slots)
        # Tasks that wait at the workers would take each core as it came free, and a team would never get its own.
        per_slot = 1 if not task.wants_gpu and (workers > 1 or self._teams) else self.tasks_per_slot
        if 0 < (gpus := capacity.gpus_for(task)) <= capacity.gpus - self._running[True]:
            return replace(task, wants_gpu=True, workers=gpus, name=f"{task.name}_on_gpu")
        return replace(task, workers=workers) if running + workers <= per_slot * slots else None

    def _count(self, task: Task, change: int) -> None:
        self._running[task.wants_gpu] += change * task.workers
        self._teams += change * (task.workers > 1 and not task.wants_gpu)


class InProcess(Scheduler):
    """Runs one task at a time in this process, for a study that is too short for Ray or has no room for it.

    The process stays under `memory` bytes, by default the machine's, and large fits use this many `threads`.
    With `on_gpu`, it uses this machine's first GPU if there is one, and that gets two shards at once as it does on Ray.
    """

    tasks_per_slot = 1

    def __init__(self, *, on_gpu: bool = False, memory: int | None = None, threads: int = 1) -> None:
        super().__init__()
        self.memory, self.threads = memory or ceiling(None), threads
        self._capacity = Capacity(cpus=1, node_memory=room_under(self.memory))
        if on_gpu:
            from libnbl.backbones.gpu import find_gpu, has_gpu

            if has_gpu() and (gpu := find_gpu()).fault:
                self._capacity = replace(self._capacity, notes=(gpu.note("The GPU"),))
            elif has_gpu():
                self._capacity = replace(self._capacity, gpus=1, gpu_memory=gpu.fit_memory)
                self.tasks_per_slot = TASKS_PER_SLOT

    def current_capacity(self) -> Capacity:
        return self._capacity

    def describe(self, capacity: Capacity) -> str:
        return "in this process" + f", on {self.threads} threads" * (self.threads > 1)

    async def execute(self, task: Task, allocation: Allocation) -> Any:
        # A network gets every core. A fit of a short study gets one, as on Ray, so that its sums round the same way.
        cpus = usable_cores() if task.wants_gpu else self.threads
        given = Allocation(cpus, allocation.gpus, room_under(self.memory), as_threads=self.threads > 1)
        if given.gpus and task.overlaps:
            return await asyncio.to_thread(task.body, *task.arguments, given)
        return task.body(*task.arguments, given)
