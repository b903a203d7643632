"""What the two papers prove, as things to compute: diagnostics, bounds, estimates and rates."""

from libnbl.theory import li_liu, zheng
from libnbl.theory.factor_graph import FactorGraph, Summary
from libnbl.theory.fitted import head_bounds
from libnbl.theory.result import Result

__all__ = ["FactorGraph", "Result", "Summary", "head_bounds", "li_liu", "zheng"]
