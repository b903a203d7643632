"""Names for the array types in signatures, and what lets one solver run on NumPy arrays and torch tensors."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_torch_array
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
# A NumPy array, or a torch tensor on any device.
Tensor = Any


def namespace(array: Tensor) -> Any:
    """The array API for it. NumPy's own needs no wrapper."""
    return array_namespace(array) if is_torch_array(array) else np


def on_host(array: Tensor) -> Any:
    return array.numpy(force=True) if is_torch_array(array) else array


def beside(values: Array, other: Tensor) -> Tensor:
    """NumPy `values`, as the same kind of array as `other` and on its device."""
    return namespace(other).asarray(values, device=other.device)


def inner(first: Tensor, second: Tensor) -> float:
    """The sum of the products of all entries of two matrices, with the rows' sums added in float64."""
    xp = namespace(first)
    return float(xp.vecdot(first, second).sum(dtype=xp.float64))
