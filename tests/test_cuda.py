"""Whole studies, and `auto` in blocks, on a real GPU, against the same on the CPU."""

import numpy as np
import pytest
import torch
from support import nbl
from test_blocks import ROWS, in_blocks
from test_devices import needs_gpu

import libnbl
from libnbl.backbones.gpu import on_gpu
from libnbl.backbones.precision import lowest_cosine

pytestmark = needs_gpu


def matrix(results):
    return np.stack(results.features()["features"].to_numpy(zero_copy_only=False))


@pytest.mark.parametrize("has_tags", [False, True])
def test_auto_in_blocks_gives_the_probabilities_of_its_whole_fit(digits, has_tags):
    X, y, test = digits[0].astype(np.float32), digits[1], digits[2].astype(np.float32)
    labels, head = np.column_stack([y % 2 == 0, y > 6, y == 3]) if has_tags else y, libnbl.Auto()
    fit = head.fit_tag_rows if has_tags else head.fit_rows
    whole, blocked = (fit(each, labels, ROWS).predict_proba(test) for each in (X, in_blocks(X, to_device=on_gpu)))
    assert np.abs(whole - blocked).max() < 0.05


@pytest.fixture(scope="module")
def digits_study(resnet18, tmp_path_factory):
    """The arguments of a small study with a real network, and its results on the CPU."""
    network = f'backbones={{ name = "{resnet18}", input_size = 64 }}'
    arguments = [
        "run",
        "--dataset=digits",
        *(f"--set={each}" for each in (network, "heads=lr", "sizes=500", "seeds=1")),
    ]
    nbl(*arguments, "--gpus=0", "--set=precision=float32", "--out", out := tmp_path_factory.mktemp("cpu"))
    return arguments, libnbl.load(out)


@pytest.mark.parametrize("where", [[], ["--address=local"]], ids=["as chosen", "on Ray"])
def test_a_study_extracts_on_the_gpu_and_scores_as_on_the_cpu(digits_study, where, tmp_path):
    arguments, on_cpu = digits_study
    nbl(*arguments, *where, "--out", tmp_path / "out")
    results = libnbl.load(tmp_path / "out")
    (ours,), (theirs,) = (each.record.feature_sets for each in (results, on_cpu))
    assert (ours.cost.device, theirs.cost.device) == (torch.cuda.get_device_name(), "cpu")
    assert lowest_cosine(matrix(on_cpu), matrix(results)) > 0.998
    assert results.table["error"][0].as_py() == pytest.approx(on_cpu.table["error"][0].as_py(), abs=0.015)


def test_a_large_fit_runs_on_the_gpu_and_scores_as_on_the_cpu(tmp_path):
    random = np.random.default_rng(0)
    y = random.integers(200, size=40_000)
    X = 0.15 * random.standard_normal((200, 768), np.float32)[y] + random.standard_normal((len(y), 768), np.float32)
    np.savez(tmp_path / "table.npz", X=X, y=y)
    study = ["run", f"--dataset={tmp_path}/table.npz", "--set=heads=lr", "--set=sizes=30000", "--set=seeds=1"]
    logs = [nbl(*study, "--address=local", "--verbose", f"--gpus={n}", "--out", tmp_path / str(n)) for n in (0, 1)]
    assert ["fit_on_gpu finished" in log for log in logs] == [False, True], logs[1]
    on_cpu, ours = (libnbl.load(tmp_path / name).table.to_pylist()[0] for name in "01")
    assert ours["converged"]
    assert ours["log_loss"] == pytest.approx(on_cpu["log_loss"], abs=5e-3)
