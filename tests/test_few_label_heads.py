import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression as ReferenceLogistic
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from support import calibration_error

from libnbl import (
    Auto,
    LogisticRegression,
    LogisticRegressionCV,
    NaiveBayes,
    NearestMean,
    SemiSupervised,
    ShrinkageLDA,
    learning_curve,
)
from libnbl.heads.calibration import HeldOut
from libnbl.heads.labels import Labels

HEADS = [NearestMean(), ShrinkageLDA(), LogisticRegressionCV(), SemiSupervised(), Auto()]


def per_class(y, count):
    return np.concatenate([np.flatnonzero(y == label)[:count] for label in np.unique(y)])


def fitted(head, X, y, rows):
    return head.fit(X[rows], y[rows], **({"pool": np.delete(X, rows, axis=0)} if head.uses_pool else {}))


def assert_proportional(ours, theirs, tolerance):
    ours, theirs = (normalize((each - each.mean(axis=0)).reshape(1, -1)) for each in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


def test_ncm_is_the_nearest_centroid_of_centred_unit_rows(digits):
    X, y, X_test, _ = digits
    X, y = X[per_class(y, 4)], y[per_class(y, 4)]
    reference = NearestCentroid().fit(normalize(X - X.mean(axis=0)), y)
    np.testing.assert_array_equal(
        NearestMean().fit(X, y).predict(X_test), reference.predict(normalize(X_test - X.mean(axis=0)))
    )


@pytest.mark.parametrize("shots", [3, 30])
def test_lda_is_scikit_learns_with_our_shrinkage_in_the_span_and_out_of_it(shots, digits):
    X, y = (part[per_class(digits[1], shots)] for part in digits[:2])
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=64 / (64 + len(y) - 10))
    assert_proportional(ShrinkageLDA().fit(X, y).coef_, reference.fit(normalize(X - X.mean(axis=0)), y).coef_, 1e-9)


def test_lr_cv_is_logistic_regression_at_its_c_and_widens_its_path_either_way(digits):
    X, y = digits[0][:400], digits[1][:400]
    head = LogisticRegressionCV().fit(X, y)
    reference = ReferenceLogistic(alpha=1 / head.C_, tol=1e-10, max_iter=999).fit(normalize(X - X.mean(axis=0)), y)
    assert_proportional(head.coef_, reference.coef_, 3e-3)
    assert LogisticRegressionCV([0.01, 0.04]).fit(X, y).C_ > 1
    noisy = np.where(np.arange(400) % 2, y, np.roll(y, 7))
    assert LogisticRegressionCV([1e3, 4e3]).fit(X, noisy).C_ < 100


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_probabilities_are_calibrated(head):
    random = np.random.default_rng(0)
    y = np.arange(4000) % 5
    X = 0.2 * random.normal(size=(5, 100))[y] + random.normal(size=(4000, 100))
    probabilities = fitted(head, X[:2000], y[:2000], np.arange(200)).predict_proba(X[2000:])
    assert 0.55 < np.mean(probabilities.argmax(axis=1) == y[2000:]) < 0.9
    assert calibration_error(probabilities, y[2000:]) < 0.08


@pytest.mark.parametrize("scale", [0, 1e-9, 1e-3, 1, 1e4, 1e9])
@pytest.mark.parametrize("signal", [-5, 1, 50], ids=["all wrong", "some right", "all right"])
def test_the_temperature_is_the_best_on_a_fine_grid(signal, scale):
    held_out = HeldOut(Labels(np.arange(90) % 4 % 3))
    scores = scale * (signal * np.eye(3)[held_out.truth] + np.random.default_rng(0).normal(size=(90, 3)))

    def loss(factor):
        return -log_softmax(factor * scores + np.log([45, 23, 22]), axis=1)[np.arange(90), held_out.truth].sum()

    factor, loss_per_row = held_out.temper(scores)
    best = min(loss(np.exp(log)) + log**2 / 2 for log in np.linspace(-15, 15, 601))
    assert loss(factor) + np.log(factor) ** 2 / 2 <= best * (1 + 1e-3)
    assert loss_per_row == pytest.approx(loss(factor) / 90, abs=1e-9)


def test_auto_needs_fewer_than_half_the_labels_and_is_never_far_behind(digits):
    heads = {"auto": Auto(), "lr": LogisticRegression(), "lr-cv": LogisticRegressionCV(), "nb": NaiveBayes()}
    table = learning_curve(heads, *digits, shots=[1, 2, 4, 50], seeds=4).to_pandas()
    errors = table.groupby(["head", "m"]).error.mean()
    assert errors["auto", 10] < errors["lr", 20]
    assert errors["auto", 20] < errors["lr", 40]
    assert (errors["auto"] < np.minimum(errors["lr-cv"], errors["nb"]) + 0.01).all()


@pytest.mark.parametrize("head", HEADS, ids=type)
def test_measurements_in_their_own_units_need_no_scaling(head):
    X, y = load_wine(return_X_y=True)
    assert fitted(head, X, y, per_class(y, 20)).score(X, y) > 0.92


@pytest.mark.parametrize("head", HEADS, ids=type)
@pytest.mark.parametrize("width", [3, 40, 100])
@pytest.mark.parametrize("fault", [np.s_[:, -1], np.s_[0, -1]], ids=["a column's unit", "a stray value"])
def test_one_feature_does_not_drown_the_others(head, width, fault):
    y = np.arange(1200) % 2
    X = np.random.default_rng(0).standard_normal((len(y), width), np.float32)
    X[:, :2] += 3 * y[:, None]
    X[fault] *= 1e6
    assert fitted(head, X, y, np.arange(300)).score(X[300:], y[300:]) > 0.93
    if head.takes_tags:
        tags = np.column_stack([y, 1 - y])
        assert head.fit(X[:300], tags[:300]).score(X[300:], tags[300:]) > 0.93


def test_semi_does_not_assume_equal_classes():
    random = np.random.default_rng(0)
    y = np.concatenate([np.arange(6) % 3, random.choice(3, 1500, p=[0.8, 0.15, 0.05])])
    X = 0.9 * random.normal(size=(3, 60))[y] + random.normal(size=(len(y), 60))
    head = fitted(SemiSupervised(), X, y, np.arange(6))
    np.testing.assert_allclose(head.pool_shares_, [0.8, 0.15, 0.05], atol=0.05)
    assert head.score(X, y) > 0.95


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_what_classes_are_called_changes_nothing(head, digits):
    X, y, X_test, _ = digits
    rows = np.arange(60)
    expected = fitted(head, X[:300], y[:300], rows).predict_proba(X_test)
    np.testing.assert_allclose(
        fitted(head, X[:300], 9 - y[:300], rows).predict_proba(X_test)[:, ::-1], expected, atol=0.02
    )
