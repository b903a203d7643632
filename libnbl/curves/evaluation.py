"""One matrix of features under one design: everything that a point of a curve needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from libnbl.arrays import Integers
from libnbl.blocks.rows import Matrix, Rows
from libnbl.blocks.team import Team
from libnbl.curves.design import FOLDS, Design, Trial
from libnbl.curves.familiarity import HeldOutFamiliarity
from libnbl.curves.fitting import Outcome, fit_and_score
from libnbl.heads.head import Head
from libnbl.heads.pool import Pool


class Evaluation:
    """`features` has a row for each row of the design. `with_pool` says whether any head learns from a pool.

    The features need not be an array: it is enough that indexing them with row numbers gives one.

    A held-out design has one pool, built here, of the unlabelled rows and the training rows. Under cross-validation
    a pool must leave out its fold's test rows. So only the unlabelled rows' graph is built here, if they are many,
    and each fold's training rows join it.
    """

    def __init__(self, design: Design, features: Matrix, *, with_pool: bool = False) -> None:
        self.design, self.features = design, features
        self.unlabelled = design.pool(design.unlabelled)
        self.pool: Pool | None = None
        with_pool &= design.target.is_single_label
        if with_pool and not design.is_cross_validated:
            self.pool = self._pool_of(Pool.thinned(design.pool(design.train)), self.unlabelled)
        elif with_pool and len(self.unlabelled) >= len(design.train):
            self.pool = self._pool_of(self.unlabelled)
        self._fold_pools: dict[bytes, Pool] = {}

    @contextmanager
    def in_blocks(self, team: Team) -> Iterator[None]:
        """Within this block, the team computes on large sets of rows. Only heads that work in blocks may be fitted."""
        source = self.features
        self.features = Rows.of(source, team, len(self.design.target.classes))
        try:
            yield
        finally:
            self.features = source

    @cached_property
    def familiarity(self) -> HeldOutFamiliarity:
        """What the labelled rows look like, which is the same for every head."""
        return HeldOutFamiliarity(self.design, self.features)

    def score(self, head: Head, m: int, seed: int, trials: list[Trial] | None = None) -> tuple[Outcome, Head]:
        """Compute one point of a curve. Returns its metrics and the head as fitted in the last fold."""
        pools = [self.pool_for(head, fold.train) for fold in self.design.folds(seed)]
        return fit_and_score(head, self.features, self.design.target, trials or self.design.trials(m, seed), pools)

    def fit_on(self, head: Head, rows: Integers) -> Head:
        """Fit the head on any of the labelled rows, the test rows too. All such fits share one pool."""
        pool = self.pool_for(head, self.design.train)
        return self.design.target.fit(head, self.features, rows, pool)

    def pool_for(self, head: Head, train: Integers) -> Pool | None:
        """Give the pool for a fit whose subset is drawn from these training rows."""
        if not (head.uses_pool and self.design.target.is_single_label):
            return None
        if not self.design.is_cross_validated:
            return self.pool
        key = train.tobytes()
        if key not in self._fold_pools:
            if len(self._fold_pools) >= FOLDS:  # A new seed: the last one's are done with.
                self._fold_pools.clear()
            self._fold_pools[key] = (
                self.pool.with_rows(self.features[Pool.thinned(train)])
                if self.pool
                else self._pool_of(train, self.unlabelled)
            )
        return self._fold_pools[key]

    def _pool_of(self, *parts: Integers) -> Pool:
        rows = np.concatenate(parts)
        return Pool.of(self.features[rows[Pool.thinned(np.arange(len(rows)))]])
