"""The scheduler, against simulated workers whose tasks end when the test says so."""

import asyncio
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libnbl.engine.batching import batches, run_or_bisect, shards
from libnbl.engine.executor import Allocation, Capacity, InProcess, Scheduler, Stranded, Task, WorkerLost
from libnbl.engine.work import Cost

GIB = 1 << 30
MIXED = Capacity(cpus=48, gpus=2, gpu_memory=16 * GIB, node_memory=64 * GIB, node_cpus=32)


class Simulated(Scheduler):
    def __init__(self, capacity, body=lambda task: task.name):
        super().__init__()
        self.nodes, self.body, self.started, self.most_at_once = capacity, body, [], 0

    def current_capacity(self):
        return self.nodes

    async def execute(self, task, allocation):
        self.started.append((task.name, allocation))
        self.most_at_once = max(self.most_at_once, sum(self._running.values()))
        for _ in range(5):
            await asyncio.sleep(0)
        return self.body(task)


@dataclass
class Piece:
    key: str
    shelf: str = "fits"
    name = "fit"


def run_all(executor, tasks):
    async def together():
        return await asyncio.gather(*map(executor.run, tasks))

    return asyncio.run(together())


def test_a_network_takes_a_gpu_and_a_fit_takes_a_core():
    assert MIXED.allocate(Task("", print, wants_gpu=True))[:2] == (0, 1)
    assert MIXED.allocate(Task("", print))[:2] == (1, 0)


def test_a_task_declares_its_memory_and_takes_the_cores_that_it_would_leave_idle():
    laptop = Capacity(cpus=16, node_memory=8 * GIB, node_cpus=16)
    assert laptop.allocate(Task("", print, wants_gpu=True, memory=2 * GIB - 1))[:3] == (4, 0, 2 * GIB)
    assert laptop.allocate(Task("", print, memory=100 * GIB))[:3] == (16, 0, 8 * GIB)


@given(tasks=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=30), cpus=st.integers(1, 4))
def test_tasks_start_by_stage_then_longest_first_and_two_to_a_core(tasks, cpus):
    executor = Simulated(Capacity(cpus))
    names = [f"{stage} {9 - seconds}" for stage, seconds in tasks]
    made = [Task(name, print, (), *task) for name, task in zip(names, tasks, strict=True)]
    assert run_all(executor, made) == names
    assert [name for name, _ in executor.started] == sorted(names)
    assert executor.most_at_once == min(len(tasks), 2 * cpus)


def test_a_fit_takes_a_gpu_only_while_no_network_wants_it():
    fits = [Task("fit", print, gpu_memory=GIB)] * 3
    run_all(idle := Simulated(MIXED), fits)
    run_all(busy := Simulated(MIXED), [*fits, *[Task("extract", print, wants_gpu=True)] * 2])
    assert [(name, given.gpus) for name, given in idle.started] == [("fit_on_gpu", 1), ("fit_on_gpu", 1), ("fit", 0)]
    assert {(name, given.gpus) for name, given in busy.started} == {("extract", 1), ("fit", 0)}


def test_a_fit_holds_no_gpu_that_is_too_small_and_leaves_one_that_fails_it():
    def fail_on_a_gpu(task):
        if task.wants_gpu:
            raise Stranded
        return "done"

    for needed, expected in ((17 * GIB, [0]), (16 * GIB, [1, 0])):
        executor = Simulated(MIXED, fail_on_a_gpu)
        assert run_all(executor, [Task("fit", print, gpu_memory=needed)]) == ["done"]
        assert [given.gpus for _, given in executor.started] == expected


def test_a_task_whose_gpu_has_left_runs_again_on_a_cpu():
    def leave(task):
        if executor.nodes.gpus:
            executor.nodes = Capacity(cpus=4)
            raise Stranded
        return "done"

    executor = Simulated(MIXED, leave)
    assert run_all(executor, [Task("extract", print, wants_gpu=True)]) == ["done"]
    assert [given.gpus for _, given in executor.started] == [1, 0]
    assert not executor.nodes.can_hold(Allocation(8))
    assert Capacity(cpus=0).can_hold(Allocation(8))


def test_work_that_kills_its_worker_takes_no_other_work_with_it():
    def die_on_five(task):
        keys = [piece.key for piece in task.arguments[1]]
        if "5" in keys:
            raise WorkerLost("killed")
        return {key: {"error": 0} for key in keys}

    work, outcomes = [Piece(str(number)) for number in range(16)], {}
    executor = Simulated(Capacity(2), die_on_five)
    asyncio.run(run_or_bisect(executor, None, {piece.key: Cost(1) for piece in work}, outcomes.update, work))
    assert {key for key, outcome in outcomes.items() if "failure" in outcome} == {"5"}
    assert (len(outcomes), len(executor.started)) == (16, 9)


def test_a_kept_result_reaches_later_tasks_until_it_is_released():
    async def use(executor):
        handle = await executor.run(Task("make", lambda _: [1, 2], stays_remote=True))
        total = Task("sum", lambda values, _: sum(values), (handle,))
        assert await executor.run(total) == 3
        await executor.release(handle)
        await executor.run(total)

    with pytest.raises(KeyError):
        asyncio.run(use(InProcess()))


@given(seconds=st.lists(st.floats(0.001, 5), min_size=1, max_size=60), slots=st.integers(1, 8))
def test_batches_hold_all_work_once_and_never_mix_kinds_or_run_long(seconds, slots):
    work = [Piece(str(number), f"shelf {number // 25}") for number in range(len(seconds))]
    costs = {piece.key: Cost(each) for piece, each in zip(work, seconds, strict=True)}
    made = list(batches(work, costs, slots))
    assert sorted(piece.key for batch in made for piece in batch) == sorted(costs)
    for batch in made:
        assert len({piece.shelf for piece in batch}) == 1
        assert len(batch) == 1 or sum(costs[piece.key].seconds for piece in batch) < 4


@given(
    images=st.integers(0, 20_000),
    seconds=st.floats(1e-4, 0.5),
    slots=st.integers(1, 16),
    least=st.sampled_from([16, 256]),
)
def test_shards_cover_the_images_shrink_and_bound_what_a_kill_can_lose(images, seconds, slots, least):
    made = list(shards(images, seconds, slots, least))
    sizes = list(map(len, made))
    assert [row for shard in made for row in shard] == list(range(images))
    assert sizes == sorted(sizes, reverse=True)
    assert all(size * seconds <= 15 for size in sizes)
