"""Zheng et al. 2023: naive Bayes against logistic regression, for m rows, n features and K classes."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_softmax, xlog1py, xlogy

from libnbl.arrays import Floats
from libnbl.theory.result import Result, require, surprise


def margin_mass(joint: Floats, n: int, tau: float) -> Result:
    """Definition 3.2: G(tau), the greatest share of rows, over pairs of classes, whose scores are within tau n.

    `joint` is naive Bayes' joint log-likelihood, (rows, classes).
    """
    shares = (
        np.mean(np.abs(joint[:, k + 1 :] - joint[:, k, None]) <= tau * n, axis=0) for k in range(joint.shape[1] - 1)
    )
    return Result("margin_mass", "estimate", float(max(map(np.max, shares))), 1)


def chebyshev_mass(n: int, tau: float, zeta: float, alpha: float) -> Result:
    """Propositions 3.1 and B.2: G(tau) <= alpha / ((zeta - tau)^2 n), for tau < zeta."""
    require(tau < zeta, "tau < zeta")
    return Result("margin_mass_chebyshev", "estimate", alpha / ((zeta - tau) ** 2 * n), 1)


def hoeffding_mass(n: int, tau: float, zeta: float, rho0: float, *, binary: bool) -> Result:
    """Propositions C.2 and B.3: G(tau) <= exp(-n (zeta - tau)^2 / (2 b^2)), for tau < zeta.

    Only for features that are independent given the class. b bounds one feature's log-likelihood ratio:
    ln((1 - rho0) / rho0) for binary features, and 4 / rho0 for features in [0, 1].
    """
    require(tau < zeta and 0 < rho0 < 0.5, "tau < zeta and 0 < rho0 < 1/2")
    b = math.log((1 - rho0) / rho0) if binary else 4 / rho0
    return Result("margin_mass_hoeffding", "estimate", math.exp(-n * (zeta - tau) ** 2 / (2 * b**2)), 1)


def score_deviation(m: int, n: int, rho0: float, delta: float, *, binary: bool) -> float:
    """Lemmas D.1 (binary features) and D.2 (features in [0, 1]): how far a fitted difference of two classes' scores
    lies from its limit. Infinite unless m is so large that the square root is below rho0 / 2.
    """
    root = math.sqrt(surprise(delta, 2 * ((4 if binary else 5) * n + 2)) / (rho0 * m))
    per_feature = 1 if binary else (4 / rho0**2 + 3 / rho0 + math.sqrt(2 / rho0)) / 3
    return 4 * (n * per_feature + 1) / rho0 * root if root < rho0 / 2 else math.inf


def naive_bayes_excess(joint: Floats, n: int, m: int, rho0: float, delta: float = 0.05, *, binary: bool) -> Result:
    """Theorems 3.1 and B.2: the error exceeds naive Bayes' asymptotic one by at most K (K - 1) / 2 (G(e / n) + delta),
    where e is `score_deviation`.
    """
    mass = margin_mass(joint, n, score_deviation(m, n, rho0, delta, binary=binary) / n).value
    return Result("naive_bayes_excess", "estimate", math.comb(joint.shape[1], 2) * (mass + delta), 1)


def naive_bayes_rate(n: int) -> Result:
    """Theorems 3.2 and B.3: m = O(log n) rows bring naive Bayes near its asymptotic error."""
    return Result("naive_bayes_rows", "rate", math.log(n))


def logistic_rate(n: int, K: int, epsilon: float) -> Result:
    """Theorems 3.4 and B.1: m = O(K^3 n / epsilon^4) rows bring logistic regression within epsilon of its own."""
    return Result("logistic_rows", "rate", K**3 * n / epsilon**4)


def logistic_risk(training_loss: float, m: int, K: int, W: float, B: float, X: float, delta: float = 0.05) -> Result:
    """Propositions 3.2 and B.1: log loss <= training loss + 2 S (sqrt(2 K^3) + K) / sqrt(m) + c sqrt(ln(1/delta) / 2m).

    S = W X + B and c = ln(1 + (K - 1) exp(2 S)). It holds for any linear head with |w_k| <= W and |b_k| <= B on
    rows with |x| <= X, all fixed beforehand. The paper has W X for the first S, which fails for large B.
    """
    S = W * X + B
    c = float(np.logaddexp(0, math.log(K - 1) + 2 * S))
    complexity = 2 * S * (math.sqrt(2 * K**3) + K) / math.sqrt(m)
    return Result("logistic_risk", "bound", training_loss + complexity + c * math.sqrt(surprise(delta) / (2 * m)), c)


def consistency_transform(t: float) -> float:
    """Definition 3.3 for the logistic loss: J(t) = (1 + t)/2 ln(1 + t) + (1 - t)/2 ln(1 - t) >= t^2 / 2."""
    require(0 <= t <= 1, "0 <= t <= 1")
    return float(xlog1py(1 + t, t) + xlog1py(1 - t, -t)) / 2


def consistency_bound(excess_log_loss: float) -> Result:
    """Theorems 3.3, 3.5, 2.1, C.1 and C.2: for any scorer, excess error <= J^-1(excess log loss).

    Both are measured from the Bayes classifier. J^-1 is 1 from ln 2 on, and at most sqrt(2 x the excess).
    """
    require(excess_log_loss >= 0, "the excess log loss is at least 0")
    excess = min(excess_log_loss, consistency_transform(1))
    return Result("consistency", "bound", brentq(lambda t: consistency_transform(t) - excess, 0, 1, xtol=1e-15), 1)


def excess_risks(posterior: Floats, scores: Floats) -> tuple[float, float]:
    """The excess error and the excess log loss of scores, (rows, classes), given the true posterior of those rows."""
    regrets = posterior.max(axis=1) - posterior[np.arange(len(scores)), scores.argmax(axis=1)]
    divergences = (xlogy(posterior, posterior) - posterior * log_softmax(scores, axis=1)).sum(axis=1)
    return float(regrets.mean()), max(0.0, float(divergences.mean()))
