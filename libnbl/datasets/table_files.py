"""A CSV, Excel, JSON Lines or Parquet file, read into named columns."""

import csv
import json
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import pyarrow as pa
import pyarrow.parquet as pq

from libnbl.datasets.dataset import check_row_count
from libnbl.datasets.labels import label_text
from libnbl.datasets.limits import check_header, check_memory, check_shape
from libnbl.datasets.roles import unique_names
from libnbl.datasets.spreadsheet import MOST_TITLE_LINES, NameTest, check_lines, find_header, read_csv
from libnbl.errors import InputError, first_line

MAX_WORKBOOK_BYTES = 200_000_000
MAX_CELLS = 50_000_000
_MOST_SHEET_ROWS = 1_048_576


def read_table(file: Path, is_known: NameTest, is_text: NameTest) -> pa.Table:
    """Read a table by its suffix, and put the column names that libnbl knows in their usual case.

    The header is the first line with a name that `is_known`. In a CSV file, a column stays text as typed if its name
    `is_text`. In Excel and JSON Lines, every cell is read as text or as a list of text.
    """
    readers: dict[str, Callable[[], pa.Table]] = {
        ".csv": lambda: read_csv(file, is_known, is_text),
        ".tsv": lambda: read_csv(file, is_known, is_text),
        ".xlsx": lambda: _read_excel(file, is_known),
        ".jsonl": lambda: _read_json_lines(file),
        ".parquet": lambda: _read_parquet(file),
    }
    if file.suffix.lower() not in readers:
        raise InputError(f"{file}: a table must be one of {', '.join(readers)}")
    with explained(file):
        table = readers[file.suffix.lower()]()
    if not len(table):
        raise InputError(f"{file} has no rows")
    check_row_count(len(table), file)
    return table.rename_columns(unique_names(table.column_names, file)).replace_schema_metadata(table.schema.metadata)


def columns_of(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))


@contextmanager
def explained(file: Path) -> Iterator[None]:
    """Turn the errors of the libraries that read a file into one line about it."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{file} is past the limit of the memory that this process may use") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8, which Excel calls CSV UTF-8") from error
    except (pa.ArrowException, ValueError, BadZipFile, zlib.error, EOFError, csv.Error) as error:
        raise InputError(f"cannot read {file}: {first_line(error)[:200]}") from error


def checked_size(parquet: pq.ParquetFile, file: Path) -> int:
    """Count the values that a Parquet file declares, refusing one that is past the limits on rows or features."""
    about = parquet.metadata
    check_row_count(about.num_rows, file)
    check_header(parquet.schema_arrow.names, file)
    groups = list(map(about.row_group, range(about.num_row_groups)))
    values = [sum(group.column(place).num_values for group in groups) for place in range(about.num_columns)]
    check_shape(about.num_rows, max(values, default=0) // max(1, about.num_rows), file)
    return sum(values)


def _read_parquet(file: Path) -> pa.Table:
    with pq.ParquetFile(file) as parquet:
        check_memory(8 * checked_size(parquet, file), file)
        return parquet.read()


def _read_json_lines(file: Path) -> pa.Table:
    check_lines(file)
    records: list[dict[str, Any]] = []
    names: dict[str, Any] = {}
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                records.append({**json.loads(line)})
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{file}: line {number} is not one whole JSON object") from None
            names |= records[-1]
            _check_cells(len(records) * len(names), file)
    return pa.table({name: _json_column([record.get(name) for record in records]) for name in names})


def _json_column(values: list[Any]) -> pa.Array:
    if not any(isinstance(value, list) for value in values):
        return pa.array(map(label_text, values), pa.string())
    lists = (value if isinstance(value, list) else label_text(value) and [value] for value in values)
    return pa.array([each and list(map(label_text, each)) for each in lists], pa.list_(pa.string()))


def _read_excel(file: Path, is_known: NameTest) -> pa.Table:
    """Read the first visible sheet that has a known column, or else the first with any cells."""
    import openpyxl

    with ZipFile(file) as archive:
        # No member can unpack to more than the size that it declares.
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{file} unpacks to {size:,} bytes; the limit is {MAX_WORKBOOK_BYTES:,}, so save it as CSV"
            )
        # Only the first of some merged cells has the value, and the streaming reader does not say which they are.
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            if merged := re.search(rb'<(?:\w+:)?mergeCell ref="(([A-Z]+)\d+:\2\d+)"', archive.read(name)):
                raise InputError(f"{file}: the cells {merged[1].decode()} are merged; unmerge them, and fill each one")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            heads = [list(islice(_filled_rows(sheet, file), MOST_TITLE_LINES)) for sheet in sheets]
            ranks = [(len(head) > 1, any(len(row) > 1 and any(map(is_known, row)) for row in head)) for head in heads]
            rows = list(_filled_rows(sheets[ranks.index(max(ranks))], file))
    except InputError:
        raise
    except Exception as error:  # The parser raises every kind on a damaged workbook.
        raise InputError(f"cannot read {file} as an Excel workbook: {first_line(error)[:200]}") from error
    width = max(map(len, rows[:MOST_TITLE_LINES]), default=0)
    lines = [(number, "", row + [""] * (width - len(row))) for number, row in enumerate(rows[:MOST_TITLE_LINES])]
    start, _, header = find_header(lines, is_known, file)
    rows = rows[start + 1 :]
    _check_cells(len(rows) * len(header), file)
    columns = [[row[place] or None if place < len(row) else None for row in rows] for place in range(len(header))]
    return pa.table([pa.array(column, pa.string()) for column in columns], header)


def _filled_rows(sheet: Any, file: Path) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # The declared size may be wrong, and every row would be padded to it.
    cells = 0
    for number, row in enumerate(sheet.iter_rows(values_only=True)):
        if number >= _MOST_SHEET_ROWS:
            raise InputError(f"{file} has a row past Excel's limit of {_MOST_SHEET_ROWS:,}")
        _check_cells(cells := cells + len(row), file)
        if row.count(None) < len(row):
            yield ["" if cell is None else str(cell).strip() for cell in row]


def _check_cells(count: int, file: Path) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{file} is past the limit of {MAX_CELLS:,} cells; save the columns that matter as CSV")
