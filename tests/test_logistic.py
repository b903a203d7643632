import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression as Reference

from libnbl import LogisticRegression

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning:libnbl")


def objective(model, X, y, C):
    weights = model.coef_.astype(np.float64)
    scores = X.astype(np.float64) @ weights.T + model.intercept_
    if len(weights) == 1:
        scores = np.column_stack([np.zeros(len(X)), scores])
    return C * (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum() + (weights**2).sum() / 2


def assert_reaches_the_minimum(X, y, C, solver="newton-cg"):
    ours = LogisticRegression(C).fit(X, y)
    # The objective does not depend on the origin, and the reference converges better from the mean.
    centred = X - X.mean(axis=0, dtype=np.float64)
    best = Reference(alpha=1 / C, solver=solver, tol=1e-10, max_iter=2000).fit(centred, y)
    assert ours.converged_
    assert (ours.coef_.shape, ours.intercept_.shape) == (best.coef_.shape, best.intercept_.shape)
    assert objective(ours, X, y, C) <= objective(best, centred, y, C) * (1 + 1e-4)


def features(seed, rows, width, classes):
    """Correlated, sparse and non-negative, like a network's."""
    random = np.random.default_rng(seed)
    y = np.concatenate([np.arange(classes), random.choice(classes, rows, p=random.dirichlet([2] * classes))])
    hidden = random.normal(size=(classes, 12))[y] * 0.7 + random.normal(size=(len(y), 12))
    return np.maximum(
        0, hidden @ random.normal(size=(12, width)) / 3 + random.normal(size=(len(y), width)) / 2 - 0.5
    ), y


@pytest.mark.filterwarnings("ignore")
@given(
    seed=st.integers(0, 1000),
    rows=st.sampled_from([0, 10, 60, 400]),
    width=st.sampled_from([1, 8, 70, 300]),
    classes=st.sampled_from([2, 3, 12]),
    C=st.sampled_from([1e-3, 0.2, 20, 1e4]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_reaches_scikit_learns_minimum(seed, rows, width, classes, C, dtype):
    X, y = features(seed, rows, width, classes)
    assert_reaches_the_minimum(X.astype(dtype), y, C)


@pytest.mark.parametrize(("rows", "width", "classes"), [(3000, 600, 4), (300, 1500, 30), (1500, 300, 40)])
def test_reaches_it_at_sizes_that_take_the_other_paths(rows, width, classes):
    X, y = features(0, rows, width, classes)
    assert_reaches_the_minimum(X.astype(np.float32), y, 0.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [25, 500])
def test_raw_features_of_any_scale_and_repeated_rows(rows):
    X, y = features(1, rows, 40, 3)
    X = X * np.logspace(-3, 3, 40) + 50
    assert_reaches_the_minimum(np.vstack([X, X[:9]]), np.concatenate([y, y[:9]]), 1.0, "newton-cholesky")


@pytest.mark.parametrize("C", [1, 100, 1e4])
def test_classes_that_one_step_can_part_still_reach_the_minimum(C):
    random, y = np.random.default_rng(0), np.arange(300) % 150
    X = np.maximum(0, random.normal(size=(150, 128))[y] / 2 + random.normal(size=(300, 128)) * 2)
    assert_reaches_the_minimum(X.astype(np.float32), y, C)


@pytest.mark.parametrize("shift", [0, 1000])
def test_a_fit_leaves_its_input_alone_and_holds_at_most_one_copy(shift):
    X, y = features(0, 10_000, 1000, 3)
    X = (X + shift).astype(np.float32)
    X.flags.writeable = False
    tracemalloc.start()
    LogisticRegression().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (1.5 if shift else 0.5) * X.nbytes


@pytest.mark.parametrize("classes", [2, 10])
def test_a_tight_tolerance_gives_scikit_learns_weights(classes, digits):
    X, y = digits[0][:400] / 16, digits[1][:400] % classes
    ours = LogisticRegression(0.5, tol=1e-13).fit(X, y)
    theirs = Reference(alpha=2, solver="newton-cg", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-4)


def test_stopping_early_is_said(digits):
    with pytest.warns(ConvergenceWarning, match="2 iterations"):
        head = LogisticRegression(100, max_iter=2).fit(*digits[:2])
    assert (head.converged_, head.n_iter_) == (False, 2)


def test_features_with_no_information_give_the_class_shares():
    head = LogisticRegression().fit(np.ones((10, 4)), [0] * 7 + [1] * 2 + [2])
    np.testing.assert_allclose(head.predict_proba(np.ones((1, 4))), [[0.7, 0.2, 0.1]], atol=1e-3)
