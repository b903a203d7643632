import subprocess
import sys

import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from libnbl import (
    CRF,
    HMM,
    Auto,
    LogisticRegression,
    LogisticRegressionCV,
    NaiveBayes,
    NearestMean,
    SemiSupervised,
    ShrinkageLDA,
)
from libnbl.errors import InputError

CALIBRATED = [NearestMean(), ShrinkageLDA(), LogisticRegressionCV(), SemiSupervised(), Auto()]
HEADS = [
    NaiveBayes(),
    NaiveBayes(variance_floor=1e-9),
    NaiveBayes("bernoulli"),
    LogisticRegression(),
    *CALIBRATED,
    HMM(),
    CRF(),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_passes_scikit_learns_checks(head):
    outcomes = check_estimator(head, on_fail=None)
    assert len(outcomes) > 40
    assert [(each["check_name"], each["exception"]) for each in outcomes if each["status"] == "failed"] == []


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
