"""What the class names say once they have met the pool, and how far the labels bear them out.

docs/names.md derives each step. The constants are tuned values.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import entr, expit, gammaln, log_softmax, softmax

from libnbl.arrays import Floats, Integers
from libnbl.heads.pool import Pool

_ROUNDS, _BALANCING_STEPS, _BALANCING_EXPONENT = 3, 10, 0.8
_GAUSSIAN_SPREAD, _TEXT_WEIGHT, _EXPLAINED = 2.0, 1.5, 0.7
# The pool has no say where the names find under the first share of the classes in it, and all of it above the second.
_EVENNESS = (0.6, 0.8)
_MOST_POOL_SHARE = 0.9
_PSEUDOCOUNTS = 2.0 ** np.arange(-2, 4)
_PRIOR_ROWS = 10
_USUAL_FACTOR = 0.7
# In nats: the evidence that is asked of names whose scores hardly vary, and that which sharp ones are granted.
_DOUBT_OF_FLAT_NAMES, _CREDIT_OF_SHARP_NAMES, _SHARP_SPREAD = 5.0, 1.0, 1.5
# Scores that spread less than this are those of words that describe no image. They fit the labels only by luck.
_LEAST_SPREAD = (0.35, 0.6)


class Scores(NamedTuple):
    """Class k scores `weights[k] @ row + offsets[k]`, for a row that the pool's transform has been applied to."""

    weights: Floats
    offsets: Floats

    def of(self, inputs: Floats) -> Floats:
        return np.asarray(inputs @ self.weights.T.astype(inputs.dtype) + self.offsets)

    def in_pool(self, pool: Pool, coordinates: Floats) -> Floats:
        return Scores(self.weights @ pool.basis, self.offsets + self.weights @ pool.mean).of(coordinates)


class NamePrior(NamedTuple):
    """`trust` is the chance that the names carry anything, and `explained` the share of log loss that they save."""

    scores: Scores
    trust: float
    explained: float


def name_scores(pool: Pool, vectors: Floats, features: Floats) -> Scores:
    """Rewrite the names' logits for centred rows. That is exact if all rows lie as far out as these `features` do."""
    vectors, centre = vectors - vectors.mean(axis=0), pool.transform.centre
    assert centre is not None, "a pool is centred"
    length = np.linalg.norm(features, axis=1).mean() or 1
    radius = np.linalg.norm(features - centre, axis=1).mean() if pool.transform.normalise else 1
    factors = 1 if pool.transform.factors is None else pool.transform.factors
    return Scores(vectors * (radius / length) / factors, vectors @ centre / length)


def pseudocount(counts: Integers) -> float:
    """Estimate the Dirichlet prior of the class shares. It is strong if the counts are as even as chance allows."""
    priors, total = _PSEUDOCOUNTS[:, None], _PSEUDOCOUNTS * len(counts)
    evidence = gammaln(total) - gammaln(total + counts.sum()) + (gammaln(priors + counts) - gammaln(priors)).sum(axis=1)
    return float(np.exp(softmax(evidence) @ np.log(_PSEUDOCOUNTS)))


def refined_on_pool(pool: Pool, names: Scores, shares: Floats) -> Scores:
    """Assign the pool by the names, and add the scores of Gaussian classes that are fitted to that assignment.

    The names' offsets are dropped, since they mostly favour some words over others whatever the image shows.
    """
    centred = Scores(names.weights, -names.weights @ pool.mean)
    variances = pool.variances + (pool.variances[min(2 * len(shares), len(pool.variances) - 1)] or 1)
    logits = from_names = centred.in_pool(pool, pool.coordinates) + np.log(shares)
    for _ in range(_ROUNDS):
        assigned = _balanced(logits, shares).astype(pool.coordinates.dtype)
        sums = assigned.T @ pool.coordinates
        means = sums / (assigned.sum(axis=0)[:, None] + 1e-6)
        directions = np.linalg.solve(np.diag(variances) - _EXPLAINED * sums.T @ means / len(assigned), means.T).T
        directions /= np.sqrt(np.maximum(np.vecdot(directions, means), 1e-12))[:, None]
        directions *= _GAUSSIAN_SPREAD / (np.sqrt(np.mean(directions**2 @ pool.variances)) or 1)
        logits = from_names + pool.smoothed @ directions.T.astype(assigned.dtype)
    weights = (_TEXT_WEIGHT * names.weights + directions @ pool.basis.T) / (1 + _TEXT_WEIGHT)
    return Scores(weights, -weights @ pool.mean)


def _balanced(logits: Floats, shares: Floats) -> Floats:
    """Return soft labels whose totals Sinkhorn's scaling has drawn toward the shares. Unsure rows count less."""
    odds, boosts = softmax(logits, axis=1) + 1e-30, np.ones(len(shares))
    for _ in range(_BALANCING_STEPS):
        boosts = (shares * len(odds) / ((1 / (odds @ boosts)) @ odds)) ** _BALANCING_EXPONENT
    odds *= boosts
    odds /= odds.sum(axis=1, keepdims=True)
    return np.asarray(odds * odds.max(axis=1, keepdims=True))


def name_prior(pool: Pool, names: Scores, shares: Floats, inputs: Floats, codes: Integers) -> NamePrior:
    """Find the sum of the names' own scores and the refined ones that best predicts the labels, `codes`.

    Neither was fitted to a labelled row, so all of the `inputs` are held out, even a class's only one.
    """
    logits = names.in_pool(pool, pool.coordinates)
    evenness = np.exp(entr(softmax(logits, axis=1).mean(axis=0)).sum() - entr(shares).sum())
    pool_share = np.interp(evenness, _EVENNESS, (0, _MOST_POOL_SHARE))
    parts, prior = (names, refined_on_pool(pool, names, shares)), np.array([1 - pool_share, pool_share])
    if not len(codes):
        return NamePrior(_weighted_sum(parts, prior), 1.0, 1.0)

    scores, own, prior = np.array([part.of(inputs) for part in parts]), (np.arange(len(codes)), codes), prior + 0.05

    def objective(logs: Floats) -> tuple[float, Floats]:
        """The log loss, with a normal prior on the log of the factors' sum and a Dirichlet prior on their shares."""
        log_probabilities = log_softmax(np.tensordot(np.exp(logs), scores, 1) + np.log(shares), axis=1)
        residuals = np.exp(log_probabilities)
        residuals[own] -= 1
        excess, mix = np.logaddexp(*logs) - np.log(_USUAL_FACTOR), softmax(logs)
        penalty = excess**2 / 2 - _PRIOR_ROWS * prior @ np.log(mix * prior.sum() / prior)
        slopes = np.exp(logs) * np.tensordot(scores, residuals, 2) + excess * mix
        return penalty - log_probabilities[own].sum(), slopes - _PRIOR_ROWS * (prior - prior.sum() * mix)

    best = minimize(objective, np.log(prior), jac=True, method="L-BFGS-B", bounds=[(-15, 3)] * 2)
    without = -np.log(shares[codes]).sum()
    evidence = without - best.fun
    spread = np.sqrt(logits.var(axis=0).mean() * len(shares) / (len(shares) - 1))
    trust = expit(evidence + np.interp(spread, (0, _SHARP_SPREAD), (-_DOUBT_OF_FLAT_NAMES, _CREDIT_OF_SHARP_NAMES)))
    trust *= np.interp(spread, _LEAST_SPREAD, (0, 1))
    return NamePrior(_weighted_sum(parts, np.exp(best.x)), float(trust), float(evidence / without))


def _weighted_sum(parts: tuple[Scores, Scores], factors: Floats) -> Scores:
    return Scores(*(np.tensordot(factors, each, 1) for each in zip(*parts, strict=True)))
