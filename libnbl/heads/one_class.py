"""The answer after labels of only one class, which a small random or chosen subset may have."""

import numpy as np

from libnbl.arrays import Array, Floats, Integers
from libnbl.heads.head import Head


class OneClass(Head):
    """Gives every row the one class that it has seen."""

    def __init__(self, label: int) -> None:
        self.label, self.classes_ = label, np.array([label])

    def predict_rows(self, features: Floats, lengths: Integers | None = None) -> tuple[Array, Floats]:
        return np.zeros(len(features), np.intp), np.zeros((len(features), 1))
