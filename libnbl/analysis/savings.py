"""How many labels one learning curve needs to match an error from another."""

from collections.abc import Mapping

import numpy as np


def labels_needed(curve: Mapping[int, float], error: float) -> float:
    """Return the size at which the curve first reaches the error, with straight lines in the logarithm of the size.

    The curve is not extended, so an error that it never reaches gives its largest size.

    >>> [round(labels_needed({10: 0.5, 40: 0.3, 160: 0.2}, error)) for error in (0.6, 0.4, 0.1)]
    [10, 20, 160]
    """
    sizes = sorted(curve)
    first = next((place for place, m in enumerate(sizes) if curve[m] <= error), None)
    if not first:
        return float(sizes[-1] if first is None else sizes[0])
    before, after = sizes[first - 1 : first + 1]
    return float(np.exp(np.interp(error, [curve[after], curve[before]], np.log([after, before]))))
