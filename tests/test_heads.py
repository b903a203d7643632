import doctest
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import check_estimator

import libnbl
from libnbl import (
    CRF,
    HMM,
    Auto,
    KNearestNeighbours,
    LogisticRegression,
    LogisticRegressionCV,
    NaiveBayes,
    NearestMean,
    SemiSupervised,
    ShrinkageLDA,
)
from libnbl.errors import InputError
from libnbl.heads import HEADS as NAMED
from libnbl.heads import make_head
from libnbl.solvers.logistic_path import LogisticPath

CALIBRATED = [NearestMean(), ShrinkageLDA(), LogisticRegressionCV(), SemiSupervised(), Auto()]
HEADS = [
    NaiveBayes(),
    NaiveBayes(variance_floor=1e-9),
    NaiveBayes("bernoulli"),
    LogisticRegression(),
    *CALIBRATED,
    KNearestNeighbours(k=1000),  # With fewer, a repeated row takes the place of another neighbour.
    HMM(),
    CRF(),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_passes_scikit_learns_checks(head):
    # The check of weights against repeated rows compares seven digits.
    outcomes = check_estimator(
        LogisticRegression(tol=1e-20) if type(head) is LogisticRegression else head, on_fail=None
    )
    assert len(outcomes) > 40
    failed = {each["check_name"]: each["exception"] for each in outcomes if each["status"] == "failed"}
    if head in CALIBRATED:  # Repeated rows fall into other inner folds than one weighted row does.
        failed.pop("check_sample_weight_equivalence_on_dense_data")
    assert failed == {}


@pytest.mark.parametrize("head", [NaiveBayes(), NaiveBayes(variance_floor=1e-9), LogisticRegression()], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_feature_has_no_effect(head, dtype, digits):
    X, y, X_test, _ = (part[:300].astype(dtype) for part in digits)
    plain = head.fit(X / 16, y).predict_proba(X_test / 16)
    padded = head.fit(np.insert(X / 16, 0, 0.3, axis=1), y).predict_proba(np.insert(X_test / 16, 0, 9, axis=1))
    np.testing.assert_allclose(padded, plain, atol=5e-3)


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_one_row_per_class_and_text_labels(head):
    X, y = np.eye(3), ["cat", "=1+1", "dog"]
    assert head.fit(X, y).predict(X).tolist() == y
    np.testing.assert_allclose(head.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (LogisticRegression(C=0), "C of LogisticRegression must be a number above 0, not 0"),
        (LogisticRegression(C=float("nan")), "C of"),
        (LogisticRegression(max_iter=1.5), "max_iter"),
        (LogisticRegressionCV([1, -1]), "Cs of"),
        (NaiveBayes("normal"), "one of gaussian, bernoulli"),
        (NaiveBayes(variance_floor=-1), "variance_floor"),
        (NaiveBayes(scaling="minmax"), "min-max"),
        (Auto(class_weight="equal"), "class_weight of Auto"),
        (LogisticRegressionCV(class_weight={0: -1}), "class_weight of"),
    ],
)
def test_a_bad_parameter_is_named(head, message):
    with pytest.raises(InputError, match=message):
        head.fit(np.eye(2), [0, 1])


def test_the_library_loads_no_heavy_dependency():
    code = (
        "import sys; from libnbl import NaiveBayes, LogisticRegression, learning_curve;"
        "print(sorted({'torch', 'ray', 'mlflow', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", libnbl.__all__)
def test_the_examples_of_an_exported_name_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported, runner = getattr(libnbl, name), doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(exported, name, globs={}):
        runner.run(example)
    assert runner.failures == 0
    if exported in NAMED.values():
        assert runner.tries > 0
        assert all(f"{word} : " in exported.__doc__ for word in (*exported().get_params(), "classes_"))


@pytest.mark.parametrize(
    ("raised", "changed"),
    [
        (LogisticPath, {"lr", "lr-cv", "auto", "crf"}),
        (LogisticRegression, {"lr", "lr-cv", "auto", "crf"}),
        (LogisticRegressionCV, {"lr-cv", "auto"}),
        (NaiveBayes, {"nb", "auto", "hmm"}),
        (ShrinkageLDA, {"lda", "auto"}),
        (SemiSupervised, {"semi", "auto"}),
        (Auto, {"auto"}),
    ],
)
def test_a_raised_version_changes_the_identity_of_what_rests_on_it(raised, changed, monkeypatch):
    names = ["nb", "lr", "lr-cv", "ncm", "lda", "semi", "auto", "hmm", "crf"]
    before = {name: make_head(name, {}).identity() for name in names}
    monkeypatch.setattr(raised, "version", raised.version + 1)
    assert {name for name in names if make_head(name, {}).identity() != before[name]} == changed


def test_heads_whose_results_are_unchanged_keep_the_identity_of_stored_fits():
    parameters = {
        "alpha": 1,
        "distribution": "gaussian",
        "scaling": "min-max",
        "threshold": 0,
        "variance_floor": "auto",
    }
    assert NaiveBayes().identity() == {"class": "NaiveBayes", "version": 1, "parameters": parameters}
    for head in (NearestMean(), ShrinkageLDA(), SemiSupervised()):
        raised = {"version": 2, "depends_on": {"CalibratedHead": 2}}
        assert head.identity() == {"class": type(head).__name__, "parameters": {}} | raised
    weights = [None, "balanced", {np.int64(0): 2}, {0: 3}]
    assert len({json.dumps(NaiveBayes(class_weight=each).identity()) for each in weights}) == 4


@pytest.mark.parametrize("head", [*HEADS, NaiveBayes(variance_floor=0.1, class_weight="balanced")], ids=repr)
def test_fit_rows_is_a_fit_on_scaled_rows_and_predict_rows_gives_its_probabilities(head, digits):
    X, y, X_test, _ = digits
    rows, lengths = np.arange(0, 300, 2), np.full(30, 5)
    X_test, context = X_test[:150], {"lengths": lengths} if head.uses_sequences else {}
    scale = MinMaxScaler().fit(X[rows]).transform if getattr(head, "scaling", None) == "min-max" else np.copy
    expected = clone(head).fit(scale(X[rows]), y[rows] + 5, **context)
    fitted = clone(head).fit_rows(X, y + 5, rows, lengths=lengths)
    indices, scores = fitted.predict_rows(X_test, lengths)
    np.testing.assert_array_equal(indices + 5, expected.predict(scale(X_test), **context))
    np.testing.assert_allclose(softmax(scores, axis=1), expected.predict_proba(scale(X_test), **context), atol=1e-5)


@pytest.fixture(scope="module")
def many_classes():
    random, y = np.random.default_rng(0), np.arange(16_000) % 8000
    return 20 * random.normal(size=(8000, 8))[y] + random.normal(size=(len(y), 8)), y


@pytest.mark.parametrize("head", [NaiveBayes(), Auto()], ids=repr)
@pytest.mark.slow
def test_very_many_classes_never_take_a_score_for_every_row(head, many_classes):
    X, y = many_classes
    tracemalloc.start()
    accuracy = head.fit(X, y).score(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.99
    assert peak < 0.8 * 8 * len(y) * len(head.classes_)


@pytest.mark.parametrize("head", [LogisticRegression(), LogisticRegressionCV(), SemiSupervised()], ids=repr)
def test_a_head_that_needs_those_scores_names_its_limit(head, many_classes):
    with pytest.raises(InputError, match=r"at most 50,000,000 rows x classes .* not 16,000 x 8,000"):
        head.fit(*many_classes)
    head.check_size(1_281_167, 2048, 1000)
