"""The sample of training rows on which backbones are compared before any of them gets the full study."""

from collections.abc import Sequence

import numpy as np

from libnbl.arrays import Array, Floats, Integers
from libnbl.curves.design import FOLDS, Design, Trial
from libnbl.curves.fitting import Outcome, fit_and_score
from libnbl.errors import InputError
from libnbl.hashing import digest_bytes, digest_values
from libnbl.heads.head import Head

_REPEATS = 3
# One row to fit on and one to score.
_LEAST_PER_CLASS = 2


def sample_order(design: Design, *, equal_classes: bool) -> Integers:
    """Order the training rows so that every start of the order is a sample, and a larger sample holds a smaller one.

    Two rows of every class come first. The rest follow at random, or a class at a time with `equal_classes`.
    A unit gives a class a second row only after each of that class's other units has given one, since rows that are
    alike add little. No count enters the order, so adding or removing a row moves hardly any other.
    """
    codes, units, draws = design.target.codes[design.train], design.units[design.train], design.sampler.draws(0)
    rank_in_unit = _ranks(units * (codes.max() + 1) + codes, draws)
    rank_in_class = _ranks(codes, draws, rank_in_unit)
    turn = rank_in_class if equal_classes else np.minimum(rank_in_class, _LEAST_PER_CLASS)
    return design.train[np.lexsort((draws, rank_in_unit, turn))]


def _ranks(groups: Array, *keys: Array) -> Integers:
    """Number the rows within each group from 0, in the order of the keys. The last key counts most."""
    order, ranks = np.lexsort((*keys, groups)), np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


class Sample:
    """Some `rows` of a design, with their written `labels`, dealt into folds a few times. A unit is never divided.

    `scored` numbers, within the sample, the rows whose class the other folds have in every repeat.
    """

    def __init__(self, design: Design, rows: Integers, labels: Sequence[str]) -> None:
        self.target = type(design.target)(labels, len(rows), design.target.keys[rows])
        # A class or a unit is known by its first row, so that its name does not matter.
        codes, units = (_first_rows(values[rows]) for values in (design.target.codes, design.units))
        self._folds = np.array([_deal(codes, units, seed) for seed in range(_REPEATS)])
        is_scored = np.ones(len(rows), bool)
        for folds in self._folds:
            for fold in range(FOLDS):
                known = np.unique(codes[folds != fold])
                is_scored &= (folds != fold) | (np.isin(codes, known) & (len(known) > 1))
        if not is_scored.any():
            raise InputError("shortlist needs a class with two different training rows or groups; leave it out")
        self.scored = np.flatnonzero(is_scored)
        self.units = units[self.scored]
        self.digest = digest_values(design.digest_of(rows), digest_bytes(self._folds.tobytes() + is_scored.tobytes()))

    def score(self, head: Head, features: Floats) -> list[Outcome]:
        """Cross-validate the head on the sample's features, and give the metrics of each repeat."""
        outcomes = []
        for folds in self._folds:
            held = folds[self.scored]
            trials = [Trial(np.flatnonzero(folds != fold), self.scored[held == fold]) for fold in np.unique(held)]
            outcomes.append(fit_and_score(head, features, self.target, trials)[0])
        return outcomes


def _first_rows(values: Array) -> Integers:
    found = np.unique_all(values)
    return np.asarray(found.indices[found.inverse_indices])


def _deal(codes: Integers, units: Integers, seed: int) -> Integers:
    """Give each row a fold, by dealing the units in turn, class by class."""
    firsts, numbers = np.unique_inverse(units)
    order = np.lexsort((np.random.default_rng(seed).permutation(len(firsts)), codes[firsts]))
    return np.asarray(np.argsort(order)[numbers] % FOLDS)
