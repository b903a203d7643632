"""Li and Liu 2021: margin bounds for factor graphs, and other bounds to compare them with.

Samples must be independent, and Lambda and the margin rho fixed before the data is seen.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv

from libnbl.arrays import Floats
from libnbl.theory.factor_graph import Loss, Summary
from libnbl.theory.result import Result, require, surprise

_RADII = np.geomspace(1e-12, 1, 20_001)


def _log_covering(graph: Summary, epsilon: Floats | float) -> Floats:
    q, reach = graph.p / (graph.p - 1), graph.s * graph.Lambda * graph.r
    return np.asarray(
        144 * (q - 1) * (reach / epsilon) ** 2 * np.log2(2 * np.ceil(8 * reach / epsilon + 2) * graph.k + 1)
    )


def log_covering_number(graph: Summary, epsilon: float) -> Result:
    """Proposition 1: at most 144 (q - 1) (s Lambda r / eps)^2 log2(2 ceil(8 s Lambda r / eps + 2) k + 1).

    The logarithm is base 2, as in Lemma 1; later lines of the paper drop that.
    """
    require(epsilon > 0, "epsilon > 0")
    return Result("log_covering_number", "bound", float(_log_covering(graph, epsilon)))


def rademacher(graph: Summary) -> float:
    """Lemma 3: the least over t of 4 t + 12 / sqrt(m) x the integral of sqrt(log covering number) from t on.

    The integral is taken by an upper sum. It runs up to the largest margin, 2 s Lambda r, where the paper stops at 1.
    """
    radii = 2 * graph.s * graph.Lambda * graph.r * _RADII
    areas = np.sqrt(_log_covering(graph, radii[:-1])) * np.diff(radii)
    integrals = np.append(np.cumsum(areas[::-1])[::-1], 0)
    return float(np.min(4 * radii + 12 / math.sqrt(graph.m) * integrals))


def _margin_bound(name: str, graph: Summary, loss: float, complexity: float, delta: float) -> Result:
    return Result(
        name, "bound", loss + complexity + 3 * graph.M * math.sqrt(surprise(delta, 2) / (2 * graph.m)), graph.M
    )


def lipschitz_constant(graph: Summary, rho: float, loss: Loss = "additive") -> float:
    """Return mu, the Lipschitz constant of the margin loss."""
    require(rho > 0, "rho > 0")
    return (1 if loss == "additive" else graph.M) / rho


def lipschitz_bound(
    graph: Summary, training_loss: float, rho: float, delta: float = 0.05, loss: Loss = "additive"
) -> Result:
    """Theorem 1 and Corollary 1: risk <= training margin loss + 2 mu Rad + 3 M sqrt(ln(2 / delta) / 2m).

    On a chain neither loss is a function of the margin alone. The proof survives because the cover controls every
    difference of scores, so Rad must be `rademacher`, never a Monte Carlo estimate.
    """
    complexity = 2 * lipschitz_constant(graph, rho, loss) * rademacher(graph)
    return _margin_bound("li_liu", graph, training_loss, complexity, delta)


def ensemble_bound(
    members: Sequence[Summary],
    shares: Sequence[float],
    training_loss: float,
    rho: float,
    delta: float = 0.05,
    loss: Loss = "additive",
) -> Result:
    """Corollary 2: a convex mix of linear scorers on the same features is linear, with Lambda = sum of share x Lambda.

    `training_loss` is the mix's own. The paper's form treats the margin as linear in the scorer.
    """
    same_features = len({replace(member, Lambda=1) for member in members}) == 1
    require(same_features and min(shares) >= 0 and math.isclose(sum(shares), 1), "the mix is convex, on one sample")
    mix = replace(members[0], Lambda=sum(share * each.Lambda for share, each in zip(shares, members, strict=True)))
    return replace(lipschitz_bound(mix, training_loss, rho, delta, loss), name="ensemble")


def cortes_bound(
    graph: Summary, training_loss: float, rho: float, delta: float = 0.05, loss: Loss = "additive"
) -> Result:
    """Cortes et al. 2016, for p = 2: risk <= training margin loss + 4 sqrt(2) mu R + 3 M sqrt(ln(2 / delta) / 2m).

    R = Lambda r sqrt(spread) / m, which is Lambda r sqrt(K / m) for a multiclass head.
    """
    require(graph.p == 2, "p = 2")
    R = graph.Lambda * graph.r * math.sqrt(graph.spread) / graph.m
    return _margin_bound(
        "cortes", graph, training_loss, 4 * math.sqrt(2) * lipschitz_constant(graph, rho, loss) * R, delta
    )


def held_out_bound(mistakes: int, rows: int, delta: float = 0.05) -> Result:
    """Clopper and Pearson's exact upper limit on the error, from independent test rows or whole test sequences."""
    require(0 <= mistakes <= rows and surprise(delta) > 0, "0 <= mistakes <= rows")
    limit = float(betaincinv(mistakes + 1, rows - mistakes, 1 - delta)) if mistakes < rows else 1.0
    return Result("test_set", "bound", limit, 1)


def smooth_rate(graph: Summary, margins: Floats, rho: float, delta: float = 0.05, v: float = 2) -> Result:
    """Proposition 2 and Theorem 2, for the cosine ramp from M at 0 to 0 at rho, with beta = M pi^2 / (2 rho^2):

    max(v / (v - 1) x training loss, training loss + 18 M v r* + M (12 v + 14) ln(2 / delta) / 3m), where
    r* = ((A + sqrt(A^2 + 4 B)) / 2)^2, A = 42 sqrt(6 beta) ln(64 m)^1.5 Rad and B = 2 ln(2 / delta) / m.
    A rate, because the proof localises by a population moment where its lemma needs the empirical one.
    """
    m, M = graph.m, graph.M
    require(v > max(1, math.sqrt(2) / (2 * M)) and rho > 0, "v > max(1, sqrt(2) / 2M) and rho > 0")
    loss = M * float(np.mean(1 + np.cos(np.pi * np.clip(margins / rho, 0, 1)))) / 2
    A = 42 * math.sqrt(3 * M) * math.pi / rho * math.log(64 * m) ** 1.5 * rademacher(graph)
    fixed_point = ((A + math.sqrt(A**2 + 8 * surprise(delta, 2) / m)) / 2) ** 2
    slack = 18 * M * v * fixed_point + M * (12 * v + 14) * surprise(delta, 2) / (3 * m)
    return Result("smooth", "rate", max(v / (v - 1) * loss, loss + slack))


def capacity_rate(graph: Summary, mu: float, c: float = 1, gamma: float = 1) -> Result:
    """Theorem 3: gamma (mu s)^c / m^(2 / (c + 2)), if log covering numbers are at most gamma / eps^c, 0 < c < 2."""
    require(0 < c < 2, "0 < c < 2")
    return Result("capacity", "rate", gamma * (mu * graph.s) ** c / graph.m ** (2 / (c + 2)))


def excess_risk_rate(graph: Summary, mu: float, c: float = 1, gamma: float = 1, D: float = 1) -> Result:
    """Theorem 3 and Corollary 3: D ln^c(mu s gamma sqrt(m)) / m, if log covering numbers are at most
    D ln^c(gamma / eps). As an excess risk, it needs the empirical minimiser and a Bernstein condition.
    """
    return Result("excess_risk", "rate", D * max(1, math.log(mu * graph.s * gamma * math.sqrt(graph.m))) ** c / graph.m)
