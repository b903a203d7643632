"""The logistic solver on badly scaled data, against a plain float64 Newton solver."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

from libnbl import CRF, LogisticRegression
from libnbl.heads.labels import Labels
from libnbl.heads.tag_labels import TagLabels
from libnbl.solvers import newton
from libnbl.solvers.duality import lower_bound
from libnbl.solvers.logistic_path import LogisticPath

KINDS = ["heavy tails", "column scales", "outlier rows", "offsets", "near-separable", "everything"]


def badly_scaled(kind, seed, rows, width, classes, dtype=np.float64):
    random, y = np.random.default_rng(seed), np.arange(rows) % classes
    X = (4 if kind == "near-separable" else 1.5) * random.normal(size=(classes, width))[y]
    X += random.normal(size=X.shape)
    if kind == "near-separable":
        X, y[-1] = 100 * X, y[-2]
    if kind in ("heavy tails", "everything"):
        X = np.exp((3 if kind == "heavy tails" else 1) * X)
    if kind in ("outlier rows", "everything"):
        X[random.choice(rows, 3)] *= 10 ** random.uniform(2, 7 if kind == "outlier rows" else 3, (3, 1))
    if kind in ("offsets", "everything"):
        X += 10 ** random.uniform(0, 6 if kind == "offsets" else 3, width)
    if kind in ("column scales", "everything"):
        X *= random.permutation(np.logspace(-6, 6, width))
    return X.astype(dtype), y


def value_at(X, y, C, weights, intercepts):
    """The objective in extended precision. Two classes have one row of weights."""
    scores = X.astype(np.longdouble) @ weights.T + intercepts
    scores = np.column_stack([np.zeros(len(X)), scores]) if len(weights) == 1 else scores
    margins = scores - scores[np.arange(len(y)), y, None]
    return float(C * np.logaddexp.reduce(margins, axis=1).sum() + (weights**2).sum() / 2)


def value_of(head, X, y):
    C = 1 / head.alpha if hasattr(head, "alpha") else head.C  # scikit-learn has had alpha since 1.10.
    return value_at(X, y, C, head.coef_, head.intercept_)


def newton_minimum(X, y, C, intercept=True):
    """Damped Newton steps with the whole Hessian, until they gain nothing. It has no stopping rule to be fooled."""
    X = X.astype(np.float64) - intercept * np.median(X, axis=0)
    A, classes = np.column_stack([X, np.full(len(X), float(intercept))]), y.max() + 1
    free = slice(1, 2) if classes == 2 else slice(classes)
    point = np.zeros((classes, A.shape[1]))
    penalty = np.tile(np.append(np.ones(X.shape[1]), 0), len(point[free]))
    best = value_at(X, y, C, point[free, :-1], point[free, -1])
    for _ in range(400):
        p = softmax(A @ point.T, axis=1)
        others = p @ (1 - np.eye(classes))
        residuals = np.where(np.eye(classes)[y], -others, p)
        gradient = C * (residuals[:, free].T @ A).ravel() + penalty * point[free].ravel()
        covariances = np.where(np.eye(classes), (p * others)[:, :, None], -p[:, :, None] * p[:, None])[:, free, free]
        hessian = C * np.einsum("ikl,ia,ib->kalb", covariances, A, A, optimize=True).reshape(len(penalty), -1)
        hessian += np.diag(penalty + 1e-100)
        scale = np.diag(hessian) ** -0.5
        step = scale * np.linalg.solve(scale[:, None] * hessian * scale + 1e-13 * np.eye(len(scale)), scale * gradient)
        for length in 0.5 ** np.arange(60):
            trial = point[free] - length * step.reshape(-1, A.shape[1])
            if (value := value_at(X, y, C, trial[:, :-1], trial[:, -1])) < best:
                point[free], best = trial, value
                break
        else:
            break
    return best


problems = given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(200, 8), (20, 40), (60, 25), (400, 3)]),
    classes=st.sampled_from([2, 3, 7]),
    C=st.sampled_from([1e-4, 1, 1e4]),
    dtype=st.sampled_from([np.float32, np.float64]),
)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@problems
def test_reaches_the_minimum_and_claims_it_no_sooner(kind, seed, shape, classes, C, dtype):
    X, y = badly_scaled(kind, seed, *shape, classes, dtype)
    allowed = newton_minimum(X, y, C) * (1 + 1e-4)
    head = LogisticRegression(C).fit(X, y)
    assert head.converged_
    assert value_of(head, X, y) <= allowed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        hurried = LogisticRegression(C, max_iter=1 + head.n_iter_ // 2).fit(X, y)
    assert not hurried.converged_ or value_of(hurried, X, y) <= allowed


def test_heavy_tails_on_which_progress_stalls_far_from_the_minimum():
    X, y = badly_scaled("heavy tails", 9, 200, 8, 2)
    weights, intercepts = LogisticPath(X, y, 2).approximate(1, 1e-4, 1000)
    assert value_at(X, y, 1, np.diff(weights, axis=0), np.diff(intercepts)) > 2 * newton_minimum(X, y, 1)
    assert value_of(LogisticRegression().fit(X, y), X, y) == pytest.approx(newton_minimum(X, y, 1), rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_newton_finishes_with_a_block_per_class_too(kind, monkeypatch):
    monkeypatch.setattr(newton, "_MOST_DENSE_PARAMETERS", 0)
    X, y = badly_scaled(kind, 0, 150, 12, 4, np.float32)
    head = LogisticRegression().fit(X, y)
    assert head.converged_
    assert value_of(head, X, y) <= newton_minimum(X, y, 1) * (1 + 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tol", [1e-4, 1e-8])
def test_float32_tensors_reach_any_tolerance(kind, tol):
    X, y = badly_scaled(kind, 1, 100, 6, 3, np.float32)
    head = LogisticRegression(tol=tol).fit(torch.tensor(X), y)
    assert head.converged_
    assert value_of(head, X, y) <= newton_minimum(X, y, 1) * (1 + tol)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(("classes", "width", "folds"), [(2, 5, 1), (2, 90, 3), (4, 5, 2), (4, 90, 5)])
def test_folds_solved_together_each_reach_the_minimum_of_their_own_rows(classes, width, folds, convert):
    random, y = np.random.default_rng(0), np.arange(60) % classes
    X = 2 + 0.5 * random.normal(size=(classes, width))[y] + random.normal(size=(len(y), width))
    is_training, counts = random.random((len(y), folds)) < 0.7, random.integers(1, 4, len(y))
    flags = np.column_stack([y == 0, X[:, 0] > 2])
    by_class = Labels(y, 1.0 * counts).fold_path(convert(X), is_training, 2)
    by_tag = TagLabels.weighted(flags, None, counts).fold_path(convert(X), is_training, 2)
    for C in (0.1, 3):
        solution, of_tags = (path.approximate(C, 1e-9, 1000) for path in (by_class, by_tag))
        for fold in range(folds):
            rows = np.repeat(np.arange(len(y)), counts * is_training[:, fold])
            own = [np.diff(each[fold::folds], axis=0) if classes == 2 else each[fold::folds] for each in solution]
            assert value_at(X[rows], y[rows], C, *own) == pytest.approx(newton_minimum(X[rows], y[rows], C), rel=1e-6)
            for tag, answers in enumerate(flags[rows].T.astype(int)):
                own = [each[[tag * folds + fold]] for each in of_tags]
                assert value_at(X[rows], answers, C, *own) == pytest.approx(
                    newton_minimum(X[rows], answers, C), rel=1e-6
                )


@given(seed=st.integers(0, 1000), classes=st.sampled_from([3, 7]), iterations=st.integers(3, 30))
def test_the_lower_bound_is_below_the_minimum_from_any_point(seed, classes, iterations):
    random = np.random.default_rng(seed)
    y = np.concatenate([np.arange(classes), random.integers(classes, size=60) // 2])
    X = 3 + random.normal(size=(classes, 5))[y] + random.normal(size=(len(y), 5))
    path, minimum = LogisticPath(X, y, classes), newton_minimum(X, y, 2)
    path.approximate(2, 1e-12, iterations)
    bound = lower_bound(path.objective, path.objective.point, lambda loss: loss.residuals)
    assert bound <= minimum * (1 + 1e-12)
    assert iterations < 20 or bound > 0.999 * minimum


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_crf_never_claims_falsely(dtype):
    """On sequences of one token it is logistic regression with two penalised constant features."""
    claims = 0
    for seed, kind in enumerate(KINDS * 2):
        X, y = badly_scaled(kind, seed, 120, 6, 3, dtype)
        head, A = CRF().fit(X, y), np.column_stack([X, np.ones((len(X), 2))])
        value = value_at(A, y, 1, np.column_stack([head.coef_, head.intercept_, head.start_]), 0)
        claims += head.converged_
        assert not head.converged_ or value <= newton_minimum(A, y, 1, intercept=False) * (1 + 1e-4)
    assert claims >= 6


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fault", ["huge columns", "one huge value", "contradictory rows"])
def test_extremes_that_float32_cannot_resolve(fault, seed):
    random, classes = np.random.default_rng(seed), (2, 7)[seed % 2]
    y = np.arange(30) % classes
    X = 2 * random.normal(size=(classes, 40))[y] + random.normal(size=(30, 40))
    if fault == "huge columns":
        X *= np.logspace(0, 12, 40)
    elif fault == "one huge value":
        X[0, 0] = 10.0 ** (6 + seed)
    else:
        X[1] = X[0]
        X *= 10.0**seed
    X = X.astype(np.float32)
    head = LogisticRegression().fit(X, y)
    assert head.converged_
    assert value_of(head, X, y) <= newton_minimum(X, y, 1) * (1 + 1e-4)
