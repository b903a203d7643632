"""Linear discriminant analysis with a shrunken covariance."""

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.heads.calibrated import CalibratedHead, Member, cross_fitted, on_cosine_scale
from libnbl.heads.calibration import HeldOut
from libnbl.heads.naive_bayes import class_moments


class ShrinkageLDA(CalibratedHead):
    """Gaussian classes with one covariance: the pooled one, shrunk toward its mean variance by n / (n + m - K)."""

    cost = 2.0

    def _member(self, inputs: Floats, codes: Integers, held_out: HeldOut) -> Member:
        return discriminant_member(inputs, codes, held_out)


def discriminant_member(inputs: Floats, codes: Integers, held_out: HeldOut) -> Member:
    def fit(rows: Integers) -> tuple[Floats, Floats]:
        return on_cosine_scale(*_discriminant(inputs[rows], codes[rows], len(held_out.log_shares)), inputs)

    return cross_fitted(fit, inputs, held_out)


def _discriminant(rows: Floats, codes: Integers, class_count: int) -> tuple[Floats, Floats]:
    """Overwrites `rows` with the residuals R. Up to a factor, the covariance is R'R + ridge I."""
    means, variances = class_moments(rows, codes, class_count)
    rows -= means.astype(rows.dtype)[codes]
    count, width = rows.shape
    weights = means
    if variances.any():
        # (1 - s) R'R + s (trace / n) I with s = n / (n + m - K), divided by 1 - s.
        ridge = count * variances.sum() / (count - class_count)
        if count < width:  # In the span of the rows, by Woodbury's identity.
            shares = np.linalg.solve(rows @ rows.T + ridge * np.eye(count), rows @ means.T.astype(rows.dtype))
            weights = means - shares.T.astype(rows.dtype) @ rows
        else:
            weights = np.linalg.solve(rows.T @ rows + ridge * np.eye(width), means.T).T
    return weights, -np.vecdot(weights, means) / 2
