"""One logistic regression per tag, all solved together."""

from typing import ClassVar

import numpy as np

from libnbl.arrays import Flags, Floats, Tensor
from libnbl.blocks.rows import on_cpus
from libnbl.solvers.centred import Centred
from libnbl.solvers.logistic_path import LogisticPath
from libnbl.solvers.newton import Newton
from libnbl.solvers.tag_objective import TagObjective


class TagPath(LogisticPath):
    """Minimises the sum over the tags of scikit-learn's two-class objective. `flags` and `weights` are (rows, tags).

    Each tag must be on in some rows and off in others. The tolerance is a share of the sum.
    """

    version: ClassVar[int] = 1

    def __init__(self, features: Tensor, flags: Flags, weights: Floats | None = None, expected_fits: int = 1) -> None:
        self.flags, self.weights = flags, weights
        self._start(features, flags.shape[1], expected_fits)

    def _objective_on(self, rows: Centred, given: Centred | None) -> TagObjective:
        return TagObjective(rows, self.flags, self.flags.shape[1], self.weights, given=given)

    @property
    def _newton_classes(self) -> int:
        return 2

    def _finish(
        self, weights: Floats, intercepts: Floats, tolerance: float, max_iterations: int
    ) -> tuple[Floats, Floats, int, bool]:
        """Finish the tags one by one, each as two classes with the weights -w/2 and w/2."""
        features, halves, iterations, converged = on_cpus(self.features), np.array([-0.5, 0.5]), 0, True
        for tag, flags in enumerate(self.flags.T):
            newton = Newton(features, flags.astype(int), 2, None if self.weights is None else self.weights[:, tag])
            start = np.outer(halves, weights[tag]), halves * intercepts[tag]
            pair, offsets = newton.solve(self.reached / 2, *start, tolerance, max_iterations)
            weights[tag], intercepts[tag] = pair[1] - pair[0], offsets[1] - offsets[0]
            iterations, converged = max(iterations, newton.iterations), converged and newton.converged
        return weights, intercepts, iterations, converged
