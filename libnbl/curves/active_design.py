"""Learning curves on the labels that `nbl suggest` would have asked for."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.curves.active import Chooser, usual_batch_size
from libnbl.curves.design import Design, Trial
from libnbl.curves.subsets import PlainSampler, Sampler, Sampling
from libnbl.curves.targets import Target
from libnbl.errors import InputError
from libnbl.hashing import digest_values
from libnbl.heads.names import ClassVectors


class ActiveDesign(Design):
    """Each fold's training rows start with their labels hidden, and a `Chooser` asks for them a batch at a time.

    The subset of size m is the first m rows that it asked for, its random picks included. `trials` gives plain random
    subsets of the same sizes, to compare with. Either may lack a class, and `shots` are labels per class on average.
    """

    no_forecast = "chosen labels use up the best of a fixed set of rows, so their curve flattens too early"

    def _sampler(self, sampling: Sampling, equal_classes: bool) -> Sampler:
        if type(self.target) is not Target:
            raise InputError("active sampling needs one class for each row, not tags or sequences; leave sampling out")
        plain = self.target.sampler("stratified", False)
        return PlainSampler(plain.codes, plain.keys, plain.classes, sampling)

    @property
    def chosen_count(self) -> int:
        """How many rows must be chosen in each fold. A subset that has all of the training rows needs no choice."""
        return max((m for m in self.sizes if m < len(self.train)), default=0)

    def choose(self, features: Floats, seed: int, class_vectors: ClassVectors | None = None) -> list[Integers]:
        """List for each fold the training rows in the order in which they are asked for. No held-out row is seen."""
        vectors = class_vectors and {code: class_vectors[name] for code, name in enumerate(self.target.classes)}
        orders = []
        for fold in self.folds(seed):
            asked = fold.train[:0]
            chooser = Chooser(features, rows=fold.train, keys=fold.sampler.keys) if self.chosen_count else None
            while chooser and len(asked) < self.chosen_count:
                count, labels = usual_batch_size(len(asked)), fold.sampler.codes[asked]
                asked = np.append(
                    asked, chooser.next_batch(asked, labels, count, seed=seed, class_vectors=vectors).rows
                )
            orders.append(fold.train[asked])
        return orders

    def chosen_trials(self, orders: Sequence[Sequence[int] | Integers], m: int, seed: int) -> list[Trial]:
        """List the fits behind one point of the curve, given what `choose` returned for this seed."""
        pairs = zip(self.folds(seed), orders, strict=True)
        return [Trial(np.sort(order[:m]) if m < len(fold.train) else fold.train, fold.test) for fold, order in pairs]

    def trials_on(self, features: Floats) -> Callable[[int, int], list[Trial]]:
        orders = cache(lambda seed: self.choose(features, seed))
        return lambda m, seed: self.chosen_trials(orders(seed), m, seed)

    @cached_property
    def fold_digests(self) -> list[str]:
        """For each seed, a name for the rows that each fold chooses among and is scored on."""
        return [
            digest_values(seed, [[self.digest_of(fold.train), self.digest_of(fold.test)] for fold in self.folds(seed)])
            for seed in range(self.seeds)
        ]


DESIGNS: dict[Sampling, type[Design]] = {"stratified": Design, "uniform": Design, "active": ActiveDesign}
