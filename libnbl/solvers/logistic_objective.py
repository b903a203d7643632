"""C * sum of log losses + |W|^2 / 2, arranged so that an iteration reads the features twice."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, ClassVar

import numpy as np

from libnbl.arrays import Array, Floats, Tensor, beside, inner
from libnbl.blocks.rows import hold
from libnbl.solvers.centred import Centred
from libnbl.solvers.curvature import Curvature
from libnbl.solvers.logistic_loss import LEAST_LOG_PROBABILITY, START, Keyed, LogisticLoss

_STIFF_SHARE_REMOVED = 0.8
_LEAST_RANK = 8
_PRECONDITIONER_VALUES = 8_000_000
_STIFFNESS_PER_DIRECTION = 300  # Over the classes, since more of them make a direction cheaper beside an iteration.
_LEAST_STIFFNESS_TO_FOLLOW = 200
_ARRAYS_PER_ROW = 5  # The margins and residuals, those of the step that is tried, and the margins' slopes.
_KEYS = count(START + 1)


def penalty(point: Tensor) -> float:
    return inner(point[:, :-1], point[:, :-1]) / 2


def keyed(values: Tensor) -> Keyed:
    return Keyed(next(_KEYS), values)


def rank_in_blocks(width: int, class_count: int) -> int:
    """Give the most directions that the preconditioner has when the rows are in blocks.

    Its matrices are sent between workers. So they take at most 32 MB, or nine times the size of a gradient if that is
    more, however many rows there are.
    """
    affordable = math.sqrt(max(_PRECONDITIONER_VALUES / class_count, 9 * width))
    return max(_LEAST_RANK, round(min(affordable, _most_useful_rank(width))))


def _most_useful_rank(width: int) -> float:
    """Beyond this many directions, refreshing them costs more than the iterations that they save."""
    return 8 * math.sqrt(width)


def preconditioner_bytes(width: int, class_count: int) -> int:
    """Give the size of the preconditioner's matrices when the rows are in blocks."""
    return 4 * class_count * min(width, rank_in_blocks(width, class_count)) ** 2


def values_per_row(width: int, class_count: int) -> int:
    """Count the numbers that the solver keeps for each row of a block, besides its features."""
    return _ARRAYS_PER_ROW * class_count + rank_in_blocks(width, class_count) + 8


class LogisticObjective:
    """The objective at a current `point`, (classes, features + 1), whose last column holds the intercepts.

    The point starts at the class shares. This class holds nothing for each row. That is left to a `LogisticLoss` for
    each block, which may be on another machine, and `total` adds up their answers. `given` is as for that class.
    """

    loss_type: ClassVar[type[LogisticLoss]] = LogisticLoss
    curvature_type: ClassVar[type[Curvature]] = Curvature
    skipped_refreshes: ClassVar[tuple[int, ...]] = (1,)

    def __init__(
        self,
        rows: Centred,
        labels: Array,
        class_count: int,
        sample_weight: Floats | None = None,
        least_log_probability: float = LEAST_LOG_PROBABILITY,
        given: Centred | None = None,
    ) -> None:
        self.rows, self.class_count, self.xp, like = rows, class_count, rows.xp, rows.offset
        self._start = beside(self._first_intercepts(labels, sample_weight), like)
        make = partial(self.loss_type, like, least_log_probability, given.as_one_block() if given else None)
        self._over_blocks = hold(
            rows.stored, make, labels, sample_weight, values_per_row=values_per_row(rows.width, len(self._start))
        )
        self.curvature: Any = None
        self.restart()

    def restart(self) -> None:
        """Go back to zero weights and the intercepts of the class shares."""
        like, self.iteration = self.rows.offset, 0
        point = self.xp.zeros((len(self._start), self.rows.width + 1), dtype=like.dtype, device=like.device)
        point[:, -1] = self._start
        self._jump(Keyed(START, point))

    def _first_intercepts(self, labels: Array, sample_weight: Floats | None) -> Floats:
        log_shares = np.log(np.bincount(labels, sample_weight))
        return np.asarray(log_shares - log_shares.mean())

    @property
    def point(self) -> Tensor:
        return self._position.values

    def total(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Add up `call(loss, *arguments)` over the blocks' losses, at the current point."""
        return self._over_blocks(partial(_at_point, self._position, call, arguments))

    def as_tensor(self, values: Floats) -> Tensor:
        """Convert NumPy values to the solver's type and device."""
        return self.xp.astype(beside(values, self.point), self.point.dtype)

    def strength_for(self, C: float) -> float:
        """Two classes get the rows -w/2 and w/2, whose penalty is half that of scikit-learn's single row w."""
        return C / 2 if self.class_count == 2 else C

    def stiffness(self, strength: float) -> float:
        """Estimate the trace of one class's block of the loss's Hessian. The penalty's eigenvalues are 1."""
        return float(strength * self.rows.spread * self.rows.count / self.class_count)

    def prepare_for(self, strength: float) -> None:
        """Give the preconditioner as many directions as are stiff, while it costs less than an iteration."""
        rows = self.rows
        most = _most_useful_rank(rows.width) if rows.is_whole else rank_in_blocks(rows.width, len(self.point))
        affordable = min((rows.count * rows.width / 10) ** (1 / 3), most)
        stiff = self.stiffness(strength) * max(self.class_count, 10) / _STIFFNESS_PER_DIRECTION
        rank = max(_LEAST_RANK, round(min(affordable, stiff)))
        if not self.curvature or min(rank, rows.width) >= 2 * self.curvature.rank:
            self._use_directions(rank)
            self.iteration = 0

    def _use_directions(self, rank: int) -> None:
        self.curvature = None  # Never two in memory.
        self.curvature = self.curvature_type(self.rows, rank)
        self.basis = keyed(self.curvature.basis)

    def begin(self, strength: float) -> None:
        """Take a new C, from the current point."""
        self.strength = strength
        self.iteration = min(self.iteration, 2)
        self.value = strength * self._loss + penalty(self.point)

    def move_to(self, point: Tensor, strength: float) -> None:
        """Jump to `point`, with margins computed afresh from the features."""
        self._jump(keyed(point))
        self.begin(strength)

    def _jump(self, position: Keyed) -> None:
        self._position = position
        self._loss: float = self.total(getattr, "value")

    def gradient(self) -> Tensor:
        self._update_curvature()
        self.last_gradient = self.plain_gradient()
        return self.last_gradient

    def plain_gradient(self) -> Tensor:
        """Return the gradient, and leave the preconditioner as it is."""
        gradient = self.total(self.loss_type.gradient)
        gradient *= self.strength
        gradient[:, :-1] += self.point[:, :-1]
        return gradient

    def estimate_gap(self, gradient: Tensor) -> float:
        """Return |gradient|^2 / 2, less the part in the stiff directions that a proof usually removes."""
        return penalty(gradient) - _STIFF_SHARE_REMOVED * penalty(self.curvature.inside(gradient))

    def _update_curvature(self) -> None:
        """Refresh the preconditioner at iterations 0, 2, 4, 8 ..., since the probabilities settle as they go."""
        iteration, self.iteration = self.iteration, self.iteration + 1
        if iteration.bit_count() > 1 or iteration in self.skipped_refreshes:
            return
        rows, width, classes, rank = self.rows.count, self.rows.width, len(self.point), 2 * self.curvature.rank
        # A problem that is still open this late repays more directions, while their blocks fit in memory.
        is_affordable = max(classes * rank, 2 * rows) * rank <= max(rows * width / 2, 8 * classes * width, 1 << 22)
        is_affordable &= self.rows.is_whole or rank <= rank_in_blocks(width, classes)
        if iteration >= 32 and self.curvature.rank < min(rows, width) and is_affordable:
            self._use_directions(rank)
        if not 0 < iteration < 8 or self.stiffness(self.strength) > _LEAST_STIFFNESS_TO_FOLLOW:
            sums = self.total(self.loss_type.hessians, self.basis, self.strength, rows, not iteration)
            self.curvature.update(self.strength, self.class_count, *sums)

    def precondition(self, vector: Tensor) -> Tensor:
        return self.curvature.solve(vector)

    def aim(self, direction: Tensor) -> None:
        self.direction = keyed(direction)

    def try_step(self, step: float) -> tuple[float, float]:
        direction = self.direction.values
        self.trial = keyed(point := self.point + step * direction)
        loss, slope = self.total(self.loss_type.try_step, self.direction, step, self.trial.key)
        self._trial_values = loss, self.strength * loss + penalty(point)
        return self._trial_values[1], self.strength * slope + inner(point[:, :-1], direction[:, :-1])

    def accept(self) -> None:
        self._position, (self._loss, self.value) = self.trial, self._trial_values


def _at_point(point: Keyed, call: Callable[..., Any], arguments: tuple[Any, ...], loss: LogisticLoss) -> Any:
    loss.go_to(point)
    return call(loss, *arguments)
