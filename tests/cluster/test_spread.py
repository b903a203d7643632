"""One fit on two nodes or two stand-in GPUs, against the same study in one process."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import descendants, started, wait_for

import libnbl


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("spread")
    y = random.integers(5, size=3800)
    np.savez(folder / "t.npz", X=0.3 * random.normal(size=(5, 40))[y] + random.normal(size=(3800, 40)), y=y)
    options = {"dataset": f"features:{folder}/t.npz", "set": ["heads=lr", "sizes=3000", "seeds=1"]}
    whole = libnbl.run(**options, out=folder / "whole", progress=False)
    return [f"--dataset={options['dataset']}", *(f"--set={each}" for each in options["set"])], whole


def command(head, study, folder):
    script = Path(__file__).with_name("spread_study.py")
    return [
        sys.executable,
        script,
        folder,
        "run",
        *study[0],
        "--out",
        folder / "out",
        f"--address={head.address}",
        "--verbose",
    ]


def gradients(folder):
    """The kind of work, the members that held rows, and the GPUs, for each gradient of a spread fit."""
    return [tuple(line.split()) for line in (folder / "gradients").read_text().splitlines()]


def assert_same(folder, whole):
    spread = libnbl.load(folder / "out")
    assert spread.table["converged"].to_pylist() == [True]
    assert spread.table["log_loss"].to_pylist() == pytest.approx(whole.table["log_loss"].to_pylist(), abs=2e-3)
    ours, theirs = (np.array(each.predictions.sort_by("path")["confidence"]) for each in (spread, whole))
    assert np.abs(ours - theirs).max() < 0.03


def test_a_fit_on_two_nodes_carries_on_when_one_is_lost(head, study, tmp_path):
    (tmp_path / "pause").touch()
    with head.worker() as node, started(command(head, study, tmp_path), tmp_path / "log", env=head.env) as driver:
        wait_for((tmp_path / "paused").exists, "the third gradient", driver)
        for process in descendants(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        (tmp_path / "pause").unlink()
        assert driver.wait(300) == 0, (tmp_path / "log").read_text()
    assert [members for _, members, _ in gradients(tmp_path)[1:4]] == ["2", "1", "1"]
    assert_same(tmp_path, study[1])


@pytest.mark.extended
def test_a_fit_too_large_for_one_gpu_is_spread_over_two(head, study, tmp_path):
    with (
        head.worker(gpus=2, stand_in=True),
        started(command(head, study, tmp_path), tmp_path / "log", env=head.env) as driver,
    ):
        assert driver.wait(300) == 0, (tmp_path / "log").read_text()
    assert ("2", "2") in {line[1:] for line in gradients(tmp_path)}
    assert_same(tmp_path, study[1])
