"""A label table in CSV as cells of text, so that it can be changed and saved in the form that its owner gave it."""

import codecs
import csv
import io
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Self

from libnbl.datasets.labels import label_text
from libnbl.datasets.picks import STATUS, Entry
from libnbl.datasets.spreadsheet import MOST_TITLE_LINES, check_lines
from libnbl.datasets.table import QUOTED
from libnbl.datasets.table_files import explained, read_table
from libnbl.errors import InputError

# The first of these that a table has names its rows.
_PATH_COLUMNS = ("path", "image", "filename", "file_name", "file", "image_path", "filepath", "file_path")
_DELIMITERS = ",;\t|"
_HEAD_BYTES = 1 << 16


@dataclass
class Sheet:
    """The cells of a table, with any `title` lines above its header. The defaults give a new table."""

    header: list[str] = field(default_factory=lambda: ["path", "label", "picked"])
    rows: list[list[str]] = field(default_factory=list)
    title: list[list[str]] = field(default_factory=list)
    delimiter: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a table, and refuse what a study would refuse. An empty file is a new table."""
        check_lines(path)
        with explained(path):
            text = (content := path.read_bytes()).decode("utf-8-sig")
            if not text.strip():
                return cls()
            if not (found := _find_header(text)):
                raise InputError(f"{path} is no table of labels for libnbl, which has the columns path and label")
            start, delimiter, _ = found
            lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
        rows = [row for row in lines[start + 1 :] if any(map(str.strip, row))]
        if rows:
            read_table(path, lambda name: name.lower() == "label", lambda _: True)
        encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
        sheet = cls(lines[start], rows, lines[:start], delimiter, "\r\n" if "\r\n" in text else "\n", encoding)
        for number, picked in enumerate(sheet.column("picked"), 1):
            if picked.lower() not in ("", "random", "model"):
                raise InputError(
                    f"{path}: data row {number} has {picked[:80]!r} in the column picked; write random or model there"
                )
        return sheet

    def to_bytes(self) -> bytes:
        writer = csv.writer(text := io.StringIO(), delimiter=self.delimiter, lineterminator=self.newline)
        writer.writerows([*self.title, self.header])
        writer.writerows(row + [""] * (len(self.header) - len(row)) for row in self.rows)
        return text.getvalue().encode(self.encoding)

    def place(self, name: str) -> int | None:
        """Find a column in any letter case. The name `path` stands for whichever column names the images."""
        names = _plain(self.header)
        return next(
            (names.index(each) for each in (_PATH_COLUMNS if name == "path" else [name]) if each in names), None
        )

    def column(self, name: str) -> list[str]:
        """Give a column's trimmed cells, which are empty if there is no such column."""
        if (place := self.place(name)) is None:
            return [""] * len(self.rows)
        return [re.sub(QUOTED, r"\1", row[place]).strip() if place < len(row) else "" for row in self.rows]

    def entries(self) -> list[Entry]:
        cells = zip(*map(self.column, ("label", STATUS, "picked")), strict=True)
        return [Entry(label_text(label) or "", status.lower(), picked.lower()) for label, status, picked in cells]

    def set(self, number: int, name: str, cell: str) -> None:
        """Change one cell, and add its column if there is none."""
        if (place := self.place(name)) is None:
            place = len(self.header)
            self.header.append(name)
        self.rows[number] += [""] * (place + 1 - len(self.rows[number]))
        self.rows[number][place] = cell


def is_batch_table(path: Path) -> bool:
    """Tell from its header whether `nbl suggest` or `nbl label` could have written a file."""
    return {"path", "picked"} <= set(_column_names(path))


def is_prediction_table(path: Path) -> bool:
    """Tell from its header whether `nbl predict` could have written a file."""
    return _column_names(path)[:3] == ["path", "label", "confidence"]


def _column_names(path: Path) -> list[str]:
    with path.open("rb") as file:
        found = _find_header(file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace"))
    return found[2] if found else []


def _find_header(text: str) -> tuple[int, str, list[str]] | None:
    """Give the header's row number, the delimiter and the column names."""
    for delimiter in _DELIMITERS:
        head = islice(io.StringIO(text[:_HEAD_BYTES], newline=""), MOST_TITLE_LINES)
        for number, cells in enumerate(csv.reader(head, delimiter=delimiter)):
            if "label" in (names := _plain(cells)) and set(names) & set(_PATH_COLUMNS):
                return number, delimiter, names
    return None


def _plain(names: list[str]) -> list[str]:
    return [name.strip().lower().replace(" ", "_") for name in names]
