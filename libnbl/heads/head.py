"""What a learning curve and a study ask of any classifier."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

from sklearn.base import BaseEstimator, ClassifierMixin, clone

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.errors import InputError, unknown_name
from libnbl.heads.scorers import Scorer


class NotSavable(Exception):
    """A fitted head cannot be stored as plain numbers. The message is a clause that can follow "because"."""


class Head(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier of frozen features: what names it, what it needs and costs, and how it is fitted and saved.

    A subclass implements `fit_rows`, which sets `classes_`, and `scorer`.
    """

    # Part of a stored fit's name: raise it when the same inputs would give other predictions.
    version: ClassVar[int] = 1
    # The heads and solvers whose code it runs, besides its base classes. Their versions are part of its identity.
    depends_on: ClassVar[tuple[type, ...]] = ()
    # Whether `fit` takes unlabelled rows too, as `pool`.
    uses_pool: ClassVar[bool] = False
    # Whether `fit` and `predict` take the `lengths` of sequences of rows.
    uses_sequences: ClassVar[bool] = False
    # Whether `with_names` gives another head, and whether the head then knows the classes without any label.
    uses_names: ClassVar[bool] = False
    knows_classes: ClassVar[bool] = False
    # Whether it implements `fit_tag_rows`.
    takes_tags: ClassVar[bool] = False
    # Whether most of its time goes to the logistic solver, which a GPU can run.
    uses_solver: ClassVar[bool] = False
    # Whether `fit_rows` takes `Rows` as its features, so that a fit can exceed memory or be spread over workers.
    works_in_blocks: ClassVar[bool] = False
    # Fitting time, in units of one logistic regression on the same rows.
    cost: ClassVar[float] = 1
    classes_: Array

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> "Head":
        """Fit on these `rows`, and return the fitted head, which takes unscaled features.

        `pool` is ignored unless the head `uses_pool`, and `lengths`, which cover `rows`, unless it `uses_sequences`.
        """
        raise NotImplementedError

    def fit_tag_rows(self, features: Floats, flags: Flags, rows: Integers) -> "Head":
        """Fit as `fit_rows` does, on a flag for every row and tag. These rows may all have a tag, or all lack it."""
        raise NotImplementedError

    def predict_rows(self, features: Floats, lengths: Integers | None = None) -> tuple[Array, Floats | None]:
        """Return each row's index into `classes_` and, if the head has them, its scores, (rows, classes).

        After a fit on tags, return a flag and the log odds for every row and tag.
        """
        return self.scorer().predict(features, lengths)

    @property
    def gives_probabilities(self) -> bool:
        """Whether the softmax of the scores is the head's probabilities. Otherwise they only rank the classes."""
        return True

    def scorer(self) -> Scorer:
        """Return the fitted head as plain numbers, which can be saved, or raise `NotSavable`."""
        raise NotImplementedError

    def scored_as_saved(self) -> "Head":
        """Return a head like this one, whose scores are those of its `scorer` whenever it has one."""
        return self

    def with_names(self, class_vectors: Mapping[Any, Floats]) -> "Head":
        """Return a head like this one that also has a vector for each class's name, if it can use those."""
        return self

    def for_classes(self, classes: Sequence[Any]) -> "Head":
        """Return an unfitted copy for labels that are indices into `classes`, by which its class weights are named."""
        copy: Head = clone(self)
        for key, weights in parameters_called(copy, "class_weight").items():
            if isinstance(weights, Mapping):
                copy.set_params(**{key: _by_index(weights, classes)})
        return copy

    @property
    def takes_class_weight(self) -> bool:
        return "class_weight" in self.get_params()

    def check_size(self, rows: int, features: int, classes: int) -> None:
        """Raise an `InputError` if a fit of this size is beyond the head."""

    def check_parameters(self) -> None:
        """Raise an `InputError` that names the first parameter with a wrong value."""
        if isinstance(class_weight := getattr(self, "class_weight", None), Mapping):
            is_valid = all(is_number(weight) and weight > 0 for weight in class_weight.values())
        else:
            is_valid = class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced")
        self._check("class_weight", is_valid, 'None, "balanced" or a dict of numbers above 0')

    def identity(self) -> dict[str, Any]:
        """Return all that decides a fit besides the data, as JSON values. C = 1 and C = 1.0 are the same head."""
        parameters = {name: float(value) if is_number(value) else value for name, value in self.get_params().items()}
        if isinstance(class_weight := parameters.pop("class_weight", None), Mapping):
            parameters["class_weight"] = {str(label): float(weight) for label, weight in class_weight.items()}
        elif class_weight:
            parameters["class_weight"] = class_weight
        identity = {"class": type(self).__name__, "version": self.version, "parameters": parameters}
        # Version 1 goes unsaid, so that naming a dependency does not rename the fits that are already stored.
        raised = {each.__name__: each.version for each in _dependencies(type(self)) if each.version != 1}
        return identity | ({"depends_on": raised} if raised else {})

    def _check(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"{name} of {type(self).__name__} must be {expected}, not {getattr(self, name)!r}")

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        self._check(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")

    def _check_positive(self, name: str) -> None:
        self._check(name, is_number(value := getattr(self, name)) and value > 0, "a number above 0")


def parameters_called(estimator: Any, name: str) -> dict[str, Any]:
    """Find the parameters of this name in an estimator and in those nested in it, by their keys for `set_params`."""
    return {key: value for key, value in estimator.get_params().items() if key.rpartition("__")[2] == name}


def _by_index(weights: Mapping[Any, float], classes: Sequence[Any]) -> dict[int, float]:
    """Key the weights by each class's index. A study file can only spell a class as text, so that matches too."""
    indices: dict[Any, int] = {str(name): index for index, name in enumerate(classes)}
    indices |= {name: index for index, name in enumerate(classes)}
    by_index = dict.fromkeys(range(len(classes)), 1.0)
    for name, weight in weights.items():
        if (index := indices.get(name, indices.get(str(name)))) is None:
            raise unknown_name("class in class_weight", str(name), map(str, classes))
        by_index[index] = weight
    return by_index


def _dependencies(kind: type) -> Iterator[Any]:
    """Yield every versioned class that `kind` inherits from or names in `depends_on`, and theirs in turn."""
    for each in (*kind.__bases__, *vars(kind).get("depends_on", ())):
        if hasattr(each, "version"):
            yield each
            yield from _dependencies(each)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
