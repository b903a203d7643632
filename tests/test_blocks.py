"""Fits on blocks of rows, in memory or on disk, against the same fits on one array."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression as Peer
from test_devices import needs_gpu
from test_solver import badly_scaled, newton_minimum, value_at, value_of

import libnbl
from libnbl.backbones.gpu import on_gpu
from libnbl.blocks import spool
from libnbl.blocks.rows import Rows
from libnbl.blocks.spool import Spool
from libnbl.blocks.team import Worker
from libnbl.heads import logistic_cv, pool, semi
from libnbl.theory import head_bounds
from libnbl.theory.diagnostics import diagnose

ROWS = np.arange(50, 1200)


def in_blocks(X, block_rows=200, **worker):
    return Rows(X, Worker(X, **worker), block_rows, np.arange(len(X)))


@given(seed=st.integers(0, 99), width=st.integers(1, 1500), count=st.integers(0, 60))
def test_a_spool_reads_as_the_array_does(seed, width, count):
    random = np.random.default_rng(seed)
    X, order = random.random((40, width), np.float32), random.permutation(40)
    stored = Spool.of(*X.shape, [(rows, X[rows]) for rows in (np.sort(order[:25]), order[25:])])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "_WINDOW_BYTES", 5000)
        for rows in (random.integers(40, size=count), np.sort(order[:count]), slice(3, count, 2)):
            assert np.array_equal(stored[rows], X[rows])


@pytest.mark.parametrize(
    "worker",
    [
        pytest.param({"threads": 2}, id="in memory"),
        pytest.param({"memory": 300_000}, id="on disk"),
        pytest.param({"memory": 0}, id="nothing kept"),
        pytest.param({"to_device": torch.tensor, "memory": 300_000}, id="on a device"),
        *(
            pytest.param({"to_device": on_gpu, "memory": size}, id=f"{size} bytes on cuda", marks=needs_gpu)
            for size in (1 << 30, 300_000, 0)
        ),
    ],
)
def test_lr_reaches_scikit_learns_objective_whatever_is_kept(digits, worker):
    X, y = digits[0].astype(np.float32) / 16, digits[1]
    peer = Peer(tol=1e-8, max_iter=1000).fit(X[ROWS].astype(float), y[ROWS])
    rows = in_blocks(X, **worker)
    head = libnbl.LogisticRegression(scaling="none").fit_rows(rows, y, ROWS)
    assert head.converged_
    assert head.n_iter_ < 40
    assert value_of(head, X[ROWS], y[ROWS]) == pytest.approx(value_of(peer, X[ROWS], y[ROWS]), rel=1e-4)
    assert not rows.team._kept


@pytest.mark.parametrize("kind", ["heavy tails", "column scales", "everything"])
@pytest.mark.parametrize("device", [None, torch.tensor])
def test_newton_finishes_in_blocks_too(kind, device):
    X, y = badly_scaled(kind, 0, 150, 8, 3, np.float32)
    head = libnbl.LogisticRegression(scaling="none").fit_rows(in_blocks(X, 40, to_device=device), y, np.arange(150))
    assert head.converged_
    assert value_at(X, y, 1, head.coef_, head.intercept_) <= newton_minimum(X, y, 1) * (1 + 1e-4)


HEADS = [
    (libnbl.NaiveBayes(), 1e-4),
    (libnbl.NaiveBayes(variance_floor=1e-2), 1e-4),
    (libnbl.NaiveBayes("bernoulli", scaling="standard", class_weight="balanced"), 1e-4),
    (libnbl.NearestMean(), 1e-3),
    (libnbl.ShrinkageLDA(class_weight="balanced"), 1e-3),
    (libnbl.LogisticRegression(tol=1e-8, class_weight="balanced"), 1e-3),
    (libnbl.LogisticRegressionCV(), 0.05),
    (libnbl.Auto(), 0.05),
]


@pytest.mark.parametrize(("head", "tolerance"), HEADS, ids=str)
@pytest.mark.parametrize("has_tags", [False, True])
def test_every_linear_head_gives_the_probabilities_of_its_whole_fit(digits, head, tolerance, has_tags):
    X, y, test = digits[0].astype(np.float32), digits[1], digits[2].astype(np.float32)
    labels, before = np.column_stack([y % 2 == 0, y > 6, y == 3]) if has_tags else y, X.copy()
    fit = head.fit_tag_rows if has_tags else head.fit_rows
    whole, blocked = (fit(each, labels, ROWS).predict_proba(test) for each in (X, in_blocks(X, threads=2)))
    assert np.abs(whole - blocked).max() < tolerance
    assert np.array_equal(X, before)


@pytest.mark.parametrize("arrange", [np.asarray, in_blocks])
def test_lr_cv_finds_a_small_best_c_as_exact_folds_do(arrange, monkeypatch):
    random = np.random.default_rng(0)
    y = random.choice(6, 6000, p=[0.6, 0.25, 0.1, 0.04, 0.007, 0.003])
    X = (0.25 * random.normal(size=(6, 128))[y] + random.normal(size=(6000, 128))).astype(np.float32)
    head, rows = libnbl.LogisticRegressionCV(class_weight="balanced"), np.arange(len(y))
    found = head.fit_rows(arrange(X), y, rows).predict_proba(X)
    monkeypatch.setattr(logistic_cv, "_PATH_TOLERANCE", 1e-6)
    exact = head.fit_rows(X, y, rows).predict_proba(X)
    assert head.C_ < 0.1
    assert np.abs(found - exact).mean() < 1e-3


def test_semi_loses_nothing_by_searching_for_a_sample_of_many_labels(digits, monkeypatch):
    X, y, test, truth = digits
    full = libnbl.SemiSupervised().fit(X, y).score(test, truth)
    monkeypatch.setattr(semi, "MOST_ROWS", 0)
    monkeypatch.setattr(semi, "_ANCHOR_ROWS", 0)
    assert libnbl.SemiSupervised().fit(X, y).score(test, truth) == pytest.approx(full, abs=0.01)


@given(seed=st.integers(0, 99), width=st.integers(11, 3000))
def test_the_pools_search_by_groups_finds_the_largest_values(seed, width):
    values = np.random.default_rng(seed).random((5, width))
    assert np.array_equal(np.sort(pool._largest(values, 11)), np.sort(np.argsort(values)[:, -11:]))


def test_the_diagnostics_and_the_bounds_are_those_of_the_whole_array(digits):
    X, y = digits[:2]
    whole = diagnose(X, y)
    for blocked in (diagnose(in_blocks(X, 30), y), diagnose(in_blocks(X, 200, threads=2), y)):
        assert (blocked.rho0, blocked.beta, blocked.alpha) == pytest.approx((whole.rho0, whole.beta, whole.alpha))
        assert blocked.alphas == pytest.approx(whole.alphas)
    for head in (libnbl.NaiveBayes().fit(X, y), libnbl.LogisticRegression().fit(X, y)):
        whole, blocked = ([bound.value for bound in head_bounds(head, each, y)] for each in (X, in_blocks(X)))
        assert blocked == pytest.approx(whole)
