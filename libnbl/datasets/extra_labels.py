"""Labels that were given later, in tables such as those of `nbl suggest`, laid over any dataset's own."""

# ruff: noqa: PTH100 (Links stay as they are written, as they do when a label table is read.)

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.datasets.dataset import Dataset, counted, has_own_files, make_rows, means_unlabelled, part_called
from libnbl.datasets.folder import open_folder
from libnbl.datasets.image_files import read_files, scan_files
from libnbl.datasets.image_search import ImageSearch
from libnbl.datasets.label_columns import LABEL_NAME
from libnbl.datasets.labels import label_text, read_labels
from libnbl.datasets.listing import TABLE_SUFFIXES, Listing, route_name, valid_utf8
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.picks import Entry, how_picked
from libnbl.datasets.sheet import Sheet, is_batch_table
from libnbl.datasets.table import TABLE_KEYS
from libnbl.errors import InputError, NoLabels, some
from libnbl.locations import is_file

_HEAD_BYTES = 4096


class RowPaths:
    """How a table names the rows of a dataset. `paths` has a cell for each row.

    An image file is named by its path from `folder`, and any other row by its file and its number there.
    """

    def __init__(self, rows: pa.Table, folder: Path) -> None:
        self._folder, self._found = os.path.abspath(folder), dict[str, str | None]()
        self.has_files = has_own_files(rows)
        self._has_links = os.path.realpath(folder) != self._folder
        files = map(os.fsdecode, rows["file"].to_pylist()) if self.has_files else None
        self.paths: list[str] = list(map(self._path, files) if files else map(_as_text, rows["name"].to_pylist()))
        self.rows = {path: row for row, path in reversed(list(enumerate(self.paths)))}

    def match(self, cells: Sequence[str]) -> list[str | None]:
        """Give each cell as `paths` spells it, or None if it names no row. Files are found as in any label table."""
        if new := [cell for cell in dict.fromkeys(cells) if cell and cell not in self.rows and cell not in self._found]:
            self._found |= dict.fromkeys(new)
            # The other cells help the search, since they show which folders the table is about.
            sought = new + [cell for cell in cells if cell in self.rows]
            found = ImageSearch().match(sought, self._folder, None, only_there=False) if self.has_files else []
            for cell, files in zip(new, found, strict=False):
                if len(paths := [path for path in map(self._path, files) if path in self.rows]) == 1:
                    self._found[cell] = paths[0]
        return [cell if cell in self.rows else self._found.get(cell) for cell in cells]

    def entries(self, sheet: Sheet) -> dict[str, Entry]:
        """Read a table by path. Of several rows for one image, the last that has a label counts."""
        entries: dict[str, Entry] = {}
        for path, entry in zip(self.match(sheet.column("path")), sheet.entries(), strict=True):
            if path and (entry.label or path not in entries):
                entries[path] = entry
        return entries

    def _path(self, file: str) -> str:
        file = os.path.abspath(file)
        if (path := file.removeprefix(f"{self._folder}/")) == file:
            # Programs disagree on where `..` leads from a link.
            is_near = os.path.commonpath([file, self._folder]) != "/" and not self._has_links
            path = os.path.relpath(file, self._folder) if is_near else file
        return _as_text(valid_utf8(path))


def _as_text(path: str) -> str:
    """Keep a spreadsheet from running a file name as a formula, in a way that leaves it a valid path."""
    return path if path[0].isalnum() or path[0] in "./_" else f"./{path}"


def class_names(labels: Sequence[str | None], options: ReadOptions, source: object) -> list[str | None]:
    """Give the class that each label stands for in a study, or None if it stands for none."""
    ignored = set(map(label_text, options.ignore_labels or ()))
    text = pa.array([None if label in ignored else label for label in labels], pa.string())
    return list(
        read_labels(text, options.model_copy(update={"ignore_labels": None}), source, "cells").names.to_pylist()
    )


def with_entries(dataset: Dataset, labels: Sequence[str | None], picked: Mapping[int, str]) -> Dataset:
    """Give a dataset a new label for every row, and say of some rows how they were picked."""
    rows = dataset.rows
    how = [picked.get(row, earlier) for row, earlier in enumerate(rows["picked"].to_pylist())]
    for name, column in (("label", labels), ("picked", how)):
        rows = rows.set_column(rows.column_names.index(name), name, pa.array(column, pa.string()))
    return replace(dataset, rows=rows)


def picks_by_row(entries: Mapping[int, Entry], labelled: Collection[int]) -> dict[int, str]:
    """Say how a table's rows were picked. A row that was `labelled` before changes only if the table says so."""
    return {
        row: how
        for (row, entry), how in zip(entries.items(), how_picked(list(entries.values())), strict=True)
        if how and (row not in labelled or (entry.label and entry.picked))
    }


def with_extra_labels(dataset: Dataset, tables: Sequence[Path], options: ReadOptions) -> Dataset:
    """Lay the labels of these tables over the dataset's own. In `extra_labels`, a later table's label wins."""
    if not tables:
        return dataset
    refuse_other_targets(dataset)
    labels, picked, notes = dataset.rows["label"].to_pylist(), dict[int, str](), list(dataset.notes)
    named, unordered = {Path(table).resolve() for table in options.extra_labels or ()}, dict[int, tuple[Entry, Path]]()
    for table in tables:
        if not is_file(table):
            raise InputError(f"extra_labels names {table}, which is not a file")
        sheet, names = Sheet.read(table), RowPaths(dataset.rows, table.parent)
        entries = {names.rows[path]: entry for path, entry in names.entries(sheet).items()}
        given = {row: entry for row, entry in entries.items() if entry.label}
        picked |= picks_by_row(entries, {row for row in entries if labels[row]})
        for row, entry in given.items():
            if table.resolve() not in named:
                unordered[row] = _agreed(unordered.get(row), (entry, table), names.paths[row], options)
                labels[row] = unordered[row][0].label
            else:
                labels[row] = entry.label
        notes += [f"Labels taken from {table.name}: {len(given):,}.", *unmatched_note(sheet, names, table)]
    labels = class_names(labels, options, some([table.name for table in tables]))
    return replace(with_entries(dataset, labels, picked), notes=tuple(notes))


def _agreed(
    first: tuple[Entry, Path] | None, second: tuple[Entry, Path], image: str, options: ReadOptions
) -> tuple[Entry, Path]:
    """Choose between the answers of two tables that merely lie in one folder, such as a table and its backup.

    A label that was checked on the page wins. Nothing else tells which of two labels is the correction.
    """
    if not first:
        return second
    checked = [answer for answer in (first, second) if answer[0].status == "checked"]
    if len(checked) == 1:
        return checked[0]
    (one, table), (other, later) = first, second
    if one.label != other.label and len(set(class_names([one.label, other.label], options, later))) > 1:
        raise InputError(
            f"{image} is {one.label!r} in {table} and {other.label!r} in {later.name}; "
            "correct one of them or, if one is an old copy, move it out of the folder"
        )
    return second


def refuse_other_targets(dataset: Dataset) -> None:
    if dataset.target != "classes":
        raise InputError(f"labels can be added only where a row has one class, and this dataset has {dataset.target}")


def unmatched_note(sheet: Sheet, names: RowPaths, table: Path) -> tuple[str, ...]:
    """Account for the rows of a table that name nothing in the dataset, and refuse a table that has no others."""
    cells = sheet.column("path")
    strays = [cell for cell, path in zip(cells, names.match(cells), strict=True) if not path]
    if strays and len(strays) == len(cells):
        raise InputError(f"{table} is about other data: it names {some(strays, 2)[:200]}, and no row of this dataset")
    return counted(f"Rows of {table.name} that name nothing in the dataset, and are not used", strays)


def batch_tables(root: Path, options: ReadOptions) -> list[Path]:
    """Find the tables of `nbl suggest` and `nbl label` at the top of a folder, unless keys say how to read it."""
    if options.class_level or _has_table_keys(options):
        return []
    files = (file for file in sorted(root.glob("[!.]*.csv")) if not part_called(file.stem) and file.stem != "metadata")
    return [file for file in files if is_file(file) and is_batch_table(file)]


def open_folder_to_label(root: Path, options: ReadOptions, tables: Sequence[Path], classes: Collection[str]) -> Dataset:
    """Read a folder as it is without these tables. It need have no labels, and its subfolders need be no classes."""
    listing, own = Listing(root), {table.resolve() for table in tables}
    listing.others = [route for route in listing.others if root.joinpath(*route).resolve() not in own]
    folders = {label_text(name) or "" for route in listing.images for name in route[:-1]}
    has_pool_folder = any(map(means_unlabelled, folders))
    is_named = bool(classes) and not has_pool_folder
    are_other_names = is_named and not set(map(str.casefold, classes)) & set(map(str.casefold, folders))
    try:
        dataset = open_folder(root, options, listing)
    except InputError as error:
        # Neither a stray table nor odd subfolders matter where they cannot be what gives the labels.
        others = [root.joinpath(*route) for route in listing.others if route[-1].lower().endswith(TABLE_SUFFIXES)]
        may_have_labels = (len(folders) > 1 and not are_other_names) or any(map(_may_hold_labels, others))
        if not isinstance(error, NoLabels) and (may_have_labels or _has_table_keys(options) or not listing.images):
            raise
        ids, locators = scan_files(str(root.joinpath(*route)) for route in listing.images)
        rows = make_rows(ids, list(map(route_name, listing.images)), [None] * len(ids), "unlabelled", **locators)
        skipped = counted("Pictures in formats that cannot be read", list(map(route_name, listing.unsupported)))
        return Dataset(rows, read_files, notes=skipped + listing.notes)
    labels = set(dataset.rows["label"].drop_null().unique().to_pylist())
    if options.class_level or not labels or not labels <= folders:
        return dataset
    is_lone = len(labels) == 1 and not dataset.rows["label"].null_count
    if not (are_other_names or is_lone or _contradict(tables, dataset.rows, labels, has_pool_folder=has_pool_folder)):
        return dataset
    note = counted("Subfolders that are not taken for classes", sorted(labels))
    rows = pa.concat_tables(filter(None, [dataset.rows, dataset.validation_rows]))
    rows = rows.set_column(rows.column_names.index("test"), "test", pa.repeat(False, len(rows)))
    return with_entries(Dataset(rows, read_files, notes=note + listing.notes), [None] * len(rows), {})


def _has_table_keys(options: ReadOptions) -> bool:
    return any(getattr(options, key) is not None for key in TABLE_KEYS)


def _may_hold_labels(table: Path) -> bool:
    """Tell whether a table is a workbook, or starts with a word such as label or class."""
    with table.open("rb") as file:
        words = re.findall(r"\w\w+", file.read(_HEAD_BYTES).decode("ascii", errors="ignore"))
    return table.suffix.lower() == ".xlsx" or any(map(LABEL_NAME.match, words))


def _contradict(tables: Sequence[Path], rows: pa.Table, folders: set[str], *, has_pool_folder: bool) -> bool:
    """Tell whether the tables never give a folder's name as a label, where they would if the folders were classes.

    That is if they ask for the labels of images in these folders, or give several other classes to the images
    beside a single folder. Beside several folders that is ambiguous, and is refused.
    """

    def given_to(rows: pa.Table) -> set[str]:
        return {
            entry.label.casefold()
            for table in filter(Path.is_file, tables)
            for entry in RowPaths(rows, table.parent).entries(Sheet.read(table)).values()
            if entry.status != "checked"
        }

    names = set(map(str.casefold, folders))
    if inside := given_to(rows.filter(pc.field("label").is_valid())):
        return not inside & names
    loose = set() if has_pool_folder else given_to(rows) - {""}
    if len(loose) < 2 or loose & names:
        return False
    if len(folders) > 1:
        raise InputError(
            f"no label in {tables[-1]} is one of the subfolders {some(sorted(folders))}; if those are classes too, "
            "move the other images into one called unlabeled, and if not, give nbl run the table, "
            "and give nbl label or nbl suggest --classes"
        )
    return True
