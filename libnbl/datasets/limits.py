"""The limits on a table of features, which are checked against its declared size before it is loaded."""

from collections.abc import Collection

import psutil

from libnbl.datasets.columns import ID_NAME, RESERVED
from libnbl.datasets.dataset import check_row_count
from libnbl.errors import InputError

MAX_FEATURES = 65_536
MAX_GB = 1000
_MOST_OTHER_COLUMNS = 1000


def check_column_count(count: int, source: object) -> None:
    if count > MAX_FEATURES + _MOST_OTHER_COLUMNS:
        raise InputError(f"{source} has {count:,} columns; the limit is {MAX_FEATURES:,} features")


def check_header(names: Collection[str], source: object) -> None:
    """Refuse a header with too many columns besides the label, the ids and their like."""
    check_column_count(len(names), source)
    if len(names) > MAX_FEATURES:
        check_shape(0, sum(not ID_NAME.fullmatch(name) and name.lower() not in RESERVED for name in names), source)


def check_shape(count: int, width: int, source: object) -> None:
    check_row_count(count, source)
    if width > MAX_FEATURES:
        raise InputError(f"{source} has {width:,} features; the limit is {MAX_FEATURES:,} features")
    if (size := 4 * count * width / 1e9) > MAX_GB:
        raise InputError(f"{source} has {size:,.0f} GB of features in float32; the limit is {MAX_GB:,} GB")


def check_memory(size: int, source: object) -> None:
    """Refuse data that takes more bytes than the machine has, or than this process may use."""
    limit = psutil.virtual_memory().total
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limit = min(limit, cap)
    if size > limit:
        raise InputError(f"{source} takes {size / 1e9:,.1f} GB to read; the limit is the memory, {limit / 1e9:,.1f} GB")
