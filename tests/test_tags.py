"""Several labels for each row: the estimators, the subsets, the metrics, and a whole study."""

import csv

import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image
from scipy.special import expit
from sklearn import linear_model, metrics
from sklearn.base import clone
from sklearn.datasets import make_multilabel_classification
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import MultiLabelBinarizer, minmax_scale
from sklearn.svm import LinearSVC

import libnbl
from libnbl import InputError, LogisticRegression, NaiveBayes, learning_curve
from libnbl.cli import main
from libnbl.curves.targets import Tags
from libnbl.datasets import open_dataset
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.tags import write_tags, written_tags
from libnbl.heads import make_head

TAKE_TAGS = ["nb", "lr", "lr-cv", "ncm", "lda", "auto", "knn"]
COLOURS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def tagged():
    X, Y = make_multilabel_classification(700, 40, n_classes=4, length=150, random_state=0)
    X = minmax_scale(X) + np.random.default_rng(0).normal(0, 0.01, X.shape)
    return X[:300], Y[:300], X[300:], Y[300:]


def objective(X, Y, weights, intercepts, C, costs=1):
    scores = X @ weights.T + intercepts
    return C * np.sum(costs * np.logaddexp(0, np.where(Y, -scores, scores))) + np.sum(weights**2) / 2


@pytest.mark.parametrize(
    ("rows", "tags", "C", "dtype", "class_weight"),
    [(300, 4, 1, np.float32, None), (25, 2, 100, np.float64, "balanced"), (300, 3, 1e4, np.float64, None)],
)
def test_lr_reaches_the_objective_of_scikit_learns_one_vs_rest(rows, tags, C, dtype, class_weight, tagged):
    X, Y = tagged[0][:rows].astype(dtype), tagged[1][:rows, :tags]
    ours = LogisticRegression(C, class_weight=class_weight).fit(X, Y)
    peer = linear_model.LogisticRegression(alpha=1 / C, class_weight=class_weight, solver="newton-cholesky", tol=1e-10)
    fits = OneVsRestClassifier(peer).fit(X.astype(float), Y).estimators_
    costs = 0.5 / np.where(Y, Y.mean(axis=0), 1 - Y.mean(axis=0)) if class_weight else 1
    best = objective(
        X, Y, np.vstack([fit.coef_ for fit in fits]), np.hstack([fit.intercept_ for fit in fits]), C, costs
    )
    assert ours.converged_
    assert objective(X, Y, ours.coef_, ours.intercept_, C, costs) == pytest.approx(best, rel=1e-4)


def test_lr_claims_convergence_only_at_the_minimum_of_badly_scaled_features(tagged):
    X, Y = tagged[0] * np.logspace(-3, 5, 40), tagged[1]
    fits = [LogisticRegression(tol=1e-9).fit(X, column) for column in Y.T]
    best = objective(X, Y, np.vstack([fit.coef_ for fit in fits]), np.hstack([fit.intercept_ for fit in fits]), 1)
    together = LogisticRegression().fit(X, Y)
    assert together.converged_
    assert objective(X, Y, together.coef_, together.intercept_, 1) == pytest.approx(best, rel=1e-4)
    with pytest.warns(UserWarning, match="did not converge"):
        assert not LogisticRegression(max_iter=3).fit(X, Y).converged_


@pytest.mark.parametrize(
    "head", [NaiveBayes(), NaiveBayes("bernoulli", threshold=0.4, class_weight="balanced")], ids=repr
)
def test_naive_bayes_is_one_fit_of_two_classes_for_each_tag(head, tagged):
    X, Y, X_test, _ = tagged
    weights = np.arange(len(X)) % 3
    expected = [clone(head).fit(X, column, weights).decision_function(X_test) for column in Y.T]
    np.testing.assert_allclose(clone(head).fit(X, Y, weights).decision_function(X_test).T, expected, atol=1e-8)


def test_knn_votes_on_each_tag_as_scikit_learn_does(tagged):
    X, Y, X_test, _ = tagged
    peer = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    expected = np.array(peer.fit(X, Y).predict_proba(X_test))[:, :, 1].T
    np.testing.assert_allclose(libnbl.KNearestNeighbours().fit(X, Y).predict_proba(X_test), expected, atol=1e-12)


@pytest.mark.parametrize("name", ["lr-cv", "lda", "auto"])
def test_the_few_label_heads_rival_a_tuned_one_vs_rest(name, tagged):
    X, Y, X_test, Y_test = tagged

    def loss(probabilities):
        return metrics.log_loss(Y_test.ravel(), probabilities.ravel())

    peers = (OneVsRestClassifier(linear_model.LogisticRegression(alpha=1 / C, max_iter=500)) for C in (1, 10, 100))
    best = min(loss(peer.fit(X, Y).predict_proba(X_test)) for peer in peers)
    assert loss(make_head(name, {}).fit(X, Y).predict_proba(X_test)) < 1.15 * best


@pytest.mark.parametrize("name", TAKE_TAGS)
@pytest.mark.parametrize("rows", [1, 2, 12])
def test_a_tag_that_never_varies_or_has_one_row_is_no_failure(name, rows, tagged):
    X = tagged[0][:rows]
    Y = np.column_stack([np.zeros(rows), np.ones(rows), np.arange(rows) == 0, np.arange(rows) % 2])
    head = make_head(name, {"class_weight": "balanced"}).fit(X, Y)
    assert np.isfinite(head.predict_proba(tagged[2])).all()
    assert (head.predict(tagged[2])[:, :2] == [0, 1]).all()


@pytest.mark.parametrize("head", [LogisticRegression(tol=1e-10, scaling="none"), LinearSVC()], ids=repr)
def test_the_metrics_of_a_curve_are_scikit_learns(head, tagged):
    X, Y, X_test, Y_test = tagged
    (row,) = learning_curve({"head": head}, *tagged, sizes=[300], seeds=1).to_pylist()
    peer = OneVsRestClassifier(head).fit(X, Y)
    predicted, scores = peer.predict(X_test), peer.decision_function(X_test)
    expected = {
        "error": metrics.hamming_loss(Y_test, predicted),
        "balanced_error": 1 - np.mean(list(map(metrics.balanced_accuracy_score, Y_test.T, predicted.T))),
        "macro_f1": metrics.f1_score(Y_test, predicted, average="macro"),
        "mean_average_precision": metrics.average_precision_score(Y_test, scores),
        "auroc": metrics.roc_auc_score(Y_test, scores),
    }
    if hasattr(head, "predict_proba"):
        expected["log_loss"] = metrics.log_loss(Y_test.ravel(), expit(scores).ravel())
    assert (row["log_loss"] is not None) == ("log_loss" in expected)
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_small_subsets_have_every_tag_and_large_ones_keep_the_rare_ones_shares():
    flags = np.random.default_rng(0).random((2000, 8)) < [0.99, 0.5, 0.3, 0.1, 0.05, 0.01, 0.005, 0.002]
    sampler = Tags(flags, 2000, np.arange(2000, dtype=np.uint64)).sampler("stratified", False)
    for seed in range(10):
        small, large = sampler.subset(10, seed), sampler.subset(500, seed)
        assert flags[small].any(axis=0).all()
        assert not flags[small].all(axis=0).any()
        assert set(small) < set(large)
        # A common tag is shared among the strata of rarer ones, so only the rare ones keep their counts.
        np.testing.assert_allclose(flags[large, 5:].sum(axis=0), flags[:, 5:].sum(axis=0) / 4, atol=1)


def test_what_cannot_take_tags_is_refused(tagged):
    X, Y, X_test, Y_test = tagged
    with pytest.raises(InputError, match="the head semi takes one class for each row"):
        learning_curve({"semi": libnbl.SemiSupervised()}, *tagged)
    with pytest.raises(InputError, match="shots do not apply"):
        learning_curve({"nb": NaiveBayes()}, *tagged, shots=[1])
    with pytest.raises(InputError, match="y_test must have too"):
        learning_curve({"nb": NaiveBayes()}, X, Y, X_test, Y_test[:, :2])
    with pytest.raises(InputError, match="must be 0 or 1"):
        NaiveBayes().fit(X, 2 * Y)


@pytest.mark.parametrize("tags", [[], ["a", "b c"], ["a;b", "c"], ["[x]"], ["[é", "]"]])
def test_written_tags_are_read_back_from_a_table(tags, tmp_path):
    assert written_tags(write_tags(tags)) == tags
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["x", "label"], [0.5, write_tags(tags)], [1.5, "p"], [2.5, "q"]])
    found = open_dataset(f"features:{tmp_path}/rows.csv", ReadOptions(tag_separator=";"))
    assert Tags.as_written(found.rows["label"])[0].as_py() == write_tags(tags)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noisy pictures whose tags are their bright channels. One more tag has a single row, and 60 have no label."""
    folder, random = tmp_path_factory.mktemp("tags") / "photos", np.random.default_rng(0)
    folder.mkdir()
    flags, lines = random.random((210, 3)) < [0.5, 0.3, 0.15], [["file", "tags"]]
    for number, row in enumerate(flags):
        pixels = random.normal(80 + 60 * row[::-1] + random.normal(0, 20, 3), 15, (8, 8, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        lines.append([f"{number}.png", write_tags([*np.compress(row, COLOURS).tolist(), *["unique"] * (number == 0)])])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines[:151])
    return folder


def run_on(table, out, **keys):
    dataset = {"name": str(table), "tag_separator": ";", "find_copies": False}
    return libnbl.run(libnbl.Study(datasets=[dataset], backbones=["pixels"], seeds=2, **keys), out=out, progress=False)


def flags_of(labels):
    return MultiLabelBinarizer(classes=[*COLOURS, "unique"]).fit_transform(map(written_tags, labels.to_pylist()))


def test_a_study_advises_reports_and_predicts_a_table_that_can_be_studied_again(photos, tmp_path):
    heads = ["auto", "knn", "python:sklearn.linear_model.RidgeClassifier"]
    results = run_on(photos / "labels.csv", tmp_path / "out", heads=heads, sizes=[10, 100])
    (advice,), predictions = results.advice.datasets, results.predictions
    truth, predicted = flags_of(predictions["label"]), flags_of(predictions["predicted"])
    assert (results.problems, len(predictions), advice.metric) == ([], 150, "error")
    assert advice.baseline == pytest.approx(np.minimum(truth.mean(axis=0), 1 - truth.mean(axis=0)).mean(), abs=0.01)
    assert advice.low < metrics.hamming_loss(truth, predicted) < advice.high < advice.baseline
    assert np.mean(predictions["confidence"]) == pytest.approx(metrics.accuracy_score(truth, predicted), abs=0.1)
    page = (tmp_path / "out/report.html").read_text()
    assert f"{100 * metrics.recall_score(truth[:, 2], predicted[:, 2]):.0f} %" in page
    assert ("Tag by tag" in page, "Confusion matrix" in page) == (True, False)

    rows = results.features().filter(pc.field("role") != "pool")
    X, Y = np.stack(rows["features"].to_numpy()), flags_of(rows["label"])
    for head, peer in (("knn", libnbl.KNearestNeighbours()), ("RidgeClassifier", linear_model.RidgeClassifier())):
        found = results.probe(head=head).predict(X + 0.01)
        assert flags_of(found["label"]).tolist() == peer.fit(X, Y).predict(X + 0.01).tolist()
        assert (np.array(found["probability_red"]) > 0.5).tolist() == flags_of(found["label"])[:, 2].tolist()

    assert main(["predict", str(tmp_path / "out"), str(photos), f"--output={tmp_path}/new.csv", "--accuracy=0.5"]) == 0
    options = ReadOptions(tag_separator=";", images=str(photos))
    again = open_dataset(f"table:{tmp_path}/new.csv", options)
    assert (set(COLOURS) <= set(again.tags), len(again.rows), again.rows["label"].null_count) == (True, 210, 0)


@pytest.mark.parametrize("metric", ["error", "balanced_error"])
def test_a_holdout_takes_rare_combinations_and_its_curve_is_that_of_the_fits(metric, photos, tmp_path):
    results = run_on(photos / "labels.csv", tmp_path, heads=["lr"], sizes=[100], evaluation="holdout", metric=metric)
    (assessment,) = results.assessments.values()
    assert (results.problems, assessment.unscored_classes) == ([], ["unique"])
    assert assessment.error_on_all_rows.value == pytest.approx(np.mean(results.table[metric]))
