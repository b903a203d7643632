"""Class names as vectors among the images' features, and the head that needs nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from libnbl.arrays import Array, Floats, Integers
from libnbl.errors import InputError, some
from libnbl.hashing import digest_bytes, digest_values
from libnbl.heads.head import Head
from libnbl.heads.linear import LinearHead
from libnbl.heads.scaling import Scaling
from libnbl.heads.transform import InputTransform

# Maps a label to a vector, whose product with a unit-length feature is that class's logit.
ClassVectors = Mapping[Any, Floats]


def vectors_digest(class_vectors: ClassVectors) -> str:
    pairs = (
        [str(label), digest_bytes(np.asarray(each, np.float32).tobytes())] for label, each in class_vectors.items()
    )
    return digest_values(sorted(pairs))


class NamedHead(LinearHead):
    """A head that has a vector for each class, and so knows even the classes that have no label."""

    uses_names = knows_classes = True
    takes_tags = False
    class_vectors: ClassVectors | None

    def with_names(self, class_vectors: ClassVectors) -> Head:
        return type(self)(**self.get_params() | {"class_vectors": class_vectors})

    def for_classes(self, classes: Sequence[Any]) -> Head:
        self._check_named(classes)
        vectors = self.class_vectors or {}
        copy: Head = super().for_classes(classes)
        copy.set_params(class_vectors={index: vectors[label] for index, label in enumerate(classes)})
        return copy

    def check_parameters(self) -> None:
        vectors = self.class_vectors
        is_valid = vectors is None or (isinstance(vectors, Mapping) and len(vectors) > 1)
        self._check("class_vectors", is_valid, "a dict with a vector for each of two or more classes")
        super().check_parameters()

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        identity["parameters"]["class_vectors"] = vectors_digest(self.class_vectors or {})
        return identity

    def _check_named(self, labels: Sequence[Any]) -> None:
        if self.class_vectors is None:
            raise InputError(
                "a head that reads class names needs their vectors; use a backbone with a text tower, such as "
                "open_clip:ViT-B-32:openai, or in Python give class_vectors"
            )
        if unnamed := [repr(label) for label in labels if label not in self.class_vectors]:
            raise InputError(f"class_vectors has no vector for {some(unnamed)}")

    def _start(self, X: Any, labels: Sequence[Any] = ()) -> tuple[Floats, Floats]:
        """Check the arguments and set `classes_`. Returns the rows, and the classes' vectors in that order."""
        features = self._validate(X, np.zeros(len(X)))[0]
        self._check_named(labels)
        given = self.class_vectors or {}
        vectors = [np.asarray(given[label], np.float64) for label in sorted(given)]
        if any(each.shape != features.shape[1:] or not np.isfinite(each).all() for each in vectors):
            raise InputError(f"each of class_vectors must have {features.shape[1]} finite numbers, as a row of X has")
        self.classes_ = self._answers = np.array(sorted(given))
        self.is_multilabel_ = False
        return features, np.array(vectors)


class ZeroShot(NamedHead):
    """Scores a class by the product of its name's vector with the unit-length row. It learns nothing from labels.

    Parameters
    ----------
    class_vectors : dict
        Maps each label to its vector from the backbone's text tower, times the model's logit scale. A study gives
        these itself.

    Attributes
    ----------
    classes_ : array of shape (classes,)
        The sorted keys of `class_vectors`.
    coef_ : array of shape (classes, features), or (1, features) for two classes
        The vectors, which act on the unit-length row.
    intercept_ : array of shape (classes,), or (1,) for two classes
        Zeros.

    Examples
    --------
    >>> from libnbl import ZeroShot
    >>> head = ZeroShot({"cat": [100, 0], "dog": [0, 100]}).fit([[1, 2]])
    >>> head.predict([[3, 1], [1, 3]]).tolist()
    ['cat', 'dog']
    """

    scaling: Scaling = "none"
    cost = 0.01

    def __init__(self, class_vectors: ClassVectors | None = None) -> None:
        self.class_vectors = class_vectors

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Take the width of the rows from `X`. The labels and weights are not used."""
        vectors = self._start(X)[1]
        return self._keep(vectors, np.zeros(len(vectors)))

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        return self.fit(features[np.arange(1)])

    def input_transform(self) -> InputTransform:
        return InputTransform(np.zeros(self.coef_.shape[1]), normalise=True)
