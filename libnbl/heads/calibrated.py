"""What the few-label heads share: centred rows, and probabilities calibrated on their own labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.heads.calibration import HeldOut
from libnbl.heads.linear import LinearHead, Scaling, linear_scores
from libnbl.heads.transform import InputTransform

# Logits per unit of cosine that suit a network's features, for when there is no label to hold out.
_USUAL_SHARPNESS = 10


class Member(NamedTuple):
    """A linear scorer without the class shares, and its folds' scores for the rows that they held out."""

    weights: Floats
    offsets: Floats
    held_out: Floats

    def times(self, factor: float) -> "Member":
        return Member(factor * self.weights, factor * self.offsets, factor * self.held_out)


def cross_fitted(fit: Callable[[Integers], tuple[Floats, Floats]], inputs: Floats, held_out: HeldOut) -> Member:
    """`fit` takes row numbers. The result is tempered, if any row can be held out."""
    weights, offsets = fit(np.arange(len(inputs)))
    if not held_out.folds:
        return Member(weights, offsets, np.empty((0, len(offsets))))
    scores = [linear_scores(inputs[rows], *fit(training)) for training, rows in held_out.folds]
    member = Member(weights, offsets, np.concatenate(scores))
    return member.times(held_out.temper(member.held_out)[0])


def on_cosine_scale(weights: Floats, offsets: Floats, inputs: Floats) -> tuple[Floats, Floats]:
    """A generative model's own scale is far too sure in many dimensions, and differs from fold to fold."""
    size = np.sqrt(np.vecdot(weights, weights).mean() * np.vecdot(inputs, inputs).mean(dtype=np.float64))
    factor = _USUAL_SHARPNESS / size if size > 0 else 0
    return factor * weights, factor * offsets


class CalibratedHead(LinearHead):
    """Rows are centred and, with 32 or more varying features, scaled to unit length; `coef_` acts on those.

    The intercepts hold the labels' class shares. Every choice is made by cross-validation within the labels
    given to `fit`.
    """

    scaling: Scaling = "none"

    def input_transform(self) -> InputTransform:
        return self.transform_

    def _solve(self, features: Floats, codes: Integers, class_count: int) -> tuple[Floats, Floats]:
        self.transform_ = InputTransform.centring(features)
        held_out = HeldOut(codes)
        member = self._member(self.transform_(features), codes, held_out)
        return member.weights, member.offsets + held_out.log_shares

    def _member(self, inputs: Floats, codes: Integers, held_out: HeldOut) -> Member:
        raise NotImplementedError
