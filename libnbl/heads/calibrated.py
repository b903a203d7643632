"""What the few-label heads share: centred rows, and probabilities calibrated on their own labels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import Matrix, each_row, mean_squared_length, subset
from libnbl.heads.calibration import HeldOut
from libnbl.heads.labels import ClassWeight, Labels
from libnbl.heads.linear import LinearHead
from libnbl.heads.scaling import Scaling
from libnbl.heads.scorers import linear_scores
from libnbl.heads.tag_calibration import HeldOutTags
from libnbl.heads.tag_labels import TagLabels
from libnbl.heads.transform import InputTransform

# Logits per unit of cosine that suit a network's features, for when there is no label to hold out.
_USUAL_SHARPNESS = 10


class Member(NamedTuple):
    """A linear scorer without the class shares, and its folds' scores for the rows that they held out."""

    weights: Floats
    offsets: Floats
    held_out: Floats

    def times(self, factor: float | Floats) -> "Member":
        """Multiply by one factor, or by one for each tag."""
        return Member((factor * self.weights.T).T, factor * self.offsets, factor * self.held_out)


def cross_fitted(fit: Callable[[Integers], tuple[Floats, Floats]], inputs: Floats, held_out: HeldOut) -> Member:
    """Call `fit` with the numbers of all rows and of each fold's, and temper the result if any row is held out."""
    weights, offsets = fit(np.arange(len(inputs)))
    if not held_out.folds:
        return Member(weights, offsets, np.empty((0, len(offsets))))
    scores = [scores_of(inputs, rows, *fit(training)) for training, rows in held_out.folds]
    member = Member(weights, offsets, np.concatenate(scores))
    return member.times(held_out.temper(member.held_out)[0])


def scores_of(inputs: Matrix, rows: Integers, weights: Floats, intercepts: Floats) -> Floats:
    """Return the linear scores of these rows, (rows, classes)."""
    return each_row(subset(inputs, rows), partial(linear_scores, weights=weights, intercepts=intercepts))


def on_cosine_scale(weights: Floats, offsets: Floats, inputs: Floats) -> tuple[Floats, Floats]:
    """Rescale a generative model's scores, which are far too sure in many dimensions and differ from fold to fold."""
    size = np.sqrt(np.vecdot(weights, weights).mean() * mean_squared_length(inputs))
    factor = _USUAL_SHARPNESS / size if size > 0 else 0
    return factor * weights, factor * offsets


def each_on_cosine_scale(weights: Floats, offsets: Floats, inputs: Floats) -> tuple[Floats, Floats]:
    """Rescale each tag's scores, as `on_cosine_scale` does those of all classes together."""
    sizes = np.sqrt(np.vecdot(weights, weights) * mean_squared_length(inputs))
    factors = np.divide(_USUAL_SHARPNESS, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    return factors[:, None] * weights, factors * offsets


class CalibratedHead(LinearHead):
    """Rows are centred and, with 32 or more varying features, scaled to unit length; `coef_` acts on those.

    If the features' scales differ widely, they are evened out instead of the rows' lengths.

    The intercepts hold the labels' weighted class shares. Every choice is made by cross-validation within the labels
    given to `fit`, by the weighted log loss. Only the ratios of the weights matter. If they change the class shares,
    each class's intercept is calibrated too. With tags, each one has its own temperature and calibrated intercept.
    """

    version = 2
    scaling: Scaling = "none"

    def __init__(self, *, class_weight: ClassWeight = None) -> None:
        self.class_weight = class_weight

    def input_transform(self) -> InputTransform:
        return self.transform_

    def _solve(self, features: Floats, labels: Labels) -> tuple[Floats, Floats]:
        return self._calibrated(InputTransform.centring(features), features, labels, self._member)

    def _calibrated(
        self,
        transform: InputTransform,
        features: Floats,
        labels: Labels,
        fit: Callable[[Floats, Labels, HeldOut], Member],
    ) -> tuple[Floats, Floats]:
        self.transform_ = transform
        if labels.weights is not None:  # The priors on the temperature and the blend are measured in rows.
            labels = Labels(labels.codes, labels.weights / labels.weights.mean())
        held_out = HeldOut(labels)
        member = fit(transform(features), labels, held_out)
        intercepts = member.offsets + held_out.log_shares
        if held_out.folds and not np.allclose(labels.shares, Labels(labels.codes).shares):
            intercepts += held_out.class_offsets(member.held_out)
        return member.weights, intercepts

    def _member(self, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        """Return the tempered scorer for the transformed rows, `inputs`."""
        raise NotImplementedError

    def _start_tags(self, features: Floats) -> None:
        self.transform_ = InputTransform.centring(features)

    def _solve_tags(self, features: Floats, labels: TagLabels) -> tuple[Floats, Floats]:
        if labels.weights is not None:
            labels = TagLabels(labels.flags, labels.weights / labels.weights.mean(axis=0))
        held_out = HeldOutTags(labels)
        member = self._tag_member(self.transform_(features), labels, held_out)
        offsets = held_out.class_offsets(member.held_out) if held_out.folds else 0
        return member.weights, member.offsets + held_out.log_shares + offsets

    def _tag_member(self, inputs: Floats, labels: TagLabels, held_out: HeldOut) -> Member:
        """Return the tempered scorer of every tag's log odds, less its prior's."""
        raise NotImplementedError
