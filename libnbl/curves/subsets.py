"""Draws the training rows that a fit sees. A random subset depends on the rows, m and the seed alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

import numpy as np

from libnbl.arrays import Array, Flags, Integers
from libnbl.errors import InputError, some, unknown_name
from libnbl.solvers.chains import run_lengths

Sampling = Literal["stratified", "uniform", "active"]
# CIFAR-100 at m = 300 accepts one draw in 200, and fails this many times with probability 1e-11.
_MOST_DRAWS = 5000


@dataclass
class Sampler:
    """`codes` numbers each training row's class, and `keys` gives the row a lasting 64-bit identity.

    stratified: the first m rows of one seeded order, so subsets are nested. The order has a row of every
        class first, and then keeps the classes in proportion, or level if `equal_classes`.
    uniform: the paper's rule, a fresh draw at every size, repeated until every class appears. With
        `equal_classes`, each class is drawn from separately.
    """

    codes: Integers
    keys: Array
    classes: Sequence[object]
    sampling: Sampling = "stratified"
    equal_classes: bool = False
    _last_order: tuple[int, Integers] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.sampling not in get_args(Sampling):
            raise unknown_name("sampling", self.sampling, get_args(Sampling))
        self.counts = np.bincount(self.codes, minlength=len(self.classes))

    @property
    def size(self) -> int:
        """The largest m that can be drawn."""
        return len(self.codes)

    @property
    def first_size(self) -> int:
        """The size at which the default grid starts."""
        return len(self.classes)

    def subset(self, m: int, seed: int) -> Integers:
        """Draw the numbers of m rows. They are sorted, so that equal sets give equal fits."""
        self._check_size(m)
        if self.sampling == "uniform" and self.equal_classes:
            return np.sort(self._stratified_order(self.draws(seed, m))[:m])
        if self.sampling == "uniform":
            return self._uniform(m, seed)
        if self._last_order is None or self._last_order[0] != seed:
            self._last_order = seed, self._stratified_order(self.draws(seed))
        return np.sort(self._last_order[1][:m])

    def check(self, m: int, seed: int) -> None:
        """Raise the error that `subset` would raise, at less cost."""
        self._check_size(m)
        if self.sampling == "uniform" and not self.equal_classes:
            self._uniform(m, seed)

    def among(self, rows: Integers) -> Self:
        """Give the sampler of these rows alone, which are a fold's training rows."""
        sampler = replace(self, codes=self.codes[rows], keys=self.keys[rows])
        if absent := [repr(self.classes[code]) for code in np.flatnonzero(sampler.counts == 0).tolist()]:
            raise InputError(f"a fold holds every group of {some(absent)}; label more groups, or give a test part")
        return sampler

    def draws(self, *seeds: int) -> Array:
        """Give each row a random number that depends on it alone, so a new row disturbs only the subsets it enters."""
        return seeded_draws(self.keys, *seeds)

    def _check_size(self, m: int) -> None:
        rows, classes = len(self.codes), len(self.classes)
        if not isinstance(m, int | np.integer):
            raise InputError(f"a size is a whole number of labels, not {m!r}")
        if self.equal_classes and m > classes * self.counts.min():
            short = [repr(self.classes[code]) for code in np.flatnonzero(self.counts < m // classes).tolist()]
            raise InputError(
                f"{m // classes} shots need that many training rows of every class, and {some(short)} "
                f"has fewer; ask for at most {self.counts.min()}, or use sizes"
            )
        if m > rows:
            raise InputError(f"size {m} is more than the {rows} training rows; ask for at most {rows}")
        if m < classes:
            raise InputError(f"size {m} cannot hold all {classes} classes; ask for at least {classes}")

    def _stratified_order(self, draws: Array) -> Integers:
        by_class = np.lexsort((draws, self.codes))
        codes = self.codes[by_class]
        rank = np.arange(len(codes)) - (np.cumsum(self.counts) - self.counts)[codes]
        # Sainte-Lague apportionment: a class's next row is due when (rank + 1/2) / its size is the least.
        due = rank if self.equal_classes else np.where(rank == 0, 0, (rank + 0.5) / self.counts[codes])
        order: Integers = by_class[np.lexsort((_scramble(draws[by_class]), due))]
        return order

    def _uniform(self, m: int, seed: int) -> Integers:
        random = np.random.default_rng([seed, m])
        for _ in range(_MOST_DRAWS):
            rows = random.choice(len(self.codes), m, replace=False, shuffle=False)
            if np.bincount(self.codes[rows], minlength=len(self.classes)).all():
                return np.sort(rows)
        raise InputError(
            f"{_MOST_DRAWS} uniform draws of {m} rows each missed one of the {len(self.classes)} classes; "
            "ask for a larger size, or for stratified sampling"
        )


class PlainSampler(Sampler):
    """The first m rows of one seeded order that ignores the classes, as someone with no labels would draw them."""

    def subset(self, m: int, seed: int) -> Integers:
        self.check(m, seed)
        return np.sort(np.argpartition(self.draws(seed), m - 1)[:m])

    def check(self, m: int, seed: int) -> None:
        if not isinstance(m, int | np.integer) or not 1 <= m <= self.size:
            raise InputError(f"size {m!r} must be a whole number of labels, from 1 to the {self.size} for training")


class SequenceSampler(Sampler):
    """Rows are tokens, a run of equal `keys` is a sequence, and m counts sequences.

    stratified: the first m of one seeded order. uniform: a fresh draw at every size. Either may miss a class.
    """

    first_size = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.equal_classes:
            raise InputError("shots do not apply to sequences; give sizes, which count sequences")
        self.lengths = run_lengths(self.keys)

    @property
    def size(self) -> int:
        return len(self.lengths)

    def subset(self, m: int, seed: int) -> Integers:
        if not isinstance(m, int | np.integer) or not 1 <= m <= self.size:
            raise InputError(f"size {m!r} must be a whole number of sequences, from 1 to the {self.size} for training")
        draws = (self.draws(seed, m) if self.sampling == "uniform" else self.draws(seed))[np.cumsum(self.lengths) - 1]
        is_chosen = np.zeros(self.size, bool)
        is_chosen[np.argpartition(draws, m - 1)[:m]] = True
        return np.flatnonzero(np.repeat(is_chosen, self.lengths))

    def check(self, m: int, seed: int) -> None:
        if not np.ptp(self.codes[self.subset(m, seed)]):
            raise InputError(f"the {m} sequences of seed {seed} have only one class; ask for a larger size")


@dataclass
class TagSampler(Sampler):
    """`flags` is (rows, tags), and `codes` numbers each row's stratum, which is its rarest tag.

    stratified: the first m rows of one seeded order. It starts with a few rows that have every tag between them, and
    lack every tag, and then keeps the strata in proportion. uniform: a fresh draw at every size, which may miss a tag.
    """

    flags: Flags = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.equal_classes:
            raise InputError("shots do not apply to tags, since a row may have several; give sizes, which count rows")

    @property
    def first_size(self) -> int:
        return max(10, len(self.classes))

    def among(self, rows: Integers) -> Self:
        return replace(self, codes=self.codes[rows], keys=self.keys[rows], flags=self.flags[rows])

    def _check_size(self, m: int) -> None:
        if not isinstance(m, int | np.integer) or not 2 <= m <= self.size:
            raise InputError(f"size {m!r} must be a whole number of rows, from 2 to the {self.size} for training")

    def _stratified_order(self, draws: Array) -> Integers:
        order, first = super()._stratified_order(draws), list[int]()
        for side in (self.flags[order], ~self.flags[order]):
            counts = side.sum(axis=0)
            for tag in np.argsort(counts, kind="stable"):
                if counts[tag] and not side[first, tag].any():
                    first.append(int(side[:, tag].argmax()))
        return np.concatenate([order[first], np.delete(order, first)])

    def _uniform(self, m: int, seed: int) -> Integers:
        return np.sort(np.argsort(self.draws(seed, m))[:m])


def seeded_draws(keys: Array, *seeds: int) -> Array:
    """Turn each 64-bit key into a random number that depends on that key and the seeds alone."""
    for seed in seeds:
        keys = _scramble(keys ^ _scramble(np.array([seed]).astype(np.uint64)))
    return keys


def _scramble(values: Array) -> Array:
    """SplitMix64's output function: a bijection that looks random."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))
