"""Labels that are no random sample give an honest error, or none."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support import correlated, digit_folder, run_on, write

import libnbl
from libnbl.curves.cross_prediction import CrossPrediction
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.selection_bias import selection_bias
from libnbl.curves.targets import Target

X, Y = correlated(3000, 1)
FRESH, TRUTH = correlated(3000, 2)


def in_rounds(first, rounds, each, sign=1):
    """The first rows, and then rounds of the least confident; or of the most confident, with a sign of -1."""
    rows = np.arange(first)
    for _ in range(rounds):
        keys = sign * LogisticRegression(alpha=50).fit(X[rows], Y[rows]).predict_proba(X).max(axis=1)
        keys[rows] = np.inf
        rows = np.append(rows, np.argsort(keys)[:each])
    return rows


def with_pool(rows, **more):
    pool = np.delete(X, rows, axis=0)
    return {"train": {"X": X[rows], "y": Y[rows], **more}, "unlabeled": {"X": pool, "y": np.zeros(len(pool), int)}}


def true_error(results):
    return np.mean(results.probe().predict(FRESH)["label"].to_numpy() != TRUTH.astype(str))


@pytest.mark.parametrize(("head", "evaluation"), [("auto", "auto"), ("lda", "holdout")])
def test_unrecorded_rounds_of_the_least_confident_are_withheld(head, evaluation, tmp_path):
    rows = in_rounds(50, 3, 50 if evaluation == "auto" else 150)
    results = run_on(tmp_path, with_pool(rows), heads=[head], evaluation=evaluation)
    (advice,), table = results.advice.datasets, results.predictions.to_pandas()
    assert np.mean(table.label != table.predicted) > true_error(results) + 0.15
    assert advice.value is None
    assert "harder than the unlabelled" in advice.withheld
    assert results.probe().accepted_share(0.5) == 0


@pytest.mark.parametrize("evaluation", ["auto", "holdout"])
def test_only_the_random_rows_are_scored_and_all_are_trained_on(evaluation, tmp_path):
    rows = in_rounds(600, 2, 300)
    picked = np.where(np.arange(len(rows)) < 600, "random", "model")
    parts = with_pool(rows, picked=picked, groups=np.arange(len(rows)) % 1100)
    results = run_on(tmp_path, parts, shots=None, sizes=[700], evaluation=evaluation)
    listed, features = results.tables["rows"].to_pandas(), results.features().to_pandas().features
    random_rows = {row.tobytes() for row in X[:600].astype(np.float32)}
    assert {row.tobytes() for row in features[listed.scored]} <= random_rows
    assert listed.scored.sum() == pytest.approx(600 if evaluation == "auto" else 120, abs=5)
    assert evaluation == "auto" or not {*listed.unit[listed.scored]} & {*listed.unit[listed.role == "train"]}
    assert len(results.predictions) == len(rows)
    assert results.advice.datasets[0].value == pytest.approx(true_error(results), abs=0.08)


@pytest.mark.parametrize("random", [0, 12])
def test_too_few_random_rows_are_named(random, tmp_path):
    picked = np.where(np.arange(100) < random, "random", "model")
    (advice,) = run_on(tmp_path, {"train": {"X": X[:100], "y": Y[:100], "picked": picked}}).advice.datasets
    assert advice.value is None
    assert f"only {random} of the labelled rows were picked at random" in advice.withheld


def test_a_given_test_part_loses_only_the_rows_that_a_model_picked(tmp_path):
    test = {"X": FRESH[:100], "y": TRUTH[:100], "picked": np.where(np.arange(100) < 70, "random", "model")}
    results = run_on(tmp_path, {"train": {"X": X[:50], "y": Y[:50]}, "test": test})
    (record,) = results.record.datasets.values()
    assert (record.train_rows, record.test_rows, len(results.predictions), record.withheld) == (50, 70, 150, None)


def bias_of(labelled, labels, pool):
    keys = np.arange(len(labels) + len(pool), dtype=np.uint64)
    design = Design(Target(labels.tolist(), len(labels), keys), (len(labels), 0, 0, len(pool)))
    return selection_bias(CrossPrediction(Evaluation(design, np.vstack([labelled, pool])), libnbl.ShrinkageLDA()))


def test_clear_cases_and_a_pool_of_other_things_are_noticed():
    rows = in_rounds(40, 2, 60, sign=-1)
    assert bias_of(X[rows], Y[rows], FRESH) == "easier"
    assert bias_of(X[:200], Y[:200], np.random.default_rng(3).normal(size=(200, 60))) == "unlike"


@pytest.mark.parametrize("pool", ["alike", "unequal", "partly foreign"])
def test_random_labels_are_not_withheld(pool):
    for seed in range(10, 25):
        rows = correlated(800, seed, (0.85, 0.05, 0.05, 0.05) if pool == "unequal" else (0.25,) * 4)[0]
        if pool == "partly foreign":
            rows[::4] = np.random.default_rng(seed).normal(size=(200, 60))
        assert bias_of(*correlated(200, 100 + seed), rows) is None


def test_without_a_head_for_the_pool_an_unreadable_unlabelled_image_does_no_harm(tmp_path):
    root = digit_folder(tmp_path / "photos")
    digit_folder(root / "unlabeled", "abc", start=20, stop=40)
    write(root / "unlabeled" / "cut.png", (root / "one" / "0.png").read_bytes()[:60])
    study = libnbl.Study(datasets=[root], backbones=["pixels"], heads=["nb"], sizes=[30], seeds=1)
    results = libnbl.run(study, out=tmp_path / "out", progress=False)
    assert 0 < results.features()["label"].null_count <= 60
    assert results.advice.datasets[0].withheld is None
