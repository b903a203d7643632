"""The label tables in a folder, and whether they or its subfolders give the classes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from libnbl.datasets.dataset import Dataset, Part, one_per_part, part_called, part_named_in
from libnbl.datasets.image_search import ImageSearch
from libnbl.datasets.label_columns import LABEL_NAME, ROBOFLOW_TABLE
from libnbl.datasets.listing import TABLE_SUFFIXES, Listing, Route, route_name
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.sheet import is_prediction_table
from libnbl.datasets.table import TABLE_KEYS, LabelTable, as_dataset, read_label_tables
from libnbl.errors import InputError, NoLabels, some

_STANDARD_STEMS = ("metadata", "_classes")
_NO_CLASS = re.compile(r"((train|val|valid|test)[ _.-]?)?(images?|imgs?|jpe?gs?|pngs?|masks?|thumbnails)", re.I)
_MOST_TABLES_TRIED = 10


def open_tables_in(listing: Listing, classes: Mapping[Route, str | None], options: ReadOptions) -> Dataset | None:
    """Read a folder by its label tables, or return None if it has none that count.

    `classes` is what the subfolders say of each image. Where they look like classes, only a standard table that
    labels most images overrides them, or one that the study's keys ask for.
    """
    routes = [route for route in listing.others if route[-1].lower().endswith(TABLE_SUFFIXES)]
    names = set(filter(None, classes.values()))
    has_classes = len(names) > 1 and not all(map(_NO_CLASS.fullmatch, names))
    is_asked = any(getattr(options, key) is not None for key in TABLE_KEYS)
    if not routes or options.class_level:
        return None
    search, root = ImageSearch(listing), listing.root
    depth = min(map(len, routes))
    if has_classes and not is_asked:
        with suppress(InputError):
            tables = read_label_tables(_standard_tables(routes, root), options, search)
            has_classes = not (tables and _overrides_folders(tables, root, len(classes)))
        return None if has_classes else as_dataset(tables, root, options, search)
    if parts := _standard_tables(routes, root):
        return as_dataset(read_label_tables(parts, options, search), root, options, search)

    others = [route for route in routes if len(route) == depth and "submission" not in route[-1].lower()]
    # A classifier's own answers would be learnt as labels, and would make its error look tiny.
    csv_files = (
        [] if is_asked else [route for route in others[:_MOST_TABLES_TRIED] if route[-1].lower().endswith(".csv")]
    )
    predicted = [route for route in csv_files if is_prediction_table(root.joinpath(*route))]
    if not (others := [route for route in others if route not in predicted]) and predicted:
        raise NoLabels(
            f"{root} has no labels but the predictions in {route_name(predicted[0])}, "
            "which count only if you give that file as the dataset"
        )
    usable, errors = [], []
    for route in others[:_MOST_TABLES_TRIED]:
        try:
            usable.append(read_label_tables({root.joinpath(*route): "train"}, options, search))
        except InputError as error:
            errors.append(error)
    if len(usable) == 1 and len(others) <= _MOST_TABLES_TRIED:
        return as_dataset(usable[0], root, options, search)
    if len(others) > 1 and (usable or not has_classes):
        tried = list(map(route_name, others))
        raise InputError(f"{root} has the tables {some(tried)}; give the path of the one that labels its images")
    if errors and not has_classes:
        raise errors[0]
    return None


def _standard_tables(routes: list[Route], root: Path) -> dict[Path, Part]:
    """Find `train.csv` with its siblings, or `metadata.*` or `_classes.csv`, once or in the folder of each part."""
    found: dict[int, dict[str, Part]] = {}
    for route in routes:
        stem, folder = route[-1].rpartition(".")[0].lower(), route[:-1]
        in_part = part_named_in(folder[-1]) if folder and stem in _STANDARD_STEMS else None
        part = in_part or ("train" if stem in _STANDARD_STEMS else part_called(stem))
        if part:  # Tables are grouped by how deep their dataset's root lies, and the shallowest are used.
            found.setdefault(2 * len(folder) - bool(in_part), {})["/".join(route)] = part
    named = next((found[depth] for depth in sorted(found) if "train" in found[depth].values()), {})
    if any(part_called(Path(name).stem) == "train" for name in named):
        named = {name: part for name, part in named.items() if part_called(Path(name).stem)}
    return {root / name: part for name, part in one_per_part(named, root).items()}


def _overrides_folders(tables: list[LabelTable], root: Path, image_count: int) -> bool:
    """Tell a table of labels from one of captions or credits, and from an old list of a few of the images."""
    first = tables[0]
    is_label = first.path.name == ROBOFLOW_TABLE or any(map(LABEL_NAME.fullmatch, first.label_columns))
    files = {file for table in tables for file in table.files if file}
    # Several labels within one subfolder, as in Kaggle's train.csv, show that the subfolders are no classes.
    folders = {file.rpartition("/")[0] for file in first.files if file}
    labels = first.columns[first.label_columns[0]]
    is_mixed = len(folders) == 1 and len(set(map(str, labels.to_pylist()))) > 1
    is_kaggle = is_mixed and part_called(first.path.stem) == "train" and first.path.parent == root
    return is_kaggle or (is_label and 2 * len(files) > image_count)
