"""Which columns of a table are features, and their cells as numbers."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array, Floats
from libnbl.errors import InputError

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
INDEX_NAME = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|level_\d+|index|idx|row|#", re.IGNORECASE)
ID_NAME = re.compile(
    rf"{INDEX_NAME.pattern}|no\.?|path|file|filename|name|(.*[ _.-])?id|(?-i:.*[a-z](Id|ID))", re.IGNORECASE
)
_STRUCTURE = ("sequence", "position", "group", "fold")
_LEAST_ROWS_TO_SPOT_A_COUNTER = 10


def usual_case(name: str) -> str:
    return name.lower() if name.lower() in ("label", "features", "split", *_STRUCTURE) else name


def feature_names(columns: dict[str, pa.ChunkedArray]) -> list[str]:
    return [name for name, column in columns.items() if _is_feature(name, column)]


def name_order(names: list[str]) -> list[int]:
    """A study puts the columns in this order, so that a row's content does not depend on the file's."""
    return sorted(range(len(names)), key=lambda place: _natural_order(names[place]))


def as_float32(values: Array) -> Floats:
    with np.errstate(over="ignore"):  # Reported afterwards, by row and column.
        # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
        return np.add(values, 0, dtype=np.float32, order="C", casting="unsafe")


def _natural_order(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def _is_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _has(text: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def _is_feature(name: str, column: pa.ChunkedArray) -> bool:
    if ID_NAME.fullmatch(name) or name.lower() in _STRUCTURE:
        return False
    if _is_text(column):
        # One cell of digits without letters is enough: the other cells are then faults to report.
        return _has(column, r"^[^\pL]*\d([eE][-+]?\d)?[^\pL]*$")
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return not _is_counter(column.to_numpy().astype(np.float64))
    return bool(pa.types.is_decimal(column.type) or pa.types.is_boolean(column.type))


def _is_counter(values: Floats) -> bool:
    """A row counter under any name gives the class away when rows are sorted by label."""
    if len(values) < _LEAST_ROWS_TO_SPOT_A_COUNTER or not (np.isfinite(values).all() and (values % 1 == 0).all()):
        return False
    return bool((np.diff(values) > 0).all() or (np.diff(np.sort(values)) == 1).all())


def as_matrix(columns: dict[str, pa.ChunkedArray], count: int, file: Path) -> Floats:
    by_column = np.empty((len(columns), count), np.float32)
    with_comma, with_point, comma_is_decimal = None, None, False
    for values, (name, column) in zip(by_column, columns.items(), strict=True):
        if _is_text(column):
            text = pc.utf8_trim_whitespace(column)
            if (row := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
                raise InputError(f"{file}: data row {row + 1}, column {name}: {text[row].as_py()!r} is not a number")
            with_comma = name if _has(text, ",") else with_comma
            comma_is_decimal |= _has(text.filter(pc.invert(pc.match_substring_regex(text, _THOUSANDS))), ",")
            with_point = name if _has(text, r"\.") else with_point
            column = pc.replace_substring(text, ",", ".")
        elif pa.types.is_floating(column.type):
            with_point = name
        values[:] = as_float32(column.cast(pa.float64(), safe=False).to_numpy())
    if with_comma and (with_point or not comma_is_decimal):
        raise InputError(
            f"{file}: the commas in column {with_comma} may mark decimals or thousands; "
            "save it with one decimal mark and no thousands separator"
        )
    return np.ascontiguousarray(by_column.T)
