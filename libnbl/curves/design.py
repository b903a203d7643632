"""Which rows each point of a curve is fitted on and scored on: one held-out set, or repeated cross-validation."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.curves.subsets import Sampler, Sampling
from libnbl.curves.targets import Target
from libnbl.errors import InputError
from libnbl.hashing import digest_bytes, digest_values

FOLDS = 5
# To predict every labelled row, k folds cost as much as k - 1 fits on them all. So larger datasets get fewer.
_FOLDS_UP_TO_ROWS = {2_000: 5, 10_000: 3}
# Rows come in this order. Validation rows are labelled, but only the saved head is fitted on them.
ROLES = ("train", "test", "validation", "pool")


class Trial(NamedTuple):
    """The rows that one fit sees, and the rows that it is scored on."""

    train: Integers
    test: Integers


class Fold(NamedTuple):
    """The rows that may be fitted on, the sampler that draws subsets of them, and the rows that are held out."""

    train: Integers
    sampler: Sampler
    test: Integers


class Design:
    """A dataset's rows with their roles, and the sizes and seeds of the curves that are drawn on them.

    With no test rows the training rows are cross-validated: each seed deals them into stratified folds anew, so each
    is scored once by a fit that never saw it. A class's only unit is never held out.

    Parameters
    ----------
    target
        The labels of the training, test and validation rows.
    counts
        The number of rows in each of the `ROLES`.
    units
        A number for each row. Rows with the same number, such as copies or one patient's, are never separated.
    ids
        Two 64-bit words that name each row's content, from which the digests are made.
    whole_units
        The units, if `units` cuts some of them at a given split. The folds of all labelled rows keep these together.
    is_random
        Whether each labelled row was picked for labelling at random. Cross-validation fits on the others, but never
        scores them.
    sizes, shots
        The numbers of labels, in all or per class. With neither, `suggested_sizes` or else a 1, 2, 5 series is cut to
        the rows at hand.
    """

    # Why its curves cannot be extended to more labels, if so, as a clause.
    no_forecast: ClassVar[str | None] = None

    def __init__(
        self,
        target: Target,
        counts: Sequence[int],
        units: Array | None = None,
        ids: Array | None = None,
        *,
        whole_units: Array | None = None,
        is_random: Flags | None = None,
        sampling: Sampling = "stratified",
        sizes: Sequence[int] | None = None,
        shots: Sequence[int] | None = None,
        suggested_sizes: Sequence[int] | None = None,
        seeds: int = 1,
    ) -> None:
        rows = np.arange(sum(counts))
        self.train, self.test, self.validation, self.unlabelled = np.split(rows, np.cumsum(counts)[:-1])
        self.target, self.seeds, self.row_count = target, seeds, len(rows)
        self.units = rows if units is None else np.unique(units, return_inverse=True)[1]
        self.whole_units = self.units if whole_units is None else np.unique(whole_units, return_inverse=True)[1]
        self.ids = rows if ids is None else ids
        self.is_random = np.ones(len(target.codes), bool) if is_random is None else is_random
        self.sampler = self._sampler(sampling, shots is not None)
        self.is_cross_validated = not len(self.test)
        self.scored = self._rows_to_cross_validate() if self.is_cross_validated else self.test
        self._folds: dict[int, list[Fold]] = {}
        self.sizes = self._grid(sizes, shots, suggested_sizes)

    @property
    def labelled(self) -> Integers:
        return np.arange(len(self.target.codes))

    @property
    def labelled_fold_count(self) -> int:
        return next((folds for most, folds in _FOLDS_UP_TO_ROWS.items() if len(self.target.codes) <= most), 2)

    @cached_property
    def labelled_folds(self) -> Integers:
        """A fold for every labelled row, whatever its role. Units are dealt class by class, the largest first."""
        codes = self.target.codes
        _, first_rows, units, sizes = np.unique_all(self.whole_units[self.labelled])
        # A class is known by its first row, so that its name does not matter.
        classes = np.unique(codes, return_index=True)[1][codes[first_rows]]
        order = np.lexsort((np.random.default_rng(0).permutation(len(sizes)), -sizes, classes))
        return np.asarray(np.argsort(order)[units] % self.labelled_fold_count)

    def trials(self, m: int, seed: int) -> list[Trial]:
        """List the fits behind one point of a curve: one for each fold."""
        return [Trial(fold.train[fold.sampler.subset(m, seed)], fold.test) for fold in self.folds(seed)]

    def trials_on(self, features: Floats) -> Callable[[int, int], list[Trial]]:
        """Give the function that lists the trials of a size and seed, for a rule that may look at the features."""
        return self.trials

    def folds(self, seed: int) -> list[Fold]:
        if not self.is_cross_validated:
            return [Fold(self.train, self.sampler, self.test)]
        if seed not in self._folds:
            numbers = self._deal(seed)[self.units[self.train]]
            self._folds[seed] = [self._fold(numbers == number) for number in np.unique(numbers[self.scored])]
        return self._folds[seed]

    def pool(self, rows: Integers) -> Integers:
        """Keep those rows that share no unit with a scored row, which are all that a pool may hold."""
        return rows[~np.isin(self.units[rows], self.units[self.scored])]

    def rows_in(self, m: int) -> int:
        """Count the rows in a subset of size m. That is an average if m counts something larger than a row."""
        return m * len(self.train) // self.sampler.size

    def digest_of(self, rows: Integers) -> str:
        """Name these labelled rows by their content and labels."""
        return digest_bytes(self._fingerprints[rows].tobytes())

    @cached_property
    def trial_digests(self) -> dict[tuple[int, int], str]:
        """A digest for each size and seed, of the rows fitted on and, under cross-validation, those held out."""
        return {
            (m, seed): "".join(
                self.digest_of(rows) for trial in self.trials(m, seed) for rows in trial[: 1 + self.is_cross_validated]
            )
            for seed in range(self.seeds)
            for m in self.sizes
        }

    @cached_property
    def pool_digest(self) -> str:
        train = self.train if self.is_cross_validated else self.pool(self.train)
        return digest_bytes(self.ids[np.concatenate([train, self.pool(self.unlabelled)])].tobytes())

    @cached_property
    def digest(self) -> str:
        """A name for the training and test rows, their labels, and how they are dealt into folds."""
        units = np.unique(self.units[self.train], return_inverse=True)[1].tolist() if self.is_cross_validated else None
        scored = [self.scored.tolist()] if self.is_cross_validated and not self.is_random.all() else []
        return digest_values(self.digest_of(self.train), self.digest_of(self.test), units, *scored)

    @cached_property
    def digest_of_all(self) -> str:
        """A name for every row with its label and unit, the validation rows and the pool included."""
        rows = (self.ids[self.unlabelled], self.whole_units, self.scored, self.is_random)
        return digest_values(self.digest_of(self.labelled), *(digest_bytes(each.tobytes()) for each in rows))

    @cached_property
    def _fingerprints(self) -> Array:
        return np.column_stack([self.ids[self.labelled], self.target.digests()])

    def _sampler(self, sampling: Sampling, equal_classes: bool) -> Sampler:
        return self.target.sampler(sampling, equal_classes)

    def _rows_to_cross_validate(self) -> Integers:
        units = self.units[self.train]
        pairs = np.unique(np.column_stack([units, self.sampler.codes]), axis=0)
        is_only_unit = (np.bincount(pairs[:, 1]) < 2)[pairs[:, 1]]
        if not len(scored := np.flatnonzero(~np.isin(units, pairs[is_only_unit, 0]) & self.is_random[self.train])):
            raise InputError("no row can be held out; a class needs two different rows or groups")
        return scored

    def _deal(self, seed: int) -> Integers:
        """Give each unit the fold that has least of its classes so far, and then the smallest; -1 if never held out."""
        units, codes = self.units[self.train], self.sampler.codes
        counts = sparse.csr_array((np.ones(len(units)), (units, codes)))
        draws = np.zeros(counts.shape[0], np.uint64)
        np.maximum.at(draws, units, self.sampler.draws(~seed))
        # Class by class, in an order that does not depend on their names, so that the folds come out level.
        class_draws = np.zeros(counts.shape[1], np.uint64)
        np.maximum.at(class_draws, codes, draws[units])
        order = np.lexsort((draws, class_draws[counts.argmax(axis=1)], -counts.sum(axis=1)))
        folds, held, sizes = np.full(counts.shape[0], -1), np.zeros((FOLDS, counts.shape[1])), np.zeros(FOLDS)
        for unit in order[np.isin(order, units[self.scored])]:
            entries = slice(*counts.indptr[unit : unit + 2])
            classes, rows = counts.indices[entries], counts.data[entries]
            folds[unit] = fold = np.lexsort((sizes, held[:, classes] @ (rows / self.sampler.counts[classes])))[0]
            held[fold, classes] += rows
            sizes[fold] += rows.sum()
        return folds

    def _fold(self, is_test: Flags) -> Fold:
        train = np.flatnonzero(~is_test)
        return Fold(train, self.sampler.among(train), np.flatnonzero(is_test & self.is_random[self.train]))

    def _grid(
        self, sizes: Sequence[int] | None, shots: Sequence[int] | None, suggested: Sequence[int] | None
    ) -> list[int]:
        samplers = [(fold.sampler, seed) for seed in range(self.seeds) for fold in self.folds(seed)]

        def can_draw(m: int, *, or_raise: bool) -> bool:
            try:
                for sampler, seed in samplers:
                    sampler.check(m, seed)
            except InputError:
                if or_raise:
                    raise
                return False
            return True

        if sizes is None and shots is None:
            most = min(sampler.size for sampler, _ in samplers)
            series = (self.sampler.first_size * step * 10**power for power in count() for step in (1, 2, 5))
            wanted = {min(m, most) for m in suggested or [*takewhile(lambda m: m <= 0.8 * most, series), most]}
            sizes = [m for m in wanted if can_draw(m, or_raise=False)] or [most]
        elif sizes is None:
            sizes = [shot * len(self.sampler.classes) for shot in shots or ()]
        return sorted({int(m) for m in sizes if can_draw(m, or_raise=True)})
