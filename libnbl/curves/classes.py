"""Labels as class numbers, matched between the training and test rows by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from libnbl.arrays import Integers
from libnbl.errors import InputError, some

MAX_CLASSES = 25_000


def number_classes(train: Sequence[Any], test: Sequence[Any]) -> tuple[list[Any], Integers, Integers]:
    """The classes in order, and each training and test row's number among them."""
    distinct = set(train)
    if any(label is None or label != label for label in distinct | set(test)):
        raise InputError("some labels are missing; leave those rows out")
    classes = sorted(distinct)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"the training rows have {len(classes):,} classes; 2 to {MAX_CLASSES:,} are needed")
    if unknown := sorted(map(repr, set(test) - distinct)):
        raise InputError(f"the test rows have a class with no training rows: {some(unknown)}")
    numbers = {label: number for number, label in enumerate(classes)}
    return (classes, np.array([numbers[label] for label in train]), np.array([numbers[label] for label in test], int))
