"""What the chain heads share: a linear head per token, and scores for the first label and for neighbouring ones."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from libnbl.arrays import Array, Floats, Integers
from libnbl.errors import InputError
from libnbl.heads.linear import LinearHead
from libnbl.heads.scorers import ChainScorer
from libnbl.solvers.chains import Chains

MAX_CHAIN_CLASSES = 1000  # A token takes K^2 time.


class ChainHead(LinearHead):
    """Rows are tokens, one sequence after another, and `lengths` has each sequence's count of them.

    A labelling scores `start_` of its first label, `transitions_[before, after]` of each neighbouring pair, and
    `class_scores` of each token. With no `lengths`, every row is a sequence of its own.
    """

    uses_sequences, takes_tags, works_in_blocks = True, False, False
    start_: Floats
    transitions_: Floats

    def fit(self, X: ArrayLike, y: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Fit on the tokens `X`, (rows, features), and a label for each."""
        features, labels = self._prepare(*self._validate(X, y))
        return self._keep(*self._solve_chains(features, labels.codes, Chains(lengths, len(features))))

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        return self._fit_scaled(self.fit, features[rows], labels[rows], lengths=lengths)

    def scorer(self) -> ChainScorer:
        return ChainScorer(**vars(super().scorer()), start=self.start_, transitions=self.transitions_)

    def check_size(self, rows: int, features: int, classes: int) -> None:
        if classes > MAX_CHAIN_CLASSES:
            raise InputError(f"a chain head takes at most {MAX_CHAIN_CLASSES:,} classes, not {classes:,}")

    def _solve_chains(self, features: Floats, codes: Integers, chains: Chains) -> tuple[Floats, Floats]:
        """Return the weights and intercepts, as for any head, and set `start_` and `transitions_`."""
        raise NotImplementedError

    def predict(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Return the best labelling of each sequence as a whole."""
        scores = self.class_scores(X)
        return np.asarray(self.classes_[self.scorer().decode(scores, lengths)])

    def predict_proba(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        """Return each token's marginals, given its whole sequence."""
        scores = self.class_scores(X)
        return self.scorer().marginals(scores, lengths)

    def predict_log_proba(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        return np.log(self.predict_proba(X, lengths))

    def decision_function(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        logs = self.predict_log_proba(X, lengths)
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs

    def score(self, X: ArrayLike, y: ArrayLike, lengths: ArrayLike | None = None) -> float:
        """Return the share of tokens that are right."""
        return float(np.mean(self.predict(X, lengths) == np.asarray(y)))
