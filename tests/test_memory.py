"""Studies whose features do not fit, and the planner that spreads long fits."""

import asyncio
import pickle
import platform
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_scheduling import GIB, Simulated, run_all

import libnbl
from libnbl.blocks import rows, spool
from libnbl.engine import choice, executor, memory
from libnbl.engine.executor import Capacity, Task
from libnbl.engine.on_ray.team import deal
from libnbl.engine.spreading import seconds_on, spread
from libnbl.engine.stored_rows import StoredRows
from libnbl.engine.work import BlockCost, Cost
from libnbl.errors import InputError

SETTINGS = {"heads": ["nb", "lr", "lda", "auto"], "sizes": [50, 3000], "seeds": 1}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("table")
    y = random.integers(4, size=5000)
    np.savez(folder / "t.npz", X=(0.25 * random.normal(size=(4, 64))[y] + random.normal(size=(5000, 64))), y=y)
    return f"features:{folder}/t.npz"


def test_a_study_with_no_room_for_its_features_gives_the_same_results(table, tmp_path, monkeypatch):
    whole = libnbl.run(dataset=table, set=SETTINGS, out=tmp_path / "whole", progress=False)
    # As if the features were a thousand times as large: a third of this room is less than they take.
    spools, create = [], spool.Spool.__init__
    monkeypatch.setattr(spool.Spool, "__init__", lambda self, *shape: spools.append(shape) or create(self, *shape))
    monkeypatch.setattr(executor, "room_under", lambda _: 3_000_000)
    monkeypatch.setattr(rows, "BLOCK_VALUES", 1)
    monkeypatch.setattr("libnbl.engine.pipeline.check_memory", lambda *_: None)
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    scratch.mkdir()
    capped = libnbl.run(dataset=table, set=SETTINGS, out=tmp_path / "capped", memory="8G", progress=False)
    assert (5000, 64) in spools
    assert len(spools) > 1
    assert not list(scratch.iterdir())
    assert capped.problems == []
    assert all(capped.table["converged"].to_pylist())
    for metric, tolerance in (("error", 0.003), ("log_loss", 0.002)):
        assert capped.table[metric].to_pylist() == pytest.approx(whole.table[metric].to_pylist(), abs=tolerance)
    ours, theirs = (each.predictions.sort_by("path") for each in (capped, whole))
    assert np.mean(np.array(ours["predicted"]) == np.array(theirs["predicted"])) > 0.99


def test_a_head_that_needs_all_rows_at_once_is_refused_before_any_work(table, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "room_under", lambda _: 2_000_000)
    with pytest.raises(InputError, match=r"the head knn cannot work in blocks .* 5 MB.* 2 MB.*raise --memory"):
        libnbl.run(dataset=table, set={"heads": ["knn"]}, out=tmp_path / "out", memory="1G", progress=False)
    assert not (tmp_path / "out").exists()


def test_a_refusal_names_a_cap_that_is_enough(table, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "held_now", lambda: 20 * GIB)
    monkeypatch.setattr(memory, "_available", lambda: 100 * GIB)
    settings = {"dataset": table, "set": {"heads": ["nb", "knn", "auto"]}, "out": tmp_path}
    with pytest.raises(InputError, match="raise --memory to") as refusal:
        libnbl.plan(**settings, memory="500M")
    enough = re.search(r"to (\d+M)", str(refusal.value))[1]
    assert libnbl.plan(**settings, memory=enough).placement.memory > 20 * GIB


@pytest.mark.parametrize("size", ["lots", "3", "-1G", 0, "100M", "2G,5"])
def test_a_cap_that_cannot_be_meant_is_refused(size, tmp_path):
    with pytest.raises(InputError, match="--memory"):
        libnbl.plan("demo", out=tmp_path, memory=size)


def test_a_tight_cap_takes_threads_and_a_loose_one_takes_ray(table, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "usable_cores", lambda: 4)
    monkeypatch.setattr(memory, "_available", lambda: 100 * GIB)
    monkeypatch.setattr(choice, "connect_in_child", lambda address, gpus, cpus: cpus)
    tight, loose = (libnbl.plan(dataset=table, out=tmp_path, address="local", memory=cap) for cap in ("3G", "30G"))
    with choice.executor_for(tight) as chosen:
        assert chosen.threads == 4
        assert asyncio.run(chosen.capacity()).node_memory < 3e9
    assert choice.executor_for(loose) == 4


def fit(seconds):
    return Cost(seconds, blocks=BlockCost(0.01 * seconds, 1e6))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap can be trimmed")
def test_freed_memory_does_not_count_against_the_cap():
    before, pieces = memory.held_now(), [bytearray(50_000) for _ in range(4000)]
    pieces = pieces[399::400]  # These few keep the heap from shrinking by itself.
    assert memory.held_now() - before < 50_000_000


def test_a_fit_is_spread_only_if_cores_would_wait_for_it():
    def cores(seconds, cpus, **options):
        return [cost.cores for cost in spread(dict(enumerate(seconds)), Capacity(cpus), **options).values()]

    assert cores([fit(100), fit(1)], 2) == [2, 1]
    assert cores([fit(100), fit(95)], 2) == [1, 1]
    assert cores([fit(100), fit(1)], 2, other_seconds=200) == [1, 1]
    assert cores([fit(4)], 64) == [1]
    assert cores([Cost(1000), fit(900)], 64) == [1, 1]
    large, small = cores([fit(3000), fit(1000)], 64)
    assert large + small <= 64
    assert 2 * small < large


def test_a_fit_gets_no_more_cores_than_its_messages_repay():
    chatty, capacity = Cost(100, blocks=BlockCost(0, 4e9)), Capacity(512)
    assert 1 < (cores := spread({"": chatty}, capacity)[""].cores) <= 5
    assert seconds_on(chatty, cores, capacity) < 50


def test_a_team_gets_its_cores_and_small_tasks_only_the_rest():
    simulated = Simulated(Capacity(8))
    run_all(simulated, [Task("team", print, seconds=9, can_spread=True, workers=6), *[Task("small", print)] * 2])
    assert [given.cpus for _, given in simulated.started] == [6, 1, 1]
    simulated = Simulated(Capacity(8))
    run_all(simulated, [Task("team", print, can_spread=True, workers=6)] * 3)
    assert simulated.most_at_once == 6


def test_a_fit_too_large_for_one_gpu_takes_several_or_else_the_cpus():
    for needed, can_spread, expected in ((40, True, 3), (40, False, 0), (70, True, 0)):
        simulated = Simulated(Capacity(8, 4, gpu_memory=16 * GIB))
        run_all(simulated, [Task("fit", print, gpu_memory=needed * GIB, can_spread=can_spread)])
        assert [given.gpus for _, given in simulated.started] == [expected]


@given(count=st.integers(1, 60), cores=st.lists(st.integers(1, 8), min_size=2, max_size=6))
def test_blocks_are_dealt_by_cores_and_a_loss_moves_hardly_more_than_the_lost_ones(count, cores):
    before = deal(count, [(each, []) for each in cores])
    after = deal(count, list(zip(cores[1:], before[1:], strict=True)))
    for shares, sizes in ((before, cores), (after, cores[1:])):
        assert sorted(block for share in shares for block in share) == list(range(count))
        assert all(abs(len(share) - count * size / sum(sizes)) < 1 for share, size in zip(shares, sizes, strict=True))
    assert all(len(set(old) - set(new)) <= 1 for old, new in zip(before[1:], after, strict=True))


def test_stored_rows_read_as_the_array_does_before_and_after_they_are_copied(table, tmp_path):
    ((feature_set, _),) = libnbl.plan(dataset=table, out=tmp_path).agendas
    whole, stored = feature_set.features.take(np.arange(5000)), StoredRows(feature_set.features, 5000)
    for copied in (0, 100, 5000):
        stored.prefetch(np.arange(copied))
        for each in (stored, pickle.loads(pickle.dumps(stored))):
            for index in (np.arange(0), np.array([7, 3, 7]), np.arange(50, 150), slice(10, 4000, 7)):
                assert np.array_equal(each[index], whole[index])
