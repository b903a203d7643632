"""scikit-learn's classifier contract, for the heads that libnbl implements itself."""

import warnings
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import gen_batches
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from libnbl.arrays import Array, Flags, Floats, Integers, Tensor, on_host
from libnbl.blocks.rows import Rows
from libnbl.errors import InputError
from libnbl.heads.head import Head
from libnbl.heads.labels import Labels, checked_sample_weight, row_weights
from libnbl.heads.tag_labels import TagLabels, tag_flags

FLOAT_TYPES = [np.float64, np.float32]
_BLOCK_SCORES = 1 << 22


class EstimatorHead(Head):
    """A head that is a scikit-learn classifier too. A subclass implements `_fit_classes` and `scorer`.

    One that `takes_tags` implements `_fit_tags` too.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit on `X`, (rows, features), and a label for each row, or 0s and 1s with a column for each tag.

        A row of weight 0 is left out.
        """
        if (flags := tag_flags(y)) is not None:
            return self._fit_flags(X, flags, sample_weight, np.asarray(on_host(y)).dtype)
        return self._fit_classes(*self._prepare(*self._validate(X, y), sample_weight))

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        return self.fit(features[rows], labels[rows])

    def fit_tag_rows(self, features: Floats, flags: Flags, rows: Integers) -> Self:
        return self._fit_flags(features[rows], flags[rows])

    def _fit_flags(self, X: ArrayLike, flags: Flags, sample_weight: ArrayLike | None = None, dtype: Any = bool) -> Self:
        """Fit on tags. `predict` will give its 0s and 1s in this `dtype`."""
        if not self.takes_tags:
            raise InputError(f"{type(self).__name__} takes one label for each row, and y has {flags.shape[1]} columns")
        features, rows = self._validate(X, np.arange(len(flags)))
        weights = checked_sample_weight(sample_weight, len(rows))
        if weights is not None and not weights.all():
            features, flags, weights = features[weights > 0], flags[weights > 0], weights[weights > 0]
        self.classes_, self.is_multilabel_ = np.arange(flags.shape[1]), True
        self._answers = np.array([0, 1], int if np.dtype(dtype).hasobject else dtype)
        self.check_size(len(features), features.shape[1], flags.shape[1])
        return self._fit_tags(features, TagLabels.weighted(flags, getattr(self, "class_weight", None), weights))

    def _fit_classes(self, features: Floats, labels: Labels) -> Self:
        raise NotImplementedError

    def _fit_tags(self, features: Floats, labels: TagLabels) -> Self:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.takes_tags
        return tags

    def _validate(self, X: ArrayLike, y: ArrayLike) -> tuple[Floats, Array]:
        self.check_parameters()
        if isinstance(blocks := cast(Any, X), Rows):  # They come from a study, which has checked them.
            self.n_features_in_ = blocks.shape[1]
            return cast(Floats, blocks), np.asarray(y)
        features, labels = validate_data(self, on_host(X), on_host(y), dtype=FLOAT_TYPES, order="C")
        return features, labels

    def _prepare(self, features: Tensor, y: Array, sample_weight: ArrayLike | None = None) -> tuple[Tensor, Labels]:
        """Set `classes_`, and return the rows that have weight with their numbered and weighted labels."""
        if y.dtype == object and len({isinstance(label, str) for label in y}) > 1:
            raise InputError(
                "y mixes text and other labels; only SemiSupervised and Auto take -1 for an unlabelled row"
            )
        with warnings.catch_warnings():  # One label per class is no sign of a regression problem here.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(y)
        weights, class_weight = checked_sample_weight(sample_weight, len(y)), getattr(self, "class_weight", None)
        if weights is not None and not weights.all():
            features, y, weights = features[weights > 0], y[weights > 0], weights[weights > 0]
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._answers, self.is_multilabel_ = self.classes_, False
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_[0]!r}; a classifier needs two or more")
        self.check_size(len(y), features.shape[1], len(self.classes_))
        return features, Labels(codes, row_weights(self.classes_, codes, class_weight, weights))

    def _features(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        features: Floats = validate_data(self, on_host(X), dtype=FLOAT_TYPES, reset=False)
        return features

    def class_scores(self, X: ArrayLike) -> Floats:
        """Return the scores, (rows, classes), with a column per class even for two."""
        features = self._features(X)
        return self.scorer().scores(features)

    def predict(self, X: ArrayLike) -> Array:
        """Return each row's best label, or its 0 or 1 for each tag. Only a block of scores is in memory at once."""
        features, scorer = self._features(X), self.scorer()
        blocks = gen_batches(len(features), 1 + _BLOCK_SCORES // len(self.classes_))
        return np.asarray(self._answers.take(np.concatenate([scorer.predict(features[block])[0] for block in blocks])))

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return the probabilities, (rows, classes). Each tag has its own, so those need not sum to 1."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: ArrayLike) -> Floats:
        """Return the logarithms of the probabilities, (rows, classes)."""
        scores = self.class_scores(X)
        return self.scorer().log_probabilities(scores)
