"""The nearest class mean."""

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.heads.calibrated import CalibratedHead, Member, cross_fitted, on_cosine_scale
from libnbl.heads.calibration import HeldOut
from libnbl.heads.naive_bayes import class_moments


class NearestMean(CalibratedHead):
    """Scores a class by minus half the squared distance to its mean."""

    cost = 0.2

    def _member(self, inputs: Floats, codes: Integers, held_out: HeldOut) -> Member:
        def fit(rows: Integers) -> tuple[Floats, Floats]:
            means, _ = class_moments(inputs, codes[rows], len(self.classes_), rows)
            return on_cosine_scale(means, -np.vecdot(means, means) / 2, inputs)

        return cross_fitted(fit, inputs, held_out)
