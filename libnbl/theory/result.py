"""A number from a theorem, and how far it may be trusted."""

import math
from dataclasses import dataclass
from typing import Literal

from libnbl.errors import InputError

Kind = Literal["bound", "estimate", "rate"]


@dataclass(frozen=True)
class Result:
    """A bound holds as computed. An estimate has a sample's value where the theorem has the population's.
    A rate has an unknown constant, or a gap in its proof, and guarantees nothing.

    `ceiling` is the most that the quantity could be in any case.
    """

    name: str
    kind: Kind
    value: float
    ceiling: float = math.inf

    @property
    def vacuous(self) -> bool:
        return self.value >= self.ceiling

    def __str__(self) -> str:
        caveat = "a rate, not a guarantee" if self.kind == "rate" else f"{'vacuous ' * self.vacuous}{self.kind}"
        return f"{self.name}: {self.value:.4g} ({caveat})"


def require(holds: bool, condition: str) -> None:
    if not holds:
        raise InputError(f"the result holds only if {condition}")


def surprise(delta: float, events: float = 1) -> float:
    """Return ln(events / delta), the term that a union bound over this many events adds to a bound."""
    require(0 < delta < 1, f"0 < delta < 1, and delta is {delta}")
    return math.log(events / delta)
