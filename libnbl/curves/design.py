"""Which rows each point of a curve is fitted on and scored on: one held-out set, or repeated cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from libnbl.arrays import Array, Flags, Integers
from libnbl.curves.subsets import Sampler, SequenceSampler
from libnbl.errors import InputError, some

FOLDS = 5


class Split(NamedTuple):
    """`sampler` draws from the rows `train`. With no `test`, the separate test set is scored."""

    sampler: Sampler
    train: Integers
    test: Integers | None = None

    def subset(self, m: int, seed: int) -> Integers:
        return self.train[self.sampler.subset(m, seed)]


class Holdout:
    """`sampler` has all the rows that are ever fitted on, and `test_codes` the classes of those scored.

    If rows are tokens, a run of equal `test_keys` is a sequence.
    """

    def __init__(self, sampler: Sampler, test_codes: Integers, test_keys: Array | None = None) -> None:
        self.sampler, self.test_codes, self.test_keys = sampler, test_codes, test_keys

    def splits(self, seed: int) -> list[Split]:
        return [Split(self.sampler, np.arange(len(self.sampler.codes)))]

    def grid(self, sizes: Sequence[int] | None, shots: Sequence[int] | None, seeds: int) -> list[int]:
        """The sizes asked for; by default 1, 2, 5, 10, 20 ... labels per class, and all rows."""
        classes = len(self.sampler.classes)
        if sizes is None and shots is None:
            rows = self._most_rows(seeds)
            series = (self.sampler.first_size * step * 10**power for power in count() for step in (1, 2, 5))
            return self.cut_to_fit([*takewhile(lambda m: m <= 0.8 * rows, series), rows], seeds)
        asked = sizes if sizes is not None else [shot * classes for shot in shots or ()]
        for m in asked:
            self._check(m, seeds)
        return sorted(set(map(int, asked)))

    def cut_to_fit(self, sizes: Sequence[int], seeds: int) -> list[int]:
        """Those that can be drawn, with all rows in place of any that are too large."""
        usable, rows = [], self._most_rows(seeds)
        for m in sorted({min(m, rows) for m in sizes}):
            try:
                self._check(m, seeds)
            except InputError:
                continue
            usable.append(m)
        return usable or self.grid([rows], None, seeds)

    def _most_rows(self, seeds: int) -> int:
        return min(split.sampler.size for seed in range(seeds) for split in self.splits(seed))

    def _check(self, m: int, seeds: int) -> None:
        for seed in range(seeds):
            for split in self.splits(seed):
                split.sampler.check(m, seed)


class CrossValidation(Holdout):
    """Each seed deals the rows into stratified folds anew, so each is scored once by a fit that never saw it.

    Rows with the same number in `units` stay together. A class's only unit is never held out.
    """

    def __init__(self, sampler: Sampler, units: Integers) -> None:
        self.units = np.unique(units, return_inverse=True)[1]
        pairs = np.unique(np.column_stack([self.units, sampler.codes]), axis=0)
        is_lonely = np.bincount(pairs[:, 1]) < 2
        self.scored = np.flatnonzero(~np.isin(self.units, pairs[is_lonely[pairs[:, 1]], 0]))
        if not len(self.scored):
            raise InputError("no row can be held out; a class needs two different rows or groups")
        keys = sampler.keys[self.scored] if isinstance(sampler, SequenceSampler) else None
        super().__init__(sampler, sampler.codes[self.scored], keys)
        self._dealt: dict[int, list[Split]] = {}

    def splits(self, seed: int) -> list[Split]:
        if seed not in self._dealt:
            folds = self._deal(seed)[self.units]
            self._dealt[seed] = [self._split(folds == fold) for fold in np.unique(folds[self.scored])]
        return self._dealt[seed]

    def _deal(self, seed: int) -> Integers:
        """Each unit's fold: the one that has least of its classes so far, and then the smallest."""
        counts = np.zeros((self.units.max() + 1, len(self.sampler.classes)))
        np.add.at(counts, (self.units, self.sampler.codes), 1)
        luck = np.zeros(len(counts), np.uint64)
        np.maximum.at(luck, self.units, self.sampler.luck(~seed))
        folds, held = np.full(len(counts), -1), np.zeros((FOLDS, counts.shape[1]))
        # Class by class, in an order that does not depend on their names, so that the folds come out level.
        class_luck = np.zeros(counts.shape[1], np.uint64)
        np.maximum.at(class_luck, self.sampler.codes, luck[self.units])
        order = np.lexsort((luck, class_luck[counts.argmax(axis=1)], -counts.sum(axis=1)))
        for unit in order[np.isin(order, self.units[self.scored])]:
            folds[unit] = np.lexsort((held.sum(axis=1), held @ (counts[unit] / self.sampler.counts)))[0]
            held[folds[unit]] += counts[unit]
        return folds

    def _split(self, is_test: Flags) -> Split:
        train = np.flatnonzero(~is_test)
        sampler = replace(self.sampler, codes=self.sampler.codes[train], keys=self.sampler.keys[train])
        if absent := [repr(name) for name, rows in zip(sampler.classes, sampler.counts, strict=True) if not rows]:
            raise InputError(f"a fold holds every group of {some(absent)}; label more groups, or give a test part")
        return Split(sampler, train, np.flatnonzero(is_test))
