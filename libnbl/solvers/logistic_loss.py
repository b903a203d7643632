"""The log losses of one block of rows: everything in logistic regression that has a value for each row."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from libnbl.arrays import Array, Floats, Tensor, beside, inner, on_host
from libnbl.solvers.centred import CentredBlock
from libnbl.solvers.curvature import Projection

LEAST_LOG_PROBABILITY = -43  # A product of two is still a normal float32. Denormals slow a product many times over.
ROUNDING_UNITS = 100
# The key of the first point, whose weights are all zero.
START = 0


class Keyed(NamedTuple):
    """A point, a direction or a basis, with a number by which a block recognises what it has already computed."""

    key: int
    values: Tensor


class LogisticLoss:
    """The sum of the weighted log losses of the rows `read() - offset`, whose classes are `codes`.

    A point is (classes, features + 1), with the intercepts last. After `go_to`, `margins`, (classes, rows), is each
    class's score less that of the row's own class, and `residuals` holds the probabilities less the one-hot labels.
    Margins are linear in the point, so a search along a line does not touch the features.

    Whatever is kept between calls only saves time: a new object gives the same answers. That is how another worker
    takes a block over. `given` has the rows as the caller gave them, if these are in other coordinates.
    """

    projection_type: ClassVar[type[Projection]] = Projection

    def __init__(
        self,
        offset: Tensor,
        least_log_probability: float,
        given: CentredBlock | None,
        read: Callable[[], Tensor],
        labels: Array,
        sample_weight: Floats | None,
    ) -> None:
        self.rows, self.count = CentredBlock(offset, read), len(labels)
        self.given, self.xp, self.least_log_probability = given or self.rows, self.rows.xp, least_log_probability
        self.sample_weight = None if sample_weight is None else self._by_row(sample_weight)
        self._take_labels(labels)
        self._key: int | None = None
        self._trial: tuple[int, Tensor, float, Tensor] | None = None
        self._remembered: dict[str, tuple[int, Any]] = {}

    def _take_labels(self, labels: Array) -> None:
        self.own = (beside(labels, self.rows.offset), beside(np.arange(self.count), self.rows.offset))

    def _by_row(self, values: Array) -> Tensor:
        """Convert values with a row's entries in each row to the solver's type, device and layout."""
        like = self.rows.offset
        return self.xp.astype(beside(np.ascontiguousarray(values.T), like), like.dtype)

    def go_to(self, point: Keyed) -> None:
        """Set `margins`, `value` and `residuals`, from the last step tried if that led to this point."""
        if point.key == self._key:
            return
        if self._trial and self._trial[0] == point.key:
            _, self.margins, self.value, self.residuals = self._trial
        else:
            if point.key == START:
                self.margins = self.relative(self._scores_of(point.values[:, -1:]))
            else:
                self.margins = self.margins_of(point.values)
            self.value, self.residuals = self.evaluate(self.margins)
        self._key, self._trial = point.key, None
        self._remembered.pop("change", None)

    def _scores_of(self, intercepts: Tensor) -> Tensor:
        """Return the scores at zero weights, without reading the rows."""
        return self.xp.repeat(intercepts, self.count, axis=1)

    def remember(self, name: str, of: Keyed, compute: Callable[[Tensor], Any]) -> Any:
        """Return `compute(of.values)`, which is kept until something else is asked for under this name."""
        if self._remembered.get(name, (None,))[0] != of.key:
            self._remembered.pop(name, None)  # Never two in memory.
            self._remembered[name] = of.key, compute(of.values)
        return self._remembered[name][1]

    def projection(self, basis: Keyed) -> Projection:
        projection: Projection = self.remember("projection", basis, lambda each: self.projection_type(self.rows, each))
        return projection

    def slopes_along(self, direction: Keyed) -> Tensor:
        """Return the change in the margins for a unit step in this direction."""
        return self.remember("change", direction, self.margins_of)

    def try_step(self, direction: Keyed, step: float, key: int) -> tuple[float, float]:
        """Return the value and its slope this far along the direction, at the point that will have this key."""
        self._trial, slopes = None, self.slopes_along(direction)
        margins = self.margins + step * slopes
        value, residuals = self.evaluate(margins)
        self._trial = key, margins, value, residuals
        return value, inner(self.weighted(residuals), slopes)

    def margins_of(self, point: Tensor, rows: CentredBlock | None = None) -> Tensor:
        free = self._free(point)
        return self.relative(self._for_every_class((rows or self.rows).scores(free[:, :-1], free[:, -1])))

    def gradient_of(self, residuals: Tensor, rows: CentredBlock | None = None) -> Tensor:
        """Return the gradient that these residuals would give."""
        return self._for_every_class((rows or self.rows).sums(self.weighted(self._free(residuals))))

    def gradient(self) -> Tensor:
        return self.gradient_of(self.residuals)

    def given_value(self, point: Tensor) -> float:
        """Compute the value afresh, at a point in the coordinates of the `given` rows."""
        return self.evaluate(self.margins_of(point, self.given))[0]

    def hessians(self, basis: Keyed, strength: float, all_rows: int, alike: bool) -> tuple[Tensor, Tensor]:
        """Return these rows' part of what `Curvature.update` takes."""
        return self.projection(basis).hessians(strength, self.residuals, self.sample_weight, all_rows, alike=alike)

    def relative(self, scores: Tensor) -> Tensor:
        """Turn scores into margins, in place."""
        scores -= scores[self.own]
        return scores

    def weighted(self, by_row: Tensor) -> Tensor:
        return by_row if self.sample_weight is None else by_row * self.sample_weight

    def probabilities(self, residuals: Tensor) -> Tensor:
        probabilities = self.xp.asarray(residuals, copy=True)
        probabilities[self.own] = self.xp.clip(1 + residuals[self.own], 0, None)
        return probabilities

    def response(self, probabilities: Tensor, margin_changes: Tensor) -> Tensor:
        """Return the first-order change in the probabilities when the margins change. All are (classes, rows)."""
        changes = probabilities * margin_changes
        changes -= probabilities * self.xp.sum(changes, axis=0)
        return changes

    def evaluate(self, margins: Tensor) -> tuple[float, Tensor]:
        """Return the value and the residuals.

        Both come from the wrong classes' total, which keeps its digits where 1 - p would round to zero.
        """
        xp = self.xp
        peak = xp.max(margins, axis=0)
        residuals = margins - peak
        xp.exp(xp.clip(residuals, self.least_log_probability, None, out=residuals), out=residuals)
        residuals[self.own] = 0
        wrong = xp.sum(residuals, axis=0)
        residuals[self.own] = -wrong
        residuals /= wrong + xp.exp(-peak)
        return float(xp.sum(self.weighted(peak + xp.log1p(wrong + xp.expm1(-peak))), dtype=xp.float64)), residuals

    def _free(self, by_class: Tensor) -> Tensor:
        """The classes sum to zero, so of two, only the second goes through the features."""
        return by_class[1:] if len(by_class) == 2 else by_class

    def _for_every_class(self, free: Tensor) -> Tensor:
        return self.xp.concat([-free, free]) if len(free) == 1 else free

    def intercept_sums(self, residuals: Tensor) -> tuple[Floats, Floats]:
        """Return the sums over these rows from which `intercept_step` finds its step."""
        probabilities = self.probabilities(residuals)
        couplings = on_host(self.weighted(probabilities) @ probabilities.T).astype(np.float64)
        return couplings, on_host(self.xp.sum(self.weighted(residuals), axis=1, dtype=self.xp.float64))

    @staticmethod
    def intercept_step(curvatures: Floats, totals: Floats) -> Floats:
        """Return the Newton step on the intercepts alone, whose linear effect makes each class's residuals sum to 0."""
        # The intercepts' Hessian is the Laplacian of the couplings. Built so, its diagonal has no cancellation.
        np.fill_diagonal(curvatures, 0)
        degrees = curvatures.sum(axis=1)
        hessian = np.diag(degrees * (1 + 1e-12) + 1e-300) - curvatures
        # Only differences between intercepts matter, so that of the most strongly coupled class stays.
        moved, step = np.arange(len(degrees)) != degrees.argmax(), np.zeros(len(degrees))
        step[moved] = np.linalg.solve(hessian[moved][:, moved], -totals[moved])
        return step

    def shifted(self, residuals: Tensor, step: Tensor) -> Tensor:
        """Return the residuals after the linear effect of this step in the intercepts."""
        return residuals + self.response(self.probabilities(residuals), step[:, None] - step[self.own[0]])

    def entropies(self, residuals: Tensor) -> Tensor | None:
        """Return the entropy of each row's labels plus `residuals`, or None if those are not probabilities."""
        xp, wrong, limits = self.xp, -residuals[self.own], self.xp.finfo(residuals.dtype)
        others = xp.asarray(residuals, copy=True)
        others[self.own] = 0
        if not (xp.min(others) >= 0 and xp.max(wrong) <= 1 + ROUNDING_UNITS * limits.eps):
            return None
        entropies = -xp.sum(others * xp.log(others + limits.tiny), axis=0)
        return entropies - (1 - wrong) * xp.log1p(-xp.clip(wrong, None, 1 - limits.eps))
