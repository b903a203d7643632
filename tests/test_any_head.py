"""Heads that are not linear: `knn`, and any scikit-learn classifier that a study names."""

import json
import pickle
import sys

import numpy as np
import pytest
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from support import nbl

import libnbl
from libnbl import InputError, KNearestNeighbours, Study, learning_curve
from libnbl.cli import main
from libnbl.heads import make_head, scorers
from libnbl.heads.external import ExternalHead
from libnbl.heads.head import NotSavable

RIDGE = "python:sklearn.linear_model.RidgeClassifier"
OWN_MODULE = """
from pathlib import Path
from sklearn.naive_bayes import GaussianNB
Path(__file__).with_name("imported").touch()
class Mine(GaussianNB):
    pass
"""


def dino_vote():
    return KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))


@pytest.fixture(scope="module")
def studied(tmp_path_factory, digits):
    """A study file with its data and its own module beside it, which is run from another folder."""
    folder = tmp_path_factory.mktemp("any_head")
    (folder / "data").mkdir()
    np.savez(folder / "data/train.npz", X=digits[0][:300], y=digits[1][:300])
    np.savez(folder / "data/test.npz", X=digits[2][:200], y=digits[3][:200])
    (folder / "my_heads.py").write_text(OWN_MODULE)
    (folder / "study.toml").write_text(f"""
        datasets = ["features:data"]
        heads = [
            "knn", "python:my_heads.Mine", {{ name = "python:sklearn.svm.SVC", C = 10 }},
            {{ name = "{RIDGE}", alpha = 30, scaling = "standard" }},
        ]
        sizes = [300]
        seeds = 1
    """)
    return libnbl.run(folder / "study.toml", out=folder / "out", progress=False)


def test_knn_votes_as_scikit_learn_does_across_blocks(monkeypatch):
    monkeypatch.setattr(scorers, "_BLOCK_SIMILARITIES", 1)
    random = np.random.default_rng(0)
    X, y = random.normal(size=(400, 12)), random.choice(list("abcd"), 400)
    ours, theirs = (each.fit(X[:300], y[:300]) for each in (KNearestNeighbours(), dino_vote()))
    np.testing.assert_allclose(ours.predict_proba(X[300:]), theirs.predict_proba(X[300:]), atol=1e-12)
    assert ours.predict(X[300:]).tolist() == theirs.predict(X[300:]).tolist()


def test_named_heads_score_and_are_saved_as_scikit_learn_would_have_them(studied, digits):
    X, y, X_test, y_test = digits[0][:300], digits[1][:300], digits[2][:200], digits[3][:200]
    ridge = make_pipeline(StandardScaler(), RidgeClassifier(alpha=30))
    rows = {row["head"]: row for row in studied.table.to_pylist()}
    for label, reference in {"knn": dino_vote(), "SVC": SVC(C=10), "RidgeClassifier": ridge}.items():
        assert rows[label]["error"] == pytest.approx(1 - reference.fit(X, y).score(X_test, y_test))
        assert (rows[label]["log_loss"] is None) == (label != "knn")
        if label != "knn":
            expected = metrics.roc_auc_score(np.eye(10)[y_test], reference.decision_function(X_test))
            assert rows[label]["auroc"] == pytest.approx(expected, abs=1e-4)
        if label != "SVC":
            expected = reference.fit(np.vstack([X, X_test]), np.append(y, y_test)).predict(digits[2][200:])
            assert studied.probe(head=label).predict(digits[2][200:])["label"].to_pylist() == list(map(str, expected))


def test_a_head_that_needs_a_pickle_is_no_failure_and_its_substitute_is_named(studied, tmp_path, capsys):
    (advice,) = json.loads((studied.folder / "advice.json").read_text())["datasets"]
    assert (advice["head"], advice["saved"], advice["saved_head"], studied.problems) == ("SVC", False, "knn", [])
    assert len(studied.predictions) == 500
    with pytest.raises(InputError, match=r"SVC was not saved.*pickle"):
        studied.probe(head="SVC")
    test_file = studied.folder.parent / "data/test.npz"
    assert main(["predict", str(studied.folder), str(test_file), f"--output={tmp_path}/out.csv"]) == 0
    for text in (advice["note"], "".join(capsys.readouterr()), (studied.folder / "report.html").read_text()):
        assert "SVC was not saved" in text
        assert "predict uses knn" in text


def test_opening_results_imports_nothing_that_they_name(studied, monkeypatch):
    mark = studied.folder.parent / "imported"
    mark.unlink()
    monkeypatch.syspath_prepend(mark.parent)
    monkeypatch.setattr("libnbl.heads.imported._OWN_MODULES", {})
    results = libnbl.load(studied.folder)
    results.probe().predict(results.features()[:2])
    assert main(["report", str(studied.folder)]) == 0
    assert not mark.exists()
    assert "my_heads" not in sys.modules


def test_the_identity_follows_the_source_and_a_worker_refuses_other_code(tmp_path, digits):
    def head(**parameters):
        return make_head("python:edited.Mine", {"module_folder": str(tmp_path), **parameters})

    (tmp_path / "edited.py").write_text(OWN_MODULE)
    first, sent = head().identity(), pickle.dumps(head())
    assert first == head().identity() != head(var_smoothing=0.1).identity()
    pickle.loads(sent).fit_rows(*digits[:2], np.arange(50))
    (tmp_path / "edited.py").write_text(OWN_MODULE.replace("pass", "changed = True"))
    assert head().identity() != first
    assert head().fit_rows(*digits[:2], np.arange(50)).fitted_.changed
    with pytest.raises(InputError, match="another version here"):
        pickle.loads(sent).fit_rows(*digits[:2], np.arange(50))


def test_the_identity_follows_a_module_in_another_folder(tmp_path, monkeypatch):
    (tmp_path / "heads").mkdir()
    (tmp_path / "heads" / "derived.py").write_text("from far_base import Mine")
    monkeypatch.syspath_prepend(tmp_path)
    identities = []
    for body in ("pass", "pass", "changed = True"):
        (tmp_path / "far_base.py").write_text(OWN_MODULE.replace("pass", body))
        identities.append(make_head("python:derived.Mine", {"module_folder": str(tmp_path / "heads")}).identity())
    assert identities[0] == identities[1] != identities[2]


def test_nested_estimators_are_built_and_seeded(digits):
    forest = {"name": "python:sklearn.ensemble.RandomForestClassifier", "n_estimators": 3}
    steps = [["scale", "python:sklearn.preprocessing.StandardScaler"], ["forest", forest]]
    fitted = make_head("python:sklearn.pipeline.Pipeline", {"steps": steps}).fit_rows(*digits[:2], np.arange(200))
    expected = make_pipeline(StandardScaler(), RandomForestClassifier(3, random_state=0))
    expected.fit(digits[0][:200], digits[1][:200])
    np.testing.assert_allclose(np.exp(fitted.predict_rows(digits[2])[1]), expected.predict_proba(digits[2]))


def test_weights_that_do_not_give_the_predictions_are_not_saved(digits):
    # With three classes, the weights of the three pairs have the shape of a weight per class.
    fitted = ExternalHead(SVC(kernel="linear")).fit_rows(digits[0], digits[1] % 3, np.arange(100))
    with pytest.raises(NotSavable):
        fitted.scorer()


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("python:SVC", "must have the form python:MODULE.Class"),
        ("python:no_such_module.SVC", "cannot import no_such_module"),
        ("python:sklearn.svm.SCV", "did you mean .*SVC"),
        ("python:pathlib.Path", "has no fit"),
        ("python:sklearn.svm.SVR", "not a classifier"),
        ({"name": RIDGE, "alfa": 1}, "did you mean alpha"),
        ({"name": RIDGE, "alpha": -1}, "'alpha' parameter of RidgeClassifier"),
        ({"name": "knn", "k": 2.5}, "whole number"),
    ],
)
def test_a_bad_head_is_refused_in_one_line(head, message):
    with pytest.raises(InputError, match=message) as caught:
        Study(datasets=["digits"], heads=[head])
    assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_a_deprecated_parameter_still_works_and_is_reported_once(digits, tmp_path):
    np.savez(tmp_path / "rows.npz", X=digits[0][:150] / 16, y=digits[1][:150])
    name = "python:sklearn.linear_model.LogisticRegression"
    heads = f'[{{ name = "{name}", label = "old", C = 0.1 }}, {{ name = "{name}", label = "new", alpha = 10 }}]'
    output = nbl("run", "--dataset=rows.npz", f"--set=heads={heads}", "--set=seeds=1", "--set=sizes=50", cwd=tmp_path)
    assert output.count("was deprecated") == output.count(f"{name}: 'C' was deprecated") == 1
    old, new = libnbl.load(tmp_path / "runs" / "rows").table["log_loss"].to_pylist()
    assert old == pytest.approx(new, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "penalty"),
    [(libnbl.LogisticRegression, {"C": 0.1}), (LogisticRegression, {"alpha": 10})],
    ids=["ours", "external"],
)
def test_class_weights_are_keyed_by_name(kind, penalty, digits):
    X, y, X_test, y_test = digits[0][:200] / 16, digits[1][:200] % 3 + 1, digits[2] / 16, digits[3] % 3 + 1
    head = kind(**penalty, tol=1e-9, class_weight={1: 30.0})
    head.scaling = "none"
    (row,) = learning_curve({"weighted": head}, X, y, X_test, y_test, sizes=[200], seeds=1).to_pylist()
    assert row["error"] == pytest.approx(1 - head.fit(X, y).score(X_test, y_test))
    with pytest.raises(InputError, match="unknown class in class_weight '0'"):
        learning_curve({"weighted": kind(class_weight={0: 2.0})}, X, y, X_test, y_test)
