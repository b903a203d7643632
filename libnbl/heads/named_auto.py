"""`auto` with class names: the names, the pool and the labels in one linear map."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from libnbl.arrays import Array, Floats, Integers, on_host
from libnbl.blocks.rows import subset
from libnbl.heads.auto import Auto
from libnbl.heads.calibrated import Member, scores_of
from libnbl.heads.calibration import HeldOut
from libnbl.heads.labels import ClassWeight, Labels, is_unlabelled, without_objects
from libnbl.heads.name_prior import Scores, name_prior, name_scores, pseudocount
from libnbl.heads.names import ClassVectors, NamedHead
from libnbl.heads.pool import Pool
from libnbl.heads.semi import in_columns_of

# Before any row is held out, the names' share of the blend grows with the share of the log loss that they save.
_EXPLAINED, _NAMES_SHARE, _PRIOR_ROWS = (0, 0.6), (0.05, 0.8), 8
# Below the first probability that the names carry anything they are left out, and above the second they count fully.
_TRUST = (0.5, 0.9)
_MOST_ROWS = 2000
_NEVER = -100.0


class NamedAuto(NamedHead, Auto):
    """`Auto`, with the class names as one more member. It can predict classes that have no label, and needs none.

    The names count only as far as the labels bear them out. Otherwise the predictions are exactly those of `Auto`.
    A study uses this head for `auto` wherever the backbone has a text tower.

    Parameters
    ----------
    class_vectors : dict
        Maps each label to its vector from the backbone's text tower, times the model's logit scale.
    class_weight : None, "balanced" or dict
        As for `Auto`.

    Attributes
    ----------
    classes_ : array of shape (classes,)
        The sorted keys of `class_vectors`.
    coef_, intercept_, transform_
        As for `Auto`.
    names_share_ : float
        The names' share of the scores, from 0 to 1.

    Examples
    --------
    >>> from libnbl import NamedAuto
    >>> X = [[1, 0.1], [1, 0.2], [0.1, 1], [0.2, 1]]
    >>> head = NamedAuto({"cat": [20, 0], "dog": [0, 20]}).fit(X, [-1, -1, -1, -1])
    >>> head.predict([[1, 0], [0, 1]]).tolist(), head.names_share_
    (['cat', 'dog'], 1.0)
    """

    cost = 15.0

    def __init__(self, class_vectors: ClassVectors | None = None, *, class_weight: ClassWeight = None) -> None:
        self.class_vectors, self.class_weight = class_vectors, class_weight

    def fit(  # type: ignore[override]
        self, X: ArrayLike, y: ArrayLike, pool: ArrayLike | Pool | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit as `Auto` does. Any number of the labels may be -1, and so may all."""
        given = column_or_1d(on_host(y))
        is_labelled = ~is_unlabelled(given, np.array(list(self.class_vectors or ())))
        labels = without_objects(given[is_labelled])
        features, vectors = self._start(X, np.unique(labels).tolist())
        classes, codes = self.classes_, np.searchsorted(self.classes_, labels)
        others = features[~is_labelled]
        labelled = subset(features, np.flatnonzero(is_labelled)) if len(others) else features
        if not isinstance(pool, Pool):
            pool = Pool.of(labelled, others, others[:0] if pool is None else in_columns_of(X, features, pool))
        elif len(others) and len(labels):
            pool = pool.with_rows(others)

        counts = np.bincount(codes, minlength=len(classes))
        smoothed = counts + pseudocount(counts)
        sample = np.random.default_rng(0).permutation(len(codes))[:_MOST_ROWS]
        inputs = pool.transform(labelled[sample])
        names = name_scores(pool, vectors, features[:: 1 + len(features) // _MOST_ROWS])
        self._names, trust, explained = name_prior(pool, names, smoothed / smoothed.sum(), inputs, codes[sample])
        self._share = np.interp(explained, _EXPLAINED, _NAMES_SHARE)
        self._trust, self._seen = float(np.interp(trust, _TRUST, (0, 1))), np.flatnonzero(counts)

        log_shares = self._log_shares(classes, smoothed)
        weights, offsets = Scores(self._names.weights, self._names.offsets + log_shares)
        self.transform_, self.names_share_ = pool.transform, 1.0
        if len(self._seen) > 1:
            kept = None if sample_weight is None else np.broadcast_to(sample_weight, len(given))[is_labelled]
            # In a fit on the labels alone, the class shares are the labels' own. The names know of other classes.
            self._shift = self._trust * (
                log_shares[self._seen] - self._log_shares(classes[self._seen], counts[self._seen])
            )
            super().fit(labelled, labels, pool, kept)
            weights, offsets = self._with_unseen_classes(weights, offsets)
        elif len(self._seen) and not self._trust:
            weights, offsets, self.names_share_ = 0 * weights, np.where(counts, 0, _NEVER), 0.0
        self._start(X)  # The fit on the labels alone has replaced the classes.
        return self._keep(weights, offsets)

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Self:
        return self.fit(subset(features, rows), labels[rows], pool)

    def _log_shares(self, classes: Array, counts: Array) -> Floats:
        if isinstance(self.class_weight, str):
            return np.zeros(len(classes))
        weights = [(self.class_weight or {}).get(label, 1) for label in classes.tolist()]
        return np.asarray(np.log(counts * weights / counts.sum()))

    def _member_with(self, pool: Pool, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        learned, self.names_share_ = super()._member_with(pool, inputs, labels, held_out), 0.0
        if not self._trust:
            return learned
        names = Scores(*(part[self._seen] for part in self._names))
        held = [scores_of(inputs, rows, *names) for _, rows in held_out.folds]
        named = Member(*names, np.concatenate([learned.held_out[:0], *held]))
        factors = np.array([1 - self._share, self._share])
        if held_out.folds:
            factors = held_out.blend([learned.held_out, named.held_out], factors, _PRIOR_ROWS)
        factors = self._trust * factors + (1 - self._trust) * np.array([1, 0])
        self.names_share_ = float(factors[1] / factors.sum())
        weights, offsets, scores = (np.tensordot(factors, part, 1) for part in zip(learned, named, strict=True))
        return Member(weights, offsets + self._shift, scores + self._shift)

    def _with_unseen_classes(self, name_weights: Floats, name_offsets: Floats) -> tuple[Floats, Floats]:
        """Add the classes that have no label. Each stands to the mean of the others as it does by its name."""
        weights, offsets = self.coef_, self.intercept_
        if len(offsets) == 1:
            weights, offsets = np.vstack([0 * weights, weights]), np.append(0, offsets)
        all_weights = name_weights - name_weights[self._seen].mean(axis=0) + weights.mean(axis=0)
        all_offsets = name_offsets - name_offsets[self._seen].mean() + offsets.mean()
        all_offsets += np.log(self._trust) if self._trust else _NEVER
        all_weights[self._seen], all_offsets[self._seen] = weights, offsets
        return all_weights, all_offsets
