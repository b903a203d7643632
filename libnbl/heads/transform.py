"""What a head does to a row before its linear map."""

from dataclasses import dataclass

import numpy as np

from libnbl.arrays import Floats
from libnbl.blocks.rows import Matrix, Range, mapped, total

# A row's length says little in a wide embedding, and a great deal among a few measurements.
_LEAST_WIDTH_TO_NORMALISE = 32


@dataclass(frozen=True)
class InputTransform:
    """Binarise at `thresholds`, or subtract `centre` and perhaps scale each row to unit length."""

    centre: Floats | None = None
    normalise: bool = False
    thresholds: Floats | None = None

    @classmethod
    def centring(cls, features: Matrix) -> "InputTransform":
        """Return the transform that centres these rows, and normalises them if enough features vary."""
        sums, found = total(features, lambda block: (block.sum(axis=0, dtype=np.float64), Range.of_columns(block)))
        varying = int(np.count_nonzero(found.high > found.low))
        return cls((sums / len(features)).astype(features.dtype), normalise=varying >= _LEAST_WIDTH_TO_NORMALISE)

    def __call__(self, features: Matrix) -> Matrix:
        return mapped(features, self._of_block)

    def _of_block(self, features: Floats) -> Floats:
        if self.thresholds is not None:
            return (features > self.thresholds).astype(features.dtype)
        if self.centre is None:
            return features
        centred = features - self.centre.astype(features.dtype)
        return unit_rows(centred) if self.normalise else centred


def unit_rows(rows: Floats) -> Floats:
    """Scale each row to unit length in place. A row of zeros stays as it is."""
    lengths = np.sqrt(np.vecdot(rows, rows))[:, None]
    rows /= np.where(lengths > 0, lengths, 1)
    return rows
