import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import norm
from sklearn.naive_bayes import BernoulliNB

from libnbl import NaiveBayes


def blobs(seed, classes, rows=200, width=6):
    random = np.random.default_rng(seed)
    y = np.concatenate([np.arange(classes), random.choice(classes, rows, p=random.dirichlet([5] * classes))])
    return random.normal(size=(classes, width))[y] + random.normal(size=(len(y), width)) * (1 + y[:, None] / 4), y


def papers_posterior(X, y, X_test):
    groups = [X[y == k] for k in np.unique(y)]
    priors = [len(group) / len(X) for group in groups]
    deviation = np.sqrt(sum(prior * group.var(axis=0) for prior, group in zip(priors, groups, strict=True)) + 1e-9)
    joint = [norm.logpdf(X_test, group.mean(axis=0), deviation).sum(axis=1) for group in groups]
    return softmax(np.transpose(joint) + np.log(priors), axis=1)


@given(seed=st.integers(0, 1000), classes=st.integers(2, 6), floor=st.sampled_from([1e-9, "auto"]))
def test_gaussian_form_is_the_papers(seed, classes, floor):
    X, y = blobs(seed, classes)
    ours = NaiveBayes(variance_floor=floor).fit(X, y).predict_proba(X + 0.1)
    np.testing.assert_allclose(ours, papers_posterior(X, y, X + 0.1), atol=1e-7)


def test_float32_features_far_from_zero_lose_nothing():
    X, y = blobs(0, 3, rows=3000, width=200)
    X = (X / 20 + 1000).astype(np.float32)
    groups = [X[y == k].astype(np.float64) for k in range(3)]
    expected = sum(len(group) * group.var(axis=0) for group in groups) / len(X)
    np.testing.assert_allclose(NaiveBayes().fit(X, y).variances_, expected, rtol=1e-4)


@given(seed=st.integers(0, 1000), classes=st.integers(2, 6), alpha=st.sampled_from([0.1, 1.0, 3.0]))
def test_bernoulli_form_is_scikit_learns(seed, classes, alpha):
    X, y = blobs(seed, classes, rows=40)
    ours = NaiveBayes("bernoulli", alpha=alpha, threshold=0.3).fit(X, y)
    theirs = BernoulliNB(alpha=alpha, binarize=0.3).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(-X), theirs.predict_proba(-X), atol=1e-10)


@pytest.mark.parametrize("jitter", [0, 1e-5])
def test_a_feature_constant_within_classes_dominates_only_under_the_papers_floor(jitter):
    random = np.random.default_rng(0)
    y, y_test = np.arange(6) % 3, np.arange(300) % 3
    means = 2 * random.normal(size=(3, 50))
    X, X_test = (means[labels] + random.normal(size=(len(labels), 50)) for labels in (y, y_test))
    lucky = np.column_stack([X, y + jitter * random.normal(size=6)])
    lucky_test = np.column_stack([X_test, random.integers(3, size=300)])

    assert NaiveBayes(variance_floor=1e-9).fit(lucky, y).score(lucky_test, y_test) < 0.5
    assert NaiveBayes().fit(lucky, y).score(lucky_test, y_test) == 1
    if not jitter:
        without = NaiveBayes().fit(X, y).decision_function(X_test)
        np.testing.assert_allclose(NaiveBayes().fit(lucky, y).decision_function(lucky_test), without)
