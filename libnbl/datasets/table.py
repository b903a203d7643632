"""`table:FILE`: a label table, which lists image files and their labels."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.datasets.columns import is_text
from libnbl.datasets.dataset import TAG_JOINER, Dataset, Part, counted, make_rows, part_named_in, split_tags
from libnbl.datasets.image_files import read_files, scan_files
from libnbl.datasets.image_search import ImageSearch, direct_path, one_file_each
from libnbl.datasets.label_columns import (
    ROBOFLOW_TABLE,
    choose_image_column,
    guess_label,
    is_usual_name,
    refuse_feature_table,
)
from libnbl.datasets.labels import column_text, same_numbers_alike
from libnbl.datasets.listing import IMAGE_SUFFIXES, valid_utf8
from libnbl.datasets.options import COLUMN_KEYS, LABEL_KEYS, ReadOptions, refuse_other_keys
from libnbl.datasets.picks import STATUS, Entry, how_picked
from libnbl.datasets.roles import Roles, TableFile, find_label, keys_by_column, match_column, named_columns, read_roles
from libnbl.datasets.table_files import columns_of, read_table
from libnbl.errors import InputError, some
from libnbl.files import expand_home
from libnbl.locations import is_dir

TABLE_KEYS = (*COLUMN_KEYS, "image_column", "images")
# The quote that keeps a spreadsheet from running a cell as a formula, or from reading it as a number.
QUOTED = r"^'(\s*[-=+@]|[\t\r]|\d+$)"
_MOST_CONFLICTS, _MOST_ROWS_NAMED = 10, 20

# A row's file, label, part, group, and how it was picked.
_Row = tuple[Any, ...]


@dataclass(frozen=True)
class LabelTable(TableFile):
    """A table with the image that each row names, or None if it is missing. `folder` is where they were sought."""

    image_column: str
    folder: str
    files: list[str | None]


def open_table(path: Path, options: ReadOptions) -> Dataset:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the table in it, or the folder without table:")
    search = ImageSearch()
    return as_dataset(read_label_tables({path: "train"}, options, search), path.parent, options, search)


def read_label_tables(parts: Mapping[Path, Part], options: ReadOptions, search: ImageSearch) -> list[LabelTable]:
    """Read each part's table, the training part's first, and find its images."""
    tables: list[LabelTable] = []
    for path in sorted(parts, key=lambda path: parts[path] != "train"):
        tables.append(_read(path, parts[path], options, search, tables[0] if tables else None))
    return tables


def as_dataset(tables: Sequence[LabelTable], root: Path, options: ReadOptions, search: ImageSearch) -> Dataset:
    """Read the labels, add the unlisted images as the pool, and digest the files. Rows are named from `root`."""
    first = tables[0]
    refuse_other_keys(options, (*LABEL_KEYS, *TABLE_KEYS), first.path, "a label table")
    claimed = {*keys_by_column(first.columns, options, first.path), first.image_column, *first.label_columns}
    roles = read_roles(tables, claimed, options)
    if "picked" in map(str.lower, roles.columns) and len(tables) == 1:
        roles = _with_picks(roles, first)
    files = [file for table in tables for file in table.files]
    rows, repeats = _one_row_per_image(files, roles, first.path)

    listed, pool = set(filter(None, files)), set[str]()
    for table in tables:
        own = set(filter(None, table.files)) if tables[1:] else listed
        pool |= set(search.under(table.folder)) if options.images else search.pool(own, table.folder)
    pool -= listed
    rows += [(file, None, "unlabelled", None, "random") for file in sorted(pool)]
    top = first.folder if options.images else os.path.abspath(root)  # noqa: PTH100 (Links stay as they are written.)

    def name(file: str) -> str:
        return valid_utf8(file.removeprefix(f"{top}/"))

    paths, labels, parts, groups, picked = ([row[place] for row in rows] for place in range(5))
    ids, locators = scan_files(paths)
    table_of_rows = make_rows(ids, list(map(name, paths)), labels, "train", groups, picked, **locators)
    dataset = roles.dataset(table_of_rows, np.array(parts, object))
    missing = [
        cell or f"data row {row + 1}"
        for table in tables
        if not all(table.files)
        for row, cell in enumerate(table.text(table.image_column).to_pylist())
        if not table.files[row]
    ]
    unused = [repr(column) for column in first.columns if column and column not in {*roles.columns, first.image_column}]
    sources = some([valid_utf8(os.path.relpath(str(table.path), root)) for table in tables])
    notes = (
        f"In {sources}, the column {first.image_column!r} names the images, "
        f"and the labels are in {some(list(map(repr, first.label_columns)))}.",
        *counted("Rows that name no image that can be found, and are not used", missing, most=_MOST_ROWS_NAMED),
        *counted("Images in several rows, which are merged unless they disagree", list(map(name, repeats))),
        *counted("Images with no row, read as unlabelled", list(map(name, sorted(pool)))),
        *counted(
            "Images with no row that lie apart from those listed or look like masks, and are not used",
            list(map(name, sorted(search.seen() - listed - pool))),
            "--set images=FOLDER uses all in a folder.",
        ),
        *dataset.notes,
        *counted("Columns that are not used", unused, most=20),
    )
    return replace(dataset, read_images=read_files, notes=notes)


def _with_picks(roles: Roles, table: LabelTable) -> Roles:
    """Say how each row was picked, where the table shows more than its column `picked` says."""
    status, picked = (pc.utf8_lower(table.text(name).fill_null("")).to_pylist() for name in (STATUS, "picked"))
    found = how_picked(list(map(Entry, roles.labels.fill_null("").to_pylist(), status, picked)))
    # A given test part is the user's own sample of new data.
    rows = zip(found, roles.picked.to_pylist(), roles.parts, strict=True)
    how = [new if new and part == "train" else written for new, written, part in rows]
    return replace(roles, picked=pa.array(how, pa.string()), columns={*roles.columns, STATUS})


def _read(path: Path, part: Part, options: ReadOptions, search: ImageSearch, first: LabelTable | None) -> LabelTable:
    named = {name.lower() for name in named_columns(options, (*COLUMN_KEYS, "image_column"))}
    table = read_table(path, lambda name: name.lower() in named or is_usual_name(name), lambda _: True)
    columns = {
        name: pc.replace_substring_regex(column, QUOTED, r"\1") if is_text(column) else column
        for name, column in columns_of(table).items()
    }
    folder, only_there = _images_folder(path, options), options.images is not None
    own_part = part_named_in(path.stem)
    if first:
        claimed = {column: "" for name in named_columns(options) if (column := match_column(columns, name))}
        image = match_column(columns, first.image_column)
    else:
        claimed, image = keys_by_column(columns, options, path), match_column(columns, options.image_column)
    if image is None:
        free = {name: column for name, column in columns.items() if name not in claimed and name != "label"}
        # The group may be the image itself, but only if no other column names it.
        free = free or {name: column for name, column in columns.items() if claimed.get(name) == "group_column"}
        image = _image_column(path, free, folder, own_part, only_there, search)

    cells = _file_names(columns[image], f"{path}, column {image}").dictionary_encode()
    names = cells.dictionary.to_pylist()
    candidates = search.match(names, folder, own_part, only_there=only_there)
    if not options.image_column and 4 * sum(len(files) == 1 for files in candidates) < len(cells):
        refuse_feature_table(path, columns, has_images=False)  # Its ids may be the stems of some images by chance.
    found = one_file_each(names, candidates, path)
    if not any(found) and not first:
        raise _no_images(path, folder, search, f"its column {image} has {some(names, 3)[:200]}")
    has_no_header = image.lower().endswith(IMAGE_SUFFIXES) or (
        not is_usual_name(image) and search.match([image, *names[:2]], folder, own_part, only_there=only_there)[0]
    )
    if has_no_header:
        raise InputError(f"{path} starts with the image {image}; add a header row above it, such as image,label")

    label = find_label(columns, options.label_column or (first.label if first else None))
    # Roboflow gives each part the columns of only the classes that it has.
    if not options.label_column and (first is None or path.name == ROBOFLOW_TABLE):
        label = guess_label(path, columns, {*claimed, image})
    files = [None if code is None else found[code] for code in cells.indices.to_pylist()]
    if label is None and part == "validation":
        raise InputError(f"{path} lacks the training table's label column")
    return LabelTable(path, part if label else "unlabelled", len(table), columns, label, image, folder, files)


def _file_names(column: pa.ChunkedArray, source: object) -> pa.Array:
    """Trim the cells, and write 3.0 as 3, since pandas saves whole numbers that way once their column has a gap."""
    text = pc.utf8_trim_whitespace(column).combine_chunks() if is_text(column) else column_text(column, source)
    text = pc.if_else(pc.equal(text, ""), None, text)
    return same_numbers_alike(text) if pc.any(pc.ends_with(text, ".0")).as_py() else text


def _images_folder(path: Path, options: ReadOptions) -> str:
    folder = path.parent / expand_home(options.images or "")
    if not is_dir(folder):
        raise InputError(f"images names {options.images}, which is not a folder")
    return os.path.abspath(folder)  # noqa: PTH100 (Links stay as they are written.)


def _image_column(
    path: Path,
    columns: Mapping[str, pa.ChunkedArray],
    folder: str,
    part: Part | None,
    only_there: bool,
    search: ImageSearch,
) -> str:
    """Look for a column of paths first, since that needs no search of the folder."""

    def share_of_paths(cells: list[str]) -> float:
        return float(np.mean([bool(direct_path(cell.strip(), folder, only_there=only_there)) for cell in cells]))

    def share_of_names(cells: list[str]) -> float:
        cells = _file_names(pa.chunked_array([cells]), path).drop_null().to_pylist()
        return sum(map(bool, search.match(cells, folder, part, only_there=only_there))) / max(1, len(cells))

    refuse_feature_table(path, columns, has_images=True)
    for share_found in (share_of_paths, share_of_names):
        if (name := choose_image_column(path, columns, share_found)) is not None:
            return name
    refuse_feature_table(path, columns, has_images=False)
    raise _no_images(path, folder, search, f"its columns are {some(list(filter(None, columns)), 10) or 'too few'}")


def _no_images(path: Path, folder: str, search: ImageSearch, detail: str) -> InputError:
    if search.unsupported and not search.under(folder):
        return InputError(f"{path}: {search.unsupported[0]} and its like cannot be read; convert them to PNG or TIFF")
    return InputError(
        f"{path} names no image in {folder}: {detail}. For a label table, set images to their folder, "
        f"or image_column to their column; for a table of features, use features:{path}"
    )


def _one_row_per_image(files: Sequence[str | None], roles: Roles, source: object) -> tuple[list[_Row], list[str]]:
    """Merge the rows that name one file, and also return those files.

    Tags add up. Rows that differ in class, part or group all stay, and are then treated as copies of one image.
    """
    columns = (roles.labels.to_pylist(), roles.parts.tolist(), roles.groups.to_pylist(), roles.picked.to_pylist())
    rows: list[_Row] = [row for row in zip(files, *columns, strict=True) if row[0] and row[2]]
    if not rows:
        raise InputError(f"{source}: every row that has an image is left out, by its label or its split")
    uses = Counter(row[0] for row in rows)
    labels: dict[str, set[str]] = {file: set() for file, count in uses.items() if count > 1}
    for file, label, *_ in rows if labels else ():
        if file in labels and label is not None:
            labels[file].add(label)
    conflicts = [file for file, given in labels.items() if len(given) > 1 and not roles.has_tags]
    if len(conflicts) > max(_MOST_CONFLICTS, len(uses) / 5):
        raise InputError(
            f"{source} gives {len(conflicts):,} images several labels, such as {valid_utf8(conflicts[0])}; "
            "keep one row for each image or, if these are tags, pass --set 'tag_separator=;'"
        )
    merged: dict[object, _Row] = {}
    for file, label, part, group, picked in rows if labels else ():
        if labels.get(file) and roles.has_tags and label is not None:
            label = TAG_JOINER.join(sorted({tag for each in labels[file] for tag in split_tags(each)}))
        if label is not None or not labels.get(file):
            merged.setdefault((file, label, part, group), (file, label, part, group, picked))
    return list(merged.values()) or rows, list(labels)
