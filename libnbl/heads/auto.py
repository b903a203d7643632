"""A blend of the other heads, which is still one linear map."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import subset
from libnbl.heads.calibrated import Member, cross_fitted, each_on_cosine_scale, on_cosine_scale
from libnbl.heads.calibration import HeldOut
from libnbl.heads.discriminant import ShrinkageLDA, discriminant_member, tag_discriminant_member
from libnbl.heads.head import Head
from libnbl.heads.labels import Labels
from libnbl.heads.linear import can_hold_scores
from libnbl.heads.logistic_cv import USUAL_CS, LogisticRegressionCV, logistic_member
from libnbl.heads.naive_bayes import NaiveBayes
from libnbl.heads.pool import Pool
from libnbl.heads.semi import SemiSupervised
from libnbl.heads.tag_labels import TagLabels

# The prior of the blend: with a pool much larger than the labels, and with none.
_WITH_POOL = {"semi": 0.85, "lda": 0.06, "lr-cv": 0.06, "nb": 0.03}
_WITHOUT_POOL = {"semi": 0.1, "lda": 0.4, "lr-cv": 0.4, "nb": 0.1}
# The prior weighs as much as this many held-out rows, and this share of each class's first few, which mislead the most.
_LEAST_PRIOR_ROWS, _PRIOR_SHARE, _FEW_PER_CLASS = 8, 0.25, 5


class Auto(SemiSupervised):
    """Adds up the calibrated scores of semi, lda, lr-cv and nb, with the factors of least held-out log loss.

    It takes unlabelled rows as `SemiSupervised` does. With so many classes that semi and lr-cv would refuse the size,
    it blends lda and nb alone. With tags, it leaves out semi and the pool.

    Parameters
    ----------
    class_weight : None, "balanced" or dict
        A weight for each class's rows. With "balanced" all classes count the same, so the head decides for the least
        balanced error.

    Attributes
    ----------
    classes_ : array of shape (classes,)
        The sorted labels. If `y` has a column of 0s and 1s for each tag, the columns' numbers.
    coef_ : array of shape (classes, features), or (1, features) for two classes
        The weights.
    intercept_ : array of shape (classes,), or (1,) for two classes
        The intercepts.
    blend_ : dict
        The factor of each member, by name.
    pool_shares_ : array of shape (classes,)
        The share of the pool that semi assigned to each class, if it took part.
    transform_ : InputTransform
        The centring and normalising that a row gets before `coef_` acts on it.

    Examples
    --------
    >>> from libnbl import Auto
    >>> X, y = [[0, 1], [1, 1], [0, 2], [4, 5], [5, 5], [5, 4]], [0, -1, -1, 1, -1, -1]  # Two labels and a pool.
    >>> head = Auto().fit(X, y)
    >>> head.predict([[1, 0], [4, 4]]).tolist()
    [0, 1]
    >>> list(head.blend_)
    ['semi', 'lda', 'lr-cv', 'nb']
    """

    depends_on = (ShrinkageLDA, LogisticRegressionCV, NaiveBayes)
    holds_all_scores = False
    uses_solver = takes_tags = uses_names = True
    cost = 14.0

    def with_names(self, class_vectors: Mapping[Any, Floats]) -> Head:
        from libnbl.heads.named_auto import NamedAuto  # A subclass of this one.

        return NamedAuto(class_vectors, class_weight=self.class_weight)

    def _member_with(self, pool: Pool, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        def naive_bayes(rows: Integers) -> tuple[Floats, Floats]:
            head = NaiveBayes()
            weights, intercepts = head._solve(subset(inputs, rows), labels.take(rows))
            return on_cosine_scale(weights, intercepts - np.log(head.class_prior_), inputs)

        members = {}
        if can_hold_scores(len(pool.coordinates), inputs.shape[1], labels.class_count):
            members["semi"] = super()._member_with(pool, inputs, labels, held_out)
        members["lda"] = discriminant_member(inputs, labels, held_out)
        if can_hold_scores(len(inputs), inputs.shape[1], labels.class_count):
            members["lr-cv"] = logistic_member(inputs, labels, held_out, USUAL_CS)[0]
        members["nb"] = cross_fitted(naive_bayes, inputs, held_out)
        return self._blended(members, held_out, max(0, 1 - len(inputs) / len(pool.coordinates)))

    def _tag_member(self, inputs: Floats, labels: TagLabels, held_out: HeldOut) -> Member:
        def naive_bayes(rows: Integers) -> tuple[Floats, Floats]:
            head, taken = NaiveBayes(), labels.take(rows)
            head._fit_tags(subset(inputs, rows), taken)
            return each_on_cosine_scale(head.coef_, head.intercept_ - taken.log_priors, inputs)

        members = {"lda": tag_discriminant_member(inputs, labels, held_out)}
        if can_hold_scores(len(inputs), inputs.shape[1], labels.class_count):
            members["lr-cv"] = logistic_member(inputs, labels, held_out, USUAL_CS)[0]
        return self._blended(members | {"nb": cross_fitted(naive_bayes, inputs, held_out)}, held_out, 0)

    def _blended(self, members: dict[str, Member], held_out: HeldOut, unlabelled_share: float) -> Member:
        with_pool, without = (np.array([shares[name] for name in members]) for shares in (_WITH_POOL, _WITHOUT_POOL))
        factors = without + unlabelled_share**2 * (with_pool - without)
        factors /= factors.sum()
        if held_out.folds:
            few = min(len(held_out.truth), _FEW_PER_CLASS * len(held_out.log_shares))
            prior_rows = _LEAST_PRIOR_ROWS + _PRIOR_SHARE * unlabelled_share**2 * few
            factors = held_out.blend([member.held_out for member in members.values()], factors, prior_rows)
        self.blend_ = dict(zip(members, factors.tolist(), strict=True))
        return Member(*(np.tensordot(factors, part, 1) for part in zip(*members.values(), strict=True)))
