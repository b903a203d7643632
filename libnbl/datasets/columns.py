"""Which columns of a table are features, and their cells as numbers."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array, Floats, Integers
from libnbl.datasets.matrix import Matrix, placed
from libnbl.errors import InputError

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
INDEX_NAME = re.compile(
    r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|level_\d+|index|idx|row|#|no\.|(?-i:No)", re.IGNORECASE
)
ID_NAME = re.compile(
    rf"{INDEX_NAME.pattern}|path|file|filename|name|(.*[ _.-])?(uu?)?id|(?-i:.*[a-z](Id|ID))|id[ _.-][a-z]+"
    r"|(patient|subject|participant|specimen)[ _.-]?(id|no\.?|nr|num|number)?",
    re.IGNORECASE,
)
RESERVED = ("label", "split", "sequence", "position", "group", "fold", "picked")
# With fewer rows than this, a real feature may look like a counter or a copy of the label by chance.
_LEAST_EVIDENCE = 10


def usual_case(name: str) -> str:
    """Put the column names that libnbl gives a meaning to, such as `Label`, in lower case."""
    return name.lower() if name.lower() in ("features", *RESERVED) else name


def is_id_name(name: str) -> bool:
    """Tell whether a name is that of an id, in the singular or the plural."""
    return bool(ID_NAME.fullmatch(name.removesuffix("s")))


def names_rows(name: str) -> bool:
    """Tell whether an array or a column is called as the rows' own names are, such as `ids` or `image_path`."""
    return is_id_name(name) or bool(re.search("path|file|image|img|key", name, re.IGNORECASE))


def why_not_a_feature(name: str, column: pa.ChunkedArray) -> str | None:
    """Say why a column is not taken for a feature, or return None if it is. Row order plays no part."""
    if ID_NAME.fullmatch(name):
        return "an id"
    if name in RESERVED:
        return "a reserved name"
    if column.null_count == len(column):
        return "empty"
    if is_text(column):
        # One cell of digits without letters is enough: the other cells are then faults to report.
        return None if _has(column, r"^[^\pL]*\d([eE][-+]?\d)?[^\pL]*$") else "text"
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        # A row counter under any name gives the class away when rows are sorted by label.
        values = column.to_numpy().astype(np.float64)
        return "a row counter" if are_serial_numbers(values) and np.ptp(values) == len(values) - 1 else None
    return None if pa.types.is_decimal(column.type) or pa.types.is_boolean(column.type) else "not numbers"


def are_serial_numbers(values: Floats) -> bool:
    """Tell whether every row has a whole number of its own."""
    is_whole = len(values) >= _LEAST_EVIDENCE and np.isfinite(values).all() and (values == np.rint(values)).all()
    return bool(is_whole and len(np.unique(values)) == len(values))


def label_recodings(features: Matrix, labels: pa.Array) -> Integers:
    """Find the features that the label fixes: those that differ between classes but never within one."""
    codes = pc.dictionary_encode(labels).indices.fill_null(-1).to_numpy()
    _, first_rows, classes, sizes = np.unique_all(codes)
    is_compared = (codes >= 0) & (sizes[classes] > 1)
    firsts = np.sort(first_rows[is_compared[first_rows]])
    if is_compared.sum() - len(firsts) < _LEAST_EVIDENCE:
        return np.arange(0)
    # `values` has the first row of each class that has been met, in the columns that are still in question.
    found, values = np.arange(features.shape[1]), np.empty((0, features.shape[1]), np.float32)
    for rows, block in placed(np.arange(len(features)), features.scan()):
        rows, block = rows[is_compared[rows]], block[np.ix_(is_compared[rows], found)]
        own_firsts = first_rows[classes[rows]]
        values = np.concatenate([values, block[own_firsts == rows]])
        is_fixed = (block == values[np.searchsorted(firsts, own_firsts)]).all(axis=0)
        if not len(found := found[is_fixed]):
            return np.arange(0)
        values = values[:, is_fixed]
    return np.compress((values != values[:1]).any(axis=0), found)


def name_order(names: list[str]) -> list[int]:
    """Return the order that a study puts these columns in, so that a row's content does not depend on the file's."""
    return sorted(range(len(names)), key=lambda place: _natural_order(names[place]))


def as_float32(values: Array) -> Floats:
    with np.errstate(over="ignore"):  # Reported afterwards, by row and column.
        # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
        return np.add(values, 0, dtype=np.float32, order="C", casting="unsafe")


def _natural_order(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def is_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _has(text: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def as_features(columns: Iterable[tuple[str, pa.ChunkedArray]], file: Path) -> Iterator[Floats]:
    """Convert named columns to float32, in which an empty cell is NaN. Text may have a decimal comma."""
    with_comma, with_point, comma_is_decimal = None, None, False
    for name, column in columns:
        if is_text(column):
            text = pc.utf8_trim_whitespace(column)
            if (row := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
                raise InputError(
                    f"{file}: data row {row + 1}, column {name}: {text[row].as_py()[:80]!r} is not a number; "
                    "mend it, or list the column in ignore_columns"
                )
            with_comma = name if _has(text, ",") else with_comma
            comma_is_decimal |= _has(text.filter(pc.invert(pc.match_substring_regex(text, _THOUSANDS))), ",")
            with_point = name if _has(text, r"\.") else with_point
            column = pc.replace_substring(text, ",", ".")
        elif pa.types.is_floating(column.type):
            with_point = name
        elif pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
            raise InputError(f"{file}: column {name} holds {column.type}, and a feature must be a number")
        values = as_float32(exact := column.cast(pa.float64(), safe=False).to_numpy())
        # As with timestamps, whose offset leaves float32 too few digits for their differences.
        if abs(values[0]) > 1e5 and 0 < np.ptp(exact) < 1e-6 * abs(values[0]) and (values != exact).any():
            raise InputError(
                f"{file}: column {name} varies too little around {exact[0]:.0f} for float32 to hold; "
                "subtract that from it, or list the column in ignore_columns"
            )
        yield values
    if with_comma and (with_point or not comma_is_decimal):
        raise InputError(
            f"{file}: the commas in column {with_comma} may mark decimals or thousands; "
            "save it with one decimal mark and no thousands separator"
        )
