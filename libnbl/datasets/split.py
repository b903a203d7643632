"""A stratified train and test split for datasets that come without one."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from libnbl.arrays import Flags, Integers
from libnbl.datasets.dataset import as_lists
from libnbl.hashing import digest_long_list

# The sides of a unit.
UNPLACED, TRAIN, TEST = -1, 0, 1
_TEST_SHARE = 0.2
# A group may be held out freely up to this share of the test rows: the first, or the second if such groups are usual.
_FAIR_SHARES = (0.1, 0.25)
# A larger group is held out only while the test rows are fewer than this share of their target.
_ENOUGH = 0.7
_SWEEPS = 3


def split_by_class(units: Integers, labels: Integers, names: pa.Array, earlier: Integers, is_group: Flags) -> Flags:
    """Return whether each row is a test row, given the numbers of its unit and its class. A unit stays together.

    The other arguments have an entry for each unit. Its name is a digest of its content, and units are numbered in the
    order of their names, which is as good as a seeded shuffle. A unit keeps its `earlier` side, and new ones top each
    class up to its share. A group holds different rows; any other unit is one row, perhaps repeated.
    """
    if not len(units):
        return np.zeros(0, bool)
    split = _Split(units, labels, names, earlier)
    groups = np.flatnonzero(is_group & (split.sizes > 0))
    new_groups = groups[split.sides[groups] == UNPLACED]
    if len(new_groups):
        split.hold_out_small_groups(new_groups, groups)
    split.hold_out_single_rows()
    split.hold_out_large_groups(new_groups)
    return np.asarray(split.sides[units] == TEST)


class _Split:
    """A split in the making. `counts` has the rows of each unit by class, and `tested` the test rows of each class."""

    def __init__(self, units: Integers, labels: Integers, names: pa.Array, earlier: Integers) -> None:
        labels = np.unique(labels, return_inverse=True)[1]
        by_class = sparse.csc_array((np.ones(len(units), np.int32), (units, labels)), (len(names), labels.max() + 1))
        members = [by_class.indices[start:stop] for start, stop in pairwise(by_class.indptr)]
        # The order of the classes must not depend on their names.
        keys = [(len(each), digest_long_list(as_lists(names.take(each)))) for each in members]
        order = sorted(range(len(members)), key=keys.__getitem__)
        self.classes, self.counts = [members[number] for number in order], by_class[:, order].tocsr().sorted_indices()
        self.totals: list[int] = self.counts.sum(axis=0).tolist()
        self.sizes, self.target = self.counts.sum(axis=1), _TEST_SHARE * len(units)
        self.sides = earlier.astype(np.int8)
        for each in self.classes:  # Relabelling can leave a class no training row, and then it is placed afresh.
            if (earlier[each] == TEST).all():
                self.sides[each] = UNPLACED
        self.tested: list[int] = ((self.sides == TEST) @ self.counts).tolist()

    def hold_out_small_groups(self, new: Integers, groups: Integers) -> None:
        """Move groups to the other side whenever that brings each class's grouped rows nearer to the test share."""
        low, high = (share * self.target for share in _FAIR_SHARES)
        largest = min(max(low, 2 * np.median(self.sizes[groups])), high)
        shares, grouped = np.array(self.tested, float), self.counts[groups].tocoo()
        np.add.at(shares, grouped.col, grouped.data * (_TEST_SHARE - (self.sides[groups] == TEST)[grouped.row]))
        self.sides[new], wanted = TRAIN, shares.tolist()
        for unit in np.tile(new[self.sizes[new] <= largest], _SWEEPS):
            if self._gain(unit, wanted) > 0 and (self.sides[unit] == TEST or self._can_spare(unit)):
                self._change_side(unit)

    def hold_out_single_rows(self) -> None:
        """Top each class up to its share with the units that are not yet placed."""
        for number, members in enumerate(self.classes):
            wanted, new = max(1, round(_TEST_SHARE * self.totals[number])), members[self.sides[members] == UNPLACED]
            self.sides[new] = TRAIN
            for unit in new:
                if (lacking := wanted - self.tested[number]) <= 0:
                    break
                # So many identical rows that they would swamp the test set stay in training.
                if dict(self._contents(unit))[number] <= 2 * lacking and self._can_spare(unit):
                    self._change_side(unit)

    def hold_out_large_groups(self, new: Integers) -> None:
        """Add groups, smallest first, while the test rows are too few or lack a class."""
        wanted, held_out = [_TEST_SHARE * total for total in self.totals], sum(self.tested)
        for unit in new[np.argsort(self.sizes[new], kind="stable")]:
            if self.sides[unit] == TEST or not self._can_spare(unit):
                continue
            size = self.sizes[unit]
            untested = sum(count for number, count in self._contents(unit) if not self.tested[number])
            adds_a_class = untested and (size <= _FAIR_SHARES[1] * self.target or 2 * untested >= size)
            if adds_a_class or (held_out < _ENOUGH * self.target and self._gain(unit, wanted) > 0):
                self._change_side(unit)
                held_out += size

    def _contents(self, unit: int) -> Iterator[tuple[int, int]]:
        """Yield the number of each class in a unit, and its rows there."""
        entries = slice(self.counts.indptr[unit], self.counts.indptr[unit + 1])
        return zip(self.counts.indices[entries].tolist(), self.counts.data[entries].tolist(), strict=True)

    def _change_side(self, unit: int) -> None:
        sign = -1 if self.sides[unit] == TEST else 1
        for number, count in self._contents(unit):
            self.tested[number] += sign * count
        self.sides[unit] = TEST if sign > 0 else TRAIN

    def _can_spare(self, unit: int) -> bool:
        """Tell whether each class of a unit would still have rows to train on without it."""
        return all(self.tested[number] + count < self.totals[number] for number, count in self._contents(unit))

    def _gain(self, unit: int, wanted: list[float]) -> float:
        """Return how far the sum of (tested - wanted)^2 / total over the classes falls if a unit changes sides."""
        sign = -1 if self.sides[unit] == TEST else 1
        return sum(
            count * (2 * sign * (wanted[number] - self.tested[number]) - count) / self.totals[number]
            for number, count in self._contents(unit)
        )


def inseparable(numbers: Integers, groups: pa.Array) -> Integers:
    """For each row, the least number among the rows that are linked to it by having one number or one group."""
    if groups.null_count == len(groups):
        return numbers
    codes = groups.dictionary_encode().indices.fill_null(-1).to_numpy()
    count, is_grouped = numbers.max() + 1, codes >= 0
    edges = (numbers[is_grouped], count + codes[is_grouped])  # A graph with a node for each number and each group.
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), (count + codes.max() + 1,) * 2)
    sets = connected_components(graph, directed=False)[1]
    return np.asarray(np.unique(sets, return_index=True)[1][sets[numbers]], numbers.dtype)
