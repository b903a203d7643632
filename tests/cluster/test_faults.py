"""A two-node cluster whose parts die. Each study ends as the clean one does, with no work done twice."""

import shutil
from contextlib import suppress

import psutil
import pytest
from support import (
    NBL,
    STUDY,
    STUDY_RUNS,
    cache_files,
    descendants,
    digit_folder,
    nbl,
    require,
    results,
    run,
    started,
    stored_keys,
    tracked_runs,
    wait_for,
)


def study(head, out, *more):
    return ["run", *STUDY, "--out", out, "--address", head.address, *more]


def assert_clean(out, clean):
    assert results(out) == results(clean)
    assert len(tracked_runs(out)[1]) == STUDY_RUNS


def busy_with(task, node):
    for process in descendants(node):
        with suppress(psutil.NoSuchProcess):
            if process.cmdline()[:1] == [f"ray::{task}"]:
                return process
    return None


def test_a_killed_worker_and_a_removed_node(head, clean, tmp_path):
    out, seeds = tmp_path / "out", 60  # With fewer, one node can do every fit while the other imports its libraries.
    command = [*NBL, *study(head, out, "--set", f"seeds={seeds}")]
    with head.worker() as node, started(command, tmp_path / "log", env=head.env) as driver:
        wait_for(lambda: busy_with("extract", head.process) or busy_with("fit", head.process), "a task", driver).kill()
        wait_for(lambda: busy_with("fit", node), "a fit on the second node", driver)
        for process in descendants(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert driver.wait(300) == 0, (tmp_path / "log").read_text()
    assert [row for row in results(out) if row["seed"] < 12] == results(clean)
    assert len(tracked_runs(out)[1]) == 2 * (seeds + 1) + 1
    assert len(keys := stored_keys(out, "fits")) == len(set(keys)) == len(results(out)) == 6 * seeds
    assert set(keys) > set(stored_keys(clean, "fits"))


@pytest.mark.extended
def test_a_late_node_gets_work_and_a_killed_driver_loses_none(head, clean, tmp_path):
    out = tmp_path / "out"
    endless = [*NBL, *study(head, out, "--set", "seeds=5000")]
    with started(endless, tmp_path / "log", env=head.env) as driver:
        wait_for(lambda: cache_files(out, "fits"), "the first fits", driver)
        with head.worker() as node:
            wait_for(lambda: busy_with("fit", node), "a fit on the new node", driver)
            driver.kill()
    wait_for(lambda: not busy_with("fit", head.process), "the job's tasks to end")
    finished = cache_files(out)
    nbl(*study(head, out), env=head.env)
    assert results(out) == results(clean)
    assert finished.items() <= cache_files(out).items()
    assert len(keys := stored_keys(out, "fits")) == len(set(keys))


def test_damaged_shards_are_redone_and_nothing_else_is(head, clean, tmp_path):
    out = shutil.copytree(clean, tmp_path / "out")
    truncated, flipped, *_ = sorted(cache_files(out, "features"), key=lambda path: -path.stat().st_size)
    lost_fits = min(cache_files(out, "fits"))
    for path in (truncated, lost_fits):
        path.write_bytes(path.read_bytes()[:-100])
    # This one looks whole until its features are read.
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    untouched = {path: when for path, when in cache_files(out).items() if path not in (truncated, flipped, lost_fits)}
    nbl(*study(head, out), env=head.env)
    assert_clean(out, clean)
    assert untouched.items() <= cache_files(out).items()
    assert sorted(stored_keys(out, "features")) == sorted(stored_keys(clean, "features"))


@pytest.mark.extended
def test_two_studies_share_a_cache_at_once(head, clean, tmp_path):
    first, second = (study(head, tmp_path / name, "--cache", tmp_path / "cache") for name in "ab")
    with started([*NBL, *first], tmp_path / "log", env=head.env) as driver:
        nbl(*second, env=head.env)
        assert driver.wait(300) == 0, (tmp_path / "log").read_text()
    for name in "ab":
        assert_clean(tmp_path / name, clean)


@pytest.mark.extended
def test_a_full_disk(head, clean, tmp_path):
    require("mount", root=True)
    out = tmp_path / "out"
    (out / "cache").mkdir(parents=True)
    run(["mount", "-t", "tmpfs", "-o", "size=900k", "tmpfs", out / "cache"])
    try:
        assert "No space left on device" in nbl(*study(head, out), env=head.env, code=1).splitlines()[-1]
        finished = cache_files(out)
        run(["mount", "-o", "remount,size=100m", out / "cache"])
        nbl(*study(head, out), env=head.env)
        assert finished
        assert finished.items() <= cache_files(out).items()
    finally:
        run(["umount", "--lazy", out / "cache"])
    assert_clean(out, clean)


@pytest.mark.extended
def test_a_node_that_lacks_the_inputs_or_the_cache_is_named_before_any_work(head, tmp_path):
    require("unshare", root=True)
    unshared = digit_folder(tmp_path / "unshared" / "photos").parent
    hide = 'hostname stray; mount -t tmpfs tmpfs "$0"; exec "$@"'
    with head.worker(prefix=["unshare", "--mount", "--uts", "sh", "-c", hide, unshared]):
        unreadable = nbl(
            *study(head, tmp_path / "out", "--dataset", unshared / "photos", "--set", "sizes=9"), env=head.env, code=2
        )
        unwritable = nbl(*study(head, unshared / "out"), env=head.env, code=2)
    assert "node stray (127.0.0.1): it cannot read an input" in unreadable
    assert "node stray (127.0.0.1): it does not see the cache" in unwritable
    assert not cache_files(tmp_path / "out")
