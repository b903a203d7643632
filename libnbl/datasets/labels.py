"""A label column as text, so that 3, 3.0 and "3" are one class in every file."""

import re
import unicodedata
from collections.abc import Mapping

import pyarrow as pa

from libnbl.datasets.columns import usual_case
from libnbl.errors import InputError

_WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]0+)?")
_GAPS = (None, "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "null", "NULL")


def label_text(value: object) -> str | None:
    """None stands for no label."""
    if value is None or value != value:
        return None
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    # macOS stores accents in file names decomposed.
    return unicodedata.normalize("NFC", text.strip()) or None


def column_labels(column: pa.ChunkedArray, source: object) -> list[str | None]:
    if pa.types.is_nested(column.type):
        raise InputError(f"{source}: each row needs a single label, but the labels are {column.type}")
    values = column.to_pylist()
    text = {value: label_text(value) for value in set(values)}
    numbers = {value: _WHOLE_NUMBER.fullmatch(label) for value, label in text.items() if label not in _GAPS}
    if all(numbers.values()):
        # Among numbers, NA is R's gap and not a class; and pandas writes 3 as 3.0 once its column has a gap.
        text = {value: match[1] for value, match in numbers.items() if match}
    return [text.get(value) for value in values]


def group_names(columns: Mapping[str, pa.ChunkedArray], asked: str | None, source: object) -> list[str | None] | None:
    """From the column asked for, or else from one called group."""
    name = usual_case(asked or "group")
    if asked and name not in columns:
        raise InputError(f"{source} has no group column {asked!r}")
    return column_labels(columns[name], source) if name in columns else None
