import numpy as np
import pyarrow.parquet as pq
import pytest
from support import nbl, tracked_runs

from libnbl import LogisticRegression, NaiveBayes
from libnbl.papers.convergence import GrowingSample, first_size
from libnbl.papers.mixture import Mixture


def test_the_mixture_has_the_papers_moments_and_grows_by_appending():
    X, y = Mixture(5, 16).draw(20_000, seed=0)
    means = np.array([-1, 1, 2, 4, 8]) / 4 - 1
    np.testing.assert_allclose([X[y == k].mean() for k in range(5)], means, atol=0.01)
    np.testing.assert_allclose(X[y == 2].std(axis=0), [1] * 8 + [0.25] * 8, rtol=0.05)
    np.testing.assert_array_equal(Mixture(5, 16).draw(1500, seed=0)[0], X[:1500])
    assert all(len(set(Mixture(7, 2).draw(14, seed)[1])) == 7 for seed in range(20))


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_the_bayes_error_is_that_of_the_true_model(classes):
    mixture = Mixture(classes, 4)
    X, y = mixture.draw(200_000, seed=1)
    assert 1 - NaiveBayes(variance_floor=1e-9).fit(X, y).score(X, y) == pytest.approx(mixture.bayes_error, abs=0.002)


def test_the_search_finds_any_threshold():
    for threshold in range(4, 3000, 7):
        assert threshold <= first_size(threshold.__le__, 4, 3000) <= threshold * 1.011
    assert first_size(lambda m: False, 4, 3000) is None


@pytest.mark.parametrize(
    "head", [NaiveBayes(variance_floor=1e-9, scaling="none"), LogisticRegression(scaling="none")], ids=repr
)
@pytest.mark.parametrize("seed", range(3))
def test_the_search_agrees_with_a_full_scan_of_the_same_sample(head, seed):
    mixture = Mixture(2, 80)
    found = GrowingSample(head, mixture, seed, 2000).rows_to_converge(0.01)
    scanned = GrowingSample(head, mixture, seed, 2000)
    is_near = {m: scanned.error(m) < mixture.bayes_error + 0.01 for m in range(4, 250)}
    first = min(m for m in is_near if is_near[m])
    assert is_near[found]
    assert not is_near.get(found - 1)
    assert found == first if first <= 64 else first <= found <= 1.3 * first


@pytest.mark.extended
def test_the_preset_runs_and_is_tracked(tmp_path):
    small = ["simulation.classes=2,3", "simulation.dimensions=[60,240]", "simulation.test_rows=2000", "seeds=3"]
    arguments = ["run", "simulation", *(f"--set={setting}" for setting in small), "--out", tmp_path]
    assert "In the simulation, lr needs" in nbl(*arguments)
    table = pq.read_table(tmp_path / "simulation.parquet").to_pandas()
    needed = table.groupby(["head", "dimension"]).m_converged.median()
    assert len(table) == 24
    assert needed["nb", 240] < needed["lr", 60] < needed["lr", 240] / 1.5
    # With three classes, 60 dimensions are too few for the growth to have set in.
    of_two = table.query("classes == 2 and head == 'lr'").groupby("dimension").m_converged.median()
    assert of_two[60] < of_two[240] / 2
    client, runs = tracked_runs(tmp_path)
    (run,) = (run for run in runs if run.info.run_name == "lr / 3 classes / gaussian-mixture / seed 1")
    logged = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "m_converged")}
    assert logged == dict(
        table.query("classes == 3 and head == 'lr' and seed == 1")[["dimension", "m_converged"]].values
    )
    assert len(list((tmp_path / "figures").glob("simulation-*"))) == 4
    assert "Simulating: 24 cached, 0 left" in nbl("plan", *arguments[1:])
