"""Learning curves on the labels that the chooser asks for."""

import numpy as np
import pyarrow.compute as pc
import pytest
from sklearn.datasets import make_blobs
from sklearn.neighbors import KNeighborsClassifier

import libnbl
from libnbl.curves.active import Chooser
from libnbl.curves.active_design import ActiveDesign
from libnbl.curves.targets import Target
from libnbl.errors import InputError

SIZES = [8, 16, 64, 240]


@pytest.fixture(scope="module")
def blobs():
    X, y = make_blobs([160, 80, 40, 20, 20, 20, 10, 10], 40, cluster_std=5, random_state=0)
    return X[:240], y[:240], X[240:], y[240:]


def study(folder, **keys):
    keys = {"heads": ["lr", "nb"], "sizes": SIZES, "seeds": 2, "sampling": "active", "metric": "error"} | keys
    return libnbl.Study(datasets=[f"features:{folder / 'data'}"], **keys)


@pytest.fixture(scope="module")
def finished(blobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("active")
    (folder / "data").mkdir()
    np.savez(folder / "data" / "train.npz", X=blobs[0], y=blobs[1])
    np.savez(folder / "data" / "test.npz", X=blobs[2], y=blobs[3])
    calls, choose = [], ActiveDesign.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ActiveDesign, "choose", lambda *given: calls.append(given[2]) or choose(*given))
        return folder, libnbl.run(study(folder), out=folder / "out", progress=False), calls


def test_a_curve_is_drawn_on_the_rows_that_the_chooser_asks_for(blobs):
    X, y, X_test, y_test = blobs
    chooser, rows = Chooser(X), np.zeros(0, int)
    for _ in range(3):
        rows = np.append(rows, chooser.next_batch(rows, y[rows], 10, seed=1).rows)
    head = KNeighborsClassifier(1)
    table = libnbl.learning_curve({"1-nn": head}, *blobs, sizes=[1, 4, 25], seeds=2, sampling="active")
    expected = [1 - head.fit(X[rows[:m]], y[rows[:m]]).score(X_test, y_test) for m in (1, 4, 25)]
    assert table.filter(pc.field("seed") == 1)["error"].to_pylist() == pytest.approx(expected)


def test_no_fold_chooses_or_sees_a_row_that_it_scores(blobs):
    X, y = blobs[0][:100], blobs[1][:100] % 2
    target = Target(y.tolist(), 100, np.arange(100, dtype=np.uint64))
    design = ActiveDesign(target, (100, 0, 0, 0), sampling="active", sizes=[20])
    orders, spoilt = design.choose(X, 0), X.copy()
    assert not any(set(order) & set(fold.test) for order, fold in zip(orders, design.folds(0), strict=True))
    spoilt[design.folds(0)[0].test] = 0
    assert design.choose(spoilt, 0)[0].tolist() == orders[0].tolist()


def test_a_study_chooses_once_for_each_seed_and_beats_random_labels(finished):
    _, results, calls = finished
    assert sorted(calls) == [0, 1]
    assert not results.problems

    def mean_error(table, m):
        return pc.mean(table.filter(pc.field("m") == m)["error"]).as_py()

    assert mean_error(results.table, 16) < mean_error(results.tables["random_labels"], 16) / 2
    assert mean_error(results.table, 240) == mean_error(results.tables["random_labels"], 240)


def test_the_report_shows_the_saving_and_withholds_the_forecast(finished):
    folder, _, _ = finished
    (assessment,) = libnbl.load(folder / "out").assessments.values()
    assert assessment.estimate
    assert "flattens too early" in assessment.forecast
    assert "times as many as chosen ones" in (folder / "out" / "report.html").read_text()


def test_stored_fits_serve_a_shorter_curve_but_not_other_sampling(finished):
    folder, _, _ = finished

    def fits_left(**keys):
        return libnbl.plan(study(folder, **keys), out=folder / "out").table["fits_left"][0].as_py()

    assert not libnbl.plan(study(folder), out=folder / "out").has_work
    assert fits_left(sizes=[8, 16]) == 0
    assert fits_left(sampling="stratified") == 12  # Only the fit on all rows is the same.


def test_tags_are_refused(blobs):
    X, y, X_test, y_test = blobs
    with pytest.raises(InputError, match="active sampling needs one class for each row"):
        libnbl.learning_curve(
            {"nb": libnbl.NaiveBayes()}, X, np.eye(8)[y], X_test, np.eye(8)[y_test], sampling="active"
        )
