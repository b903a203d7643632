"""Runs tasks on Ray: those for CPUs as Ray tasks, and those for GPUs on the actors of `cards.py`."""

import asyncio
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from libnbl.engine.executor import Allocation, Capacity, Scheduler, Stranded, Task, WorkerLost
from libnbl.engine.on_ray import settings as ray_settings
from libnbl.errors import InputError, RunError, first_line

if TYPE_CHECKING:
    from libnbl.engine.on_ray.cards import Card
    from libnbl.engine.on_ray.team import Seat

_ATTEMPTS = 4  # As many as Ray gives a task whose worker dies.
_SECONDS_BETWEEN_LOOKS = 1.0
# A member of a team is one process with a thread for each core. Larger ones would wait longer for a node with room.
_MOST_MEMBER_CPUS = 16
_MEMORY_PER_THREAD = 1 << 29
_SECONDS_BETWEEN_ASKING_FOR_A_CARD = 0.05


def _call(body: Callable[..., Any], allocation: Allocation, stays_remote: bool, *arguments: Any) -> Any:
    ray_settings.restore_home()
    if not allocation.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves such a task every GPU on the node.
    try:
        result = body(*arguments, allocation._replace(cpus=max(1, allocation.cpus)))
    except OSError as error:
        if isinstance(error, RunError):
            raise
        raise RunError(f"on node {socket.gethostname()}: {error}") from error
    return (None, result) if stays_remote else result


class RayExecutor(Scheduler):
    """Uses the Ray connection that this process has, and at most `gpus` GPUs if that is not None."""

    def __init__(self, gpus: int | None, *, is_local: bool) -> None:
        import ray

        from libnbl.engine.on_ray.cards import Cards, Process

        super().__init__()
        self._ray: Any = ray
        self.is_local = is_local
        self._remote, self._cards = self._ray.remote(_call), Cards(_call, gpus)
        self._member = self._ray.remote(max_restarts=_ATTEMPTS - 1)(Process)
        self._nodes: dict[str, dict[str, float]] = {}
        self._capacity, self._looked_at = Capacity(0), -_SECONDS_BETWEEN_LOOKS

    def close(self) -> None:
        """Give the GPUs back, since the connection may outlive the study."""
        self._cards.close()

    def _workers(self) -> list[dict[str, Any]]:
        return [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]

    def current_capacity(self) -> Capacity:
        cards = self._cards
        if time.monotonic() >= self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self._nodes = {node["NodeID"]: node["Resources"] for node in self._workers()}
            self._capacity, self._looked_at = capacity_of(list(self._nodes.values())), time.monotonic()
            cards.stop_unneeded(self._nodes)
        cards.read_answers()
        usable = max(0, self._capacity.gpus - cards.unusable)
        return replace(
            self._capacity,
            gpus=usable if cards.limit is None else min(usable, cards.limit),
            gpu_memory=math.inf if cards.fit_memory is None else cards.fit_memory,
            notes=tuple(cards.notes),
        )

    async def request_gpus(self) -> None:
        if self._cards.limit and not self.is_local:
            self._cards.start(self._cards.limit)
            while not self.current_capacity().gpus and self._cards.is_awaiting_first:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    async def execute(self, task: Task, allocation: Allocation, **options: Any) -> Any:
        if task.wants_gpu and task.overlaps and not self.is_local:
            self._cards.start(self._cards.limit or 0)  # So that an autoscaler replaces a node that was lost.
        if allocation.gpus:
            return await self._execute_on_card(task, allocation)
        if task.workers > 1:
            return await self._execute_on_team(task, allocation)
        demand = {"num_cpus": allocation.cpus, "memory": allocation.memory}
        return await self._submit(
            task, allocation, lambda: self.current_capacity().can_hold(allocation), demand | options
        )

    async def _submit(self, task: Task, allocation: Allocation, can_finish: Callable[[], bool], options: Any) -> Any:
        call = self._remote.options(name=task.name, num_returns=1 + task.stays_remote, **options)
        started = call.remote(task.body, allocation, task.stays_remote, *task.arguments)
        reference, kept = started if task.stays_remote else (started, None)
        try:
            result = await self._result(reference, can_finish)
        except (Stranded, asyncio.CancelledError):
            self._ray.cancel(reference)
            raise
        return kept if task.stays_remote else result

    async def _execute_on_team(self, task: Task, allocation: Allocation) -> Any:
        """Start an actor for each group of the task's cores. Ray restarts a lost one wherever there is room."""
        from libnbl.engine.on_ray.team import Seat

        capacity, seats = self.current_capacity(), []
        per_core = min(_MEMORY_PER_THREAD + allocation.memory // allocation.cpus, capacity.memory_per_cpu)
        try:
            for cores in capacity.team_shape(allocation.cpus):
                actor = self._member.options(num_cpus=cores, memory=cores * per_core).remote()
                seats.append(Seat(actor, Allocation(cores, 0, cores * per_core)))
            return await self._lead(task, seats, lambda: self.current_capacity().can_hold(seats[0].allocation))
        finally:
            for seat in seats:
                self._ray.kill(seat.actor)

    async def _lead(self, task: Task, seats: list["Seat"], can_finish: Callable[[], bool]) -> Any:
        """Run the task as the leader of these actors. It reserves nothing, since it mostly waits for them.

        It runs beside the driver if that node takes work, so that no other node's loss restarts the fit.
        """
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from libnbl.engine.on_ray.team import RayTeam

        here = self._ray.get_runtime_context().get_node_id()
        node = max(self._nodes, key=lambda each: (each == here, self._nodes[each].get("memory", 0)), default=here)
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
        gpus = sum(seat.allocation.gpus for seat in seats)
        allocation = Allocation(1, gpus, team=partial(RayTeam, seats, [task.arguments[0]]))
        return await self._submit(task, allocation, can_finish, options)

    async def _execute_on_card(self, task: Task, allocation: Allocation) -> Any:
        """Run a task on the least busy cards. If they are lost, a fit goes to the CPUs and a network to another."""
        attempts = 0
        while True:
            capacity = self.current_capacity()
            if capacity.gpus < task.workers or task.gpu_memory > task.workers * capacity.gpu_memory:
                raise Stranded
            self._cards.start(min(capacity.gpus, self._running[True]))
            cards = [card for card in self._cards.free_for(task) if card.node in self._nodes][: task.workers]
            if len(cards) < task.workers:
                await asyncio.sleep(_SECONDS_BETWEEN_ASKING_FOR_A_CARD)
                continue
            try:
                return await self._run_on(cards, task, allocation)
            except WorkerLost:
                if task.gpu_memory:
                    raise Stranded from None
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise

    async def _run_on(self, cards: list["Card"], task: Task, allocation: Allocation) -> Any:
        from libnbl.engine.on_ray.team import Seat

        def can_finish() -> bool:
            return any(card in self._cards.ready for card in cards)

        with ExitStack() as stack:
            seats, reservations = [], []
            for card in cards:
                node = self._nodes[card.node]
                share = int(min(allocation.memory, node["memory"]) // len(cards))
                seats.append(Seat(card.actor, Allocation(max(1, int(node.get("CPU", 0) // node["GPU"])), 1, share)))
                reservations.append(stack.enter_context(self._cards.lend(card, task, share)))
            for memory_is_reserved in reservations:
                await self._result(memory_is_reserved, lambda: set(cards) <= set(self._cards.ready))
            if cards[1:]:
                return await self._lead(task, seats, can_finish)
            call = cards[0].actor.run.options(name=task.name)
            return await self._result(
                call.remote(_call, task.body, seats[0].allocation, False, *task.arguments), can_finish
            )

    async def _result(self, reference: Any, can_finish: Callable[[], bool]) -> Any:
        """Wait for a result while it can still come, and raise the task's own exception if it has one."""
        finished = asyncio.wrap_future(reference.future())
        try:
            while not (await asyncio.wait([finished], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
                self.admit()  # A node may have joined.
                if not can_finish():
                    raise Stranded
        finally:
            finished.cancel()
        try:
            return self._ray.get(reference) if finished.exception() else finished.result()
        except self._ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, self._ray.exceptions.RayTaskError) else error
            if isinstance(cause, self._ray.exceptions.RayError):
                raise WorkerLost(first_line(cause)) from None
            cause.add_note(str(error))  # The traceback on the worker.
            raise cause from None

    async def on_every_node(self, task: Task) -> list[tuple[str, Any]]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = self._workers()
        pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        calls = (self.execute(task, Allocation(0), scheduling_strategy=strategy) for strategy in pinned)
        names = (f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in nodes)
        return list(zip(names, await asyncio.gather(*calls, return_exceptions=True), strict=True))


def capacity_of(nodes: list[dict[str, float]]) -> Capacity:
    """Add up the nodes' Ray resources."""
    largest = max(nodes, key=lambda node: node.get("memory", 0), default={})
    with_cpus = [node for node in nodes if node.get("CPU", 0) >= 1]
    common = math.gcd(*(int(node["CPU"]) for node in with_cpus))
    return Capacity(
        cpus=int(sum(node.get("CPU", 0) for node in nodes)),
        gpus=int(sum(node.get("GPU", 0) for node in nodes)),
        node_memory=int(largest.get("memory", 0)),
        node_cpus=int(largest.get("CPU", 0)),
        shared_memory=int(min((node.get("object_store_memory", 0) for node in nodes), default=0)),
        member_cpus=max(size for size in range(1, _MOST_MEMBER_CPUS + 1) if not common % size),
        memory_per_cpu=int(min((node.get("memory", 0) / node["CPU"] for node in with_cpus), default=0)),
    )


def host_is_connected() -> bool:
    """Tell whether the program that calls libnbl has its own connection to Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def connect(address: str | None, gpus: int | None = None, cpus: int | None = None) -> Iterator[RayExecutor]:
    """Join the cluster at `address`, or start one with `cpus` cores that listens on loopback and ends with this block.

    Ray reads its settings once for the life of a process, so this is for a process that libnbl owns.
    """
    is_private = address in (None, "local")
    with ExitStack() as stack:
        settings = ray_settings.DRIVER
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if is_private:
            folder = stack.enter_context(ray_settings.node_folder())
            settings = ray_settings.node_settings(folder, ray_settings.ensure_token(folder / "token"), loopback=True)
            options |= {"include_dashboard": False, "_temp_dir": str(folder), "num_cpus": cpus}
        stack.enter_context(ray_settings.environment(settings))
        import ray

        stack.callback(ray.shutdown)
        if not is_private:
            _check_reachable(str(address))
        on_termination = signal.getsignal(signal.SIGTERM)
        try:
            ray.init("local" if is_private else address, **options)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            action = "start Ray" if is_private else f"join the Ray cluster at {address}"
            raise InputError(f"cannot {action}: {first_line(error)}") from error
        signal.signal(signal.SIGTERM, on_termination)  # Ray's own handler prints a crash dump.
        ray_settings.restore_home()
        yield stack.enter_context(closing(RayExecutor(gpus, is_local=is_private)))


def _check_reachable(address: str) -> None:
    """Ray itself would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdecimal():
        raise InputError(
            f"--address or RAY_ADDRESS must be auto, local or the head's HOST:PORT, not {address}; "
            "for an http:// address, use ray job submit"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from error
