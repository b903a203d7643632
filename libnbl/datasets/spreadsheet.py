"""A CSV file, as a spreadsheet or pandas saves it, read into a table."""

import csv
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from libnbl.datasets.columns import ID_NAME
from libnbl.errors import InputError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


def read_csv(path: Path, known_column: str, group_column: str | None) -> pa.Table:
    """Labels, ids and groups stay text as typed. Other columns are numbers where Arrow can tell, and else text."""
    try:
        skipped, delimiter, header = _find_header(path, known_column)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error

    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f" \t{delimiter}") else "skip"

    as_typed = ("label", "group", (group_column or "group").lower())
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(skip_rows=skipped + 1, column_names=header, block_size=16 << 20),
        pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=skip_blank),
        pyarrow.csv.ConvertOptions(
            column_types={name: pa.string() for name in header if name.lower() in as_typed or ID_NAME.fullmatch(name)},
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    filled = pa.repeat(False, len(table))
    for column in table.columns:
        filled = pc.or_(filled, column.is_valid())
    table = table if pc.all(filled).as_py() else table.filter(filled)
    _refuse_summary_row(table, path)
    return table


def _refuse_summary_row(table: pa.Table, path: Path) -> None:
    for column in table.columns if len(table) else ():
        last = column[-1].as_py()
        is_named_so = isinstance(last, str) and last.strip(" :").lower() in _SUMMARIES
        if is_named_so and pc.index(column, last).as_py() == len(table) - 1:
            raise InputError(f"{path} ends with a row called {last!r}, which looks like a summary; delete it")


def _find_header(path: Path, known_column: str) -> tuple[int, str, list[str]]:
    """The header is the first line that names the known column, which also tells the delimiter."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(islice(file, _MOST_TITLE_LINES)):
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
                if known_column.lower() in map(str.lower, cells):
                    return number, delimiter, cells
    raise InputError(f"{path} needs a header row with a column called {known_column}")
