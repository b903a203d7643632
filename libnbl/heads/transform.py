"""What a head does to a row before its linear map."""

from dataclasses import dataclass

import numpy as np

from libnbl.arrays import Floats
from libnbl.blocks.rows import Matrix, mapped
from libnbl.heads.labels import Labels
from libnbl.heads.moments import class_moments

# A row's length says little in a wide embedding, and a great deal among a few measurements.
_LEAST_WIDTH_TO_NORMALISE = 32
# Among that many of the widest features, a larger ratio of deviations marks different units, or an outlying value.
_MOST_SPREAD_RATIO = 30


@dataclass(frozen=True)
class InputTransform:
    """Binarise at `thresholds`, or subtract `centre`.

    A centred row may then be scaled to unit length, or else multiplied by `factors`, one for each feature.
    """

    centre: Floats | None = None
    normalise: bool = False
    thresholds: Floats | None = None
    factors: Floats | None = None

    @classmethod
    def centring(cls, features: Matrix) -> "InputTransform":
        """Return the transform that centres these rows, and normalises them if enough features vary.

        If a few features would drown the others, it shrinks those instead.
        """
        (mean,), variances = class_moments(features, Labels(np.zeros(len(features), int)))
        centre, spreads = mean.astype(features.dtype), np.sqrt(variances)
        ranked = -np.sort(-spreads[spreads > 0])
        widest = ranked[:_LEAST_WIDTH_TO_NORMALISE]
        if not len(widest) or widest[0] <= _MOST_SPREAD_RATIO * widest[-1]:
            return cls(centre, normalise=len(ranked) >= _LEAST_WIDTH_TO_NORMALISE)
        # The narrower features of a wide table are not stretched, since some of them hardly ever leave zero.
        usual = min(widest[-1], np.median(ranked))
        return cls(centre, factors=(1 / np.maximum(spreads, usual)).astype(features.dtype))

    def __call__(self, features: Matrix) -> Matrix:
        return mapped(features, self._of_block)

    def _of_block(self, features: Floats) -> Floats:
        if self.thresholds is not None:
            return (features > self.thresholds).astype(features.dtype)
        if self.centre is None:
            return features
        centred = features - self.centre.astype(features.dtype)
        if self.factors is not None:
            centred *= self.factors
        return unit_rows(centred) if self.normalise else centred


def unit_rows(rows: Floats) -> Floats:
    """Scale each row to unit length in place. A row of zeros stays as it is."""
    lengths = np.sqrt(np.vecdot(rows, rows))[:, None]
    rows /= np.where(lengths > 0, lengths, 1)
    return rows
