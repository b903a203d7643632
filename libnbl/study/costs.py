"""Rough costs on one core, to order and batch tasks and to give an early estimate."""

from libnbl.heads.linear import LinearHead
from libnbl.heads.naive_bayes import NaiveBayes
from libnbl.study.data import StudyData
from libnbl.study.searches import Search

_SECONDS_PER_CALL = 0.004
_SECONDS_PER_VALUE = 4e-9  # To gather and scale one feature of one row.
_MULTIPLIES_PER_SECOND = 4e10
_LEAST_COLUMNS = 24  # A product with fewer columns takes as long: it waits on memory.
_ITERATIONS = 25


def fit_seconds(head: LinearHead, m: int, width: int, classes: int, test_rows: int) -> float:
    passes = 0 if isinstance(head, NaiveBayes) else 2 * _ITERATIONS
    multiplies = (passes * m + test_rows) * width * max(classes, _LEAST_COLUMNS)
    return _SECONDS_PER_CALL * (1 + passes / 20) + m * width * _SECONDS_PER_VALUE + multiplies / _MULTIPLIES_PER_SECOND


def fit_memory(data: StudyData, m: int, width: int) -> int:
    """Bytes: the subset and its centred copy, the logits, and the optimiser's history."""
    classes = len(data.sampler.classes)
    return 4 * (2 * m * width + 6 * (m + len(data.test_codes)) * classes + 30 * width * classes)


def search_seconds(search: Search) -> float:
    classes, dimension = search.mixture.classes, search.mixture.dimension
    m = 5 * classes if isinstance(search.head, NaiveBayes) else 2 * classes * dimension
    return 12 * fit_seconds(search.head, m, dimension, classes, search.settings.test_rows)
