"""A linear scorer on labelled samples as a factor graph: f(x, y) = sum over factors h of <w, Psi_h(x, y_h)>."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from libnbl.arrays import Array, Floats, Integers
from libnbl.blocks.rows import Matrix, each_row
from libnbl.solvers.chains import Chains, max_product
from libnbl.theory.result import require

Loss = Literal["additive", "multiplicative"]


@dataclass(frozen=True)
class Summary:
    """All that the margin bounds need to know, for m samples and weights measured in the p-norm.

    s: the most factors in a sample. k: the local labellings of all factors of all samples.
    spread: the sum over samples of factors x local labellings. Lambda: a limit on the weights' norm.
    r: the largest q-norm of any Psi_h, with 1/p + 1/q = 1. M: the largest task loss.
    """

    m: int
    s: int
    k: float
    spread: float
    Lambda: float
    r: float
    p: float = 2
    M: float = 1

    def __post_init__(self) -> None:
        require(1 < self.p <= 2 and self.Lambda > 0 and self.r > 0, "1 < p <= 2, and Lambda and r are above 0")

    @classmethod
    def multiclass(cls, m: int, K: int, Lambda: float, r: float, p: float = 2) -> "Summary":
        return cls(m, 1, m * K, m * K, Lambda, r, p)


class FactorGraph:
    """Each token has a factor, `weights` (K, n) with `intercepts`. A chain adds `start` to the first token's, and
    a factor, `transitions`, for each neighbouring pair. With no `lengths`, each row is a sample: the multiclass case.

    `labels` are numbered from 0. The task loss is the share of a sample's tokens that are wrong.
    """

    def __init__(
        self,
        features: Matrix,
        labels: Integers,
        weights: Floats,
        intercepts: Floats,
        lengths: ArrayLike | None = None,
        start: Floats | None = None,
        transitions: Floats | None = None,
    ) -> None:
        self.features, self.chains = features, Chains(lengths, len(labels))
        self.has_start, self.has_pairs = start is not None, transitions is not None
        self.parameters = np.concatenate(
            [np.ravel(part) for part in (weights, intercepts, start, transitions) if part is not None]
        )
        self.labels = labels[self.chains.rows]
        self.unary = self.chains.pack(each_row(features, lambda rows: rows @ weights.T.astype(np.float64) + intercepts))
        if start is not None:
            self.unary[:, : self.chains.count] += start[:, None]
        self.transitions = np.broadcast_to(0.0, (len(weights),) * 2) if transitions is None else transitions
        self.is_wrong = np.arange(len(weights))[:, None] != self.labels
        self.true_scores = self.chains.score(self.unary, self.transitions, self.labels)

    def summary(self, p: float = 2) -> Summary:
        """Gather what the margin bounds need, with Lambda set to the weights' own p-norm."""
        require(1 < p <= 2, "1 < p <= 2")
        q, lengths, K = p / (p - 1), self.chains.lengths, len(self.unary)
        powers = each_row(self.features, lambda rows: np.linalg.norm(rows, q, axis=1)).astype(np.float64) ** q + 1
        powers[self.chains.rows[: self.chains.count]] += self.has_start
        pairs = (lengths - 1) * self.has_pairs
        factors, labellings = lengths + pairs, lengths * float(K) + pairs * float(K) ** 2
        norm, r = float(np.linalg.norm(self.parameters, p)), float(powers.max() ** (1 / q))
        return Summary(len(lengths), int(factors.max()), labellings.sum(), float(factors @ labellings), norm, r, p)

    def margins(self) -> Floats:
        """Give each sample's margin: f(x, y) less the best score of any labelling that has some token wrong."""
        through = self.unary + sum(
            self.chains.best_scores(self.unary, self.transitions, backward=backward) for backward in (False, True)
        )
        rivals = np.full(self.chains.count, -np.inf)
        np.maximum.at(rivals, self.chains.owners, through.max(axis=0, where=self.is_wrong, initial=-np.inf))
        return np.asarray(self.true_scores - rivals)

    def losses(self, rho: float, loss: Loss = "additive") -> Floats:
        """Each sample's greatest L - d (additive) or L (1 - d) (multiplicative) over other labellings, within [0, 1].

        L is the task loss, and d = (f(x, y) - f(x, y')) / rho.
        """
        require(
            rho > 0 and loss in ("additive", "multiplicative"), "rho > 0 and the loss is additive or multiplicative"
        )
        lengths = self.chains.lengths
        if loss == "additive":  # Viterbi, with each wrong token's share of L added.
            unary = self.unary + rho * self.is_wrong / lengths[self.chains.owners]
            best = (self.chains.best_scores(unary, self.transitions) + unary)[:, self.chains.last].max(axis=0)
            return np.asarray(np.clip((best - self.true_scores) / rho, 0, 1))
        slack = np.maximum(1 - (self.true_scores - self._best_by_distance()) / rho, 0)
        return np.asarray(np.minimum((np.arange(len(slack))[:, None] / lengths * slack).max(axis=0), 1))

    def _best_by_distance(self) -> Floats:
        """Give the best score of a labelling for each number of wrong tokens (rows) and each sample (columns).

        This costs as many Viterbi passes as the longest sample has tokens.
        """

        def with_token(incoming: Array, at: slice | Integers) -> Floats:
            one_more = np.concatenate([np.full_like(incoming[:1], -np.inf), incoming[:-1]])
            return np.where(self.is_wrong[:, at], one_more, incoming) + self.unary[:, at]

        messages = np.full((self.chains.lengths.max() + 1, *self.unary.shape), -np.inf)
        messages[0] = 0
        self.chains.sweep(messages, lambda incoming, at: max_product(with_token(incoming, at), self.transitions))
        return np.asarray(with_token(messages[..., self.chains.last], self.chains.last).max(axis=1))
