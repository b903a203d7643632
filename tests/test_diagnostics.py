import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.preprocessing import minmax_scale

from libnbl.theory.diagnostics import diagnose


@given(seed=st.integers(0, 1000), counts=st.lists(st.integers(2, 150), min_size=2, max_size=5))
def test_diagnostics_equal_their_definitions(seed, counts):
    random = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(counts)), counts)
    raw = random.normal(size=(len(counts), 7))[y] + random.gamma(2, size=(len(y), 7))
    X = minmax_scale(raw)
    groups = [X[y == k] for k in range(len(counts))]
    variances = sum(len(group) * group.var(axis=0) for group in groups) / len(y)
    likelihoods = [norm.logpdf(X, group.mean(axis=0), np.sqrt(variances + 1e-9)).sum(axis=1) for group in groups]
    gaps = [(first - second)[y == k] for first, second in permutations(likelihoods, 2) for k in range(len(counts))]

    found = diagnose(np.column_stack([raw, np.ones(len(y))]), y)
    assert found.rho0 == pytest.approx(min(variances.min(), min(counts) / len(y)))
    assert found.beta == pytest.approx(min(abs(gap.mean()) for gap in gaps) / 7, abs=1e-9)
    assert found.alpha == pytest.approx(max(gap.var() for gap in gaps) / 7)
    assert (found.betas.min(), found.alphas.max()) == pytest.approx((found.beta, found.alpha))


def test_many_classes_need_no_cube_of_memory():
    classes = 400
    X = np.random.default_rng(0).normal(size=(3 * classes, 8)).astype(np.float32)
    tracemalloc.start()
    found = diagnose(X, np.arange(3 * classes) % classes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.rho0 == pytest.approx(1 / classes)
    assert peak < classes**3 / 2
