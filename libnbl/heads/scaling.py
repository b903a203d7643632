"""Per-feature scaling, fitted on a subset alone."""

from functools import partial
from typing import Literal

import numpy as np

from libnbl.arrays import Floats
from libnbl.blocks.rows import Matrix, Range, column_means, mapped, total

Scaling = Literal["min-max", "standard", "none"]


def scaled(features: Matrix, scaling: Scaling) -> tuple[Matrix, Floats, Floats]:
    """Turn each x into (x - offset) * factor, and return the rows, the offset and the factor. A constant becomes 0.

    An array is overwritten.
    """
    if scaling == "none":
        return features, np.zeros_like(features[0]), np.ones_like(features[0])
    found = total(features, Range.of_columns)
    offset, spread = found.low, found.high - found.low
    features = mapped(features, partial(_subtract, offset))
    if scaling == "standard":
        mean = column_means(features).astype(features.dtype)
        features, offset = mapped(features, partial(_subtract, mean)), offset + mean
        spread = np.sqrt(total(features, lambda block: np.einsum("ij,ij->j", block, block)) / len(features))
    # Below this, the reciprocal's square would overflow.
    factor = 1 / np.where(spread > np.sqrt(np.finfo(features.dtype).tiny), spread, 1)
    return mapped(features, partial(_multiply, factor)), offset, factor


def _subtract(values: Floats, block: Floats) -> Floats:
    block -= values
    return block


def _multiply(values: Floats, block: Floats) -> Floats:
    block *= values
    return block
