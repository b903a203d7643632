"""A simulation of ImageNet through ResNet-50, with nb and lr, on clusters of two sizes.

It first measures real fits of ImageNet's width and classes on a few made-up rows, on one core. It then runs the real
cost estimates, planner and scheduler in simulated time, against nodes on which each task takes those measured times.
Fits use the CPUs alone, since no GPU's rate has been measured. Starting the cluster is left out.
"""

import argparse
import asyncio
import pickle
import selectors
import sys
import time
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from common import verdict
from single_fits import made_up
from threadpoolctl import threadpool_limits

from libnbl import LogisticRegression, NaiveBayes
from libnbl.blocks.rows import Rows
from libnbl.blocks.team import Worker
from libnbl.curves.design import Design
from libnbl.curves.fitting import predict_blocks
from libnbl.curves.targets import Target
from libnbl.engine.batching import batches, shards, task_for
from libnbl.engine.executor import Allocation, Capacity, Handle, Scheduler, Task
from libnbl.engine.final_fit import FinalFit
from libnbl.engine.fits import Fit
from libnbl.engine.on_ray.executor import capacity_of
from libnbl.engine.spreading import SECONDS_TO_START, spread
from libnbl.papers.diagnostics import Diagnose
from libnbl.theory.diagnostics import score_moments

TRAIN, TEST, WIDTH, CLASSES, SEEDS = 1_281_167, 50_000, 2048, 1000, 5
NODE = {"GPU": 8, "CPU": 64, "memory": 350e9, "object_store_memory": 150e9}
# Assumed: what a GPU's eight cores decode, the rate at which one task reads the cache, and the leader's time for a row.
IMAGES_PER_SECOND, READ_BYTES_PER_SECOND, LEADING_PER_ROW = 2400, 1e9, 2e-6
HEADS = {"nb": NaiveBayes(), "lr": LogisticRegression()}


class Needs(NamedTuple):
    """Seconds that a team can share and that the leader takes, and bytes to each node and from each member."""

    shared: float = 0
    leading: float = 0
    to_nodes: float = 0
    from_members: float = 0

    def on(self, rows: int) -> "Needs":
        """Scale needs that were measured for one row. Only the shared seconds grow."""
        return self._replace(shared=rows * self.shared)


class Timed(Worker):
    """Counts the CPU time spent on blocks, and the bytes that would travel."""

    seconds = sent = received = 0.0

    def total(self, cut: Any, call: Any, blocks: Any = None) -> Any:
        started, result = time.process_time(), super().total(cut, call)
        self.seconds += time.process_time() - started
        self.sent += len(cloudpickle.dumps(call))
        self.received += len(pickle.dumps(result))
        return result


def measure(rows: int) -> dict[str, Needs]:
    X, y = made_up(rows, WIDTH, CLASSES)
    target, everything, found = Target(y.tolist(), rows, np.arange(rows, dtype=np.uint64)), np.arange(rows), {}

    def timed(name: str, work: Any) -> Any:
        team, started = Timed(X), time.process_time()
        result = work(Rows.of(X, team, CLASSES))
        leading = time.process_time() - started - team.seconds
        needs = found[name] = Needs(team.seconds / rows, leading, team.sent, team.received)
        print(
            f"{name:12}{1e6 * needs.shared:7.0f} us a row, {leading:5.1f} s on the leader, "
            f"{team.sent / 1e6:4.0f} MB to each node, {team.received / 1e6:4.0f} MB from each member",
            flush=True,
        )
        return result

    for name, head in HEADS.items():
        fitted = timed(name, lambda features, head=head: target.fit(head, features, everything))
    print(f"lr took {fitted.n_iter_} iterations")

    def statistics(rows: Any, predictions: Any) -> Any:
        return Target.row_statistics(target, rows, predictions, TEST)

    timed("scoring", lambda features: list(predict_blocks(fitted, features, target, everything, statistics)))
    # The diagnostics cost more for each class than for each row, so they are measured on classes of full size.
    X, y = made_up(3 * (TRAIN // CLASSES), WIDTH, 3)
    weights, started = np.random.default_rng(0).normal(size=(CLASSES, WIDTH)), time.process_time()
    for members in np.split(X, 3):
        score_moments(members.astype(np.float64) @ weights.T)
    found["diagnostics"] = found["nb"]._replace(
        shared=2 * found["nb"].shared + (time.process_time() - started) / len(X)
    )
    return found


def needs_of(work: Any, measured: dict[str, Needs]) -> Needs:
    if isinstance(work, Diagnose):
        parts = [measured["diagnostics"].on(TRAIN)]
    elif isinstance(work, Fit):
        parts = [measured[work.cell["head"]].on(work.cell["m"]), measured["scoring"].on(TEST)]
        parts.append(Needs(leading=LEADING_PER_ROW * work.cell["m"]))
    else:  # A fit on all rows and one on each half. Each row is then predicted, and compared with the prototypes.
        rows, head = TRAIN + TEST, measured[work.cell["head"]]
        parts = [head.on(rows), head.on(rows // 2), head.on(rows // 2), measured["scoring"].on(2 * rows)]
        parts.append(Needs(leading=2 * LEADING_PER_ROW * rows))
    return Needs(*np.sum(parts, axis=0))


class Clock(selectors.SelectSelector):
    """Jumps to the next timer in place of waiting for it."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "the tasks are waiting for each other"
        self.now += timeout
        return []


class SimulatedNodes(Scheduler):
    """A task, or a member of a team, waits for the first node that has its cores and memory free."""

    def __init__(self, count: int, measured: dict[str, Needs], link: float) -> None:
        super().__init__()
        self.nodes = replace(capacity_of([NODE] * count), gpu_memory=0)
        self.free, self.changed = np.array([[NODE["CPU"], NODE["memory"]]] * count), asyncio.Condition()
        self.measured, self.link, self.teams = measured, link, list[int]()

    def current_capacity(self) -> Capacity:
        return self.nodes

    async def take(self, demand: tuple[int, float]) -> int:
        async with self.changed:
            await self.changed.wait_for(lambda: (self.free >= demand).all(axis=1).any())
            self.free[node := int((self.free >= demand).all(axis=1).argmax())] -= demand
            return node

    async def execute(self, task: Task, allocation: Allocation) -> None:
        if task.name in ("extract", "assemble"):  # A card has two shards at once.
            await asyncio.sleep(task.seconds * (self.tasks_per_slot if task.wants_gpu else 1))
            return
        needs = Needs(*np.sum([needs_of(work, self.measured) for work in task.arguments[1]], axis=0))
        shape = self.nodes.team_shape(task.workers) if task.workers > 1 else [allocation.cpus]
        demands = [(cores, allocation.memory * cores / sum(shape)) for cores in shape]
        nodes = await asyncio.gather(*map(self.take, demands))
        seconds = needs.leading + needs.shared / task.workers
        if task.workers > 1:
            self.teams.append(task.workers)
            sent = len(set(nodes)) * needs.to_nodes + len(shape) * needs.from_members
            seconds += SECONDS_TO_START + sent / self.link
        await asyncio.sleep(seconds)
        async with self.changed:
            for node, demand in zip(nodes, demands, strict=True):
                self.free[node] += demand
            self.changed.notify_all()


def study() -> tuple[Design, list[Any]]:
    codes = np.arange(TRAIN + TEST) % CLASSES
    design = Design(Target(codes.tolist(), TRAIN, np.arange(len(codes), dtype=np.uint64)), (TRAIN, TEST, 0, 0))
    work: list[Any] = [
        Fit(f"{name} {m} {seed}", "fits", {"head": name, "m": m}, head)
        for name, head in HEADS.items()
        for m in design.sizes
        for seed in range(1 if m == TRAIN else SEEDS)
    ]
    work += [FinalFit(name, "heads", {"head": name}, head, True) for name, head in HEADS.items()]
    return design, [*work, Diagnose("diagnostics", "diagnostics", {})]


async def simulate(nodes: SimulatedNodes, design: Design, work: list[Any], *, spreads: bool) -> list[float]:
    """Return the seconds of the extraction, of loading the features on every node, and of the fits."""
    capacity, now, size = nodes.current_capacity(), asyncio.get_running_loop().time, 4 * WIDTH * (TRAIN + TEST)
    cut = shards(TRAIN + TEST, 1 / IMAGES_PER_SECOND, capacity.gpus, 256)
    extractions = (Task("extract", print, seconds=len(rows) / IMAGES_PER_SECOND, wants_gpu=True) for rows in cut)
    await asyncio.gather(*map(nodes.run, extractions))
    ends = [now()]
    loading = size / READ_BYTES_PER_SECOND + (len(nodes.free) > 1) * size / nodes.link
    shared: Handle = await nodes.run(Task("assemble", print, seconds=loading, stays_remote=True))
    ends.append(now())
    costs = {each.key: each.cost(design, WIDTH) for each in work}
    costs = spread(costs, capacity) if spreads else costs
    await asyncio.gather(*(nodes.run(task_for(batch, shared, costs)) for batch in batches(work, costs, capacity.cpus)))
    return list(np.diff([0, *ends, now()]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=12_000, help="of the fits that are measured; over 4,096")
    parser.add_argument("--gigabits", type=float, default=25, help="a second, between nodes")
    given, totals = parser.parse_args(), {}
    with threadpool_limits(1):
        measured = measure(given.rows)
    design, work = study()
    print(
        f"{len(work)} pieces of work, {sum(sum(needs_of(each, measured)[:2]) for each in work) / 3600:.1f} core-hours"
    )
    for spreads in (False, True):
        for gpus in (8, 64):
            loop = asyncio.SelectorEventLoop(clock := Clock())
            loop.time = lambda clock=clock: clock.now  # type: ignore[method-assign]
            nodes = SimulatedNodes(gpus // int(NODE["GPU"]), measured, given.gigabits * 1e9 / 8)
            parts = loop.run_until_complete(simulate(nodes, design, work, spreads=spreads))
            totals[gpus] = sum(parts)
            print(
                f"{gpus:2} GPUs, {len(nodes.teams):2} fits spread over up to {max(nodes.teams, default=1):3} cores: "
                "extraction {:.0f} s, loading {:.0f} s, fits {:.0f} s, in all {:.0f} s".format(*parts, sum(parts))
            )
    gain = totals[8] / totals[64]
    return not verdict(f"in simulation, 64 GPUs are {gain:.1f} times as fast as 8, of at least 4", gain >= 4)


if __name__ == "__main__":
    sys.exit(main())
