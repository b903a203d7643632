"""Which columns of a label table name the images and give the labels, and whether it is a label table at all."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.datasets.columns import ID_NAME, INDEX_NAME, RESERVED, is_text
from libnbl.datasets.listing import IMAGE_SUFFIXES
from libnbl.datasets.matrix import Matrix
from libnbl.datasets.tags import flags_in
from libnbl.errors import InputError, some

ROBOFLOW_TABLE = "_classes.csv"
LABEL_NAME = re.compile(r"(label|class|category|target|choice|tag)(s|es|[ _.-]?name)?|categories|y", re.IGNORECASE)
_FILE_COLUMN = re.compile(r"(image|img|photo|picture|file)[ _.-]?(name|path|file)?|path|fname", re.IGNORECASE)
# What Label Studio and libnbl write beside a label.
_BOOKKEEPING = ("annotator", "created_at", "updated_at", "lead_time", "confidence", "accepted", "unfamiliar", "suspect")
# How the numeric columns of `nbl predict` begin.
_PREDICTED = ("confidence_", "probability_")
_CELLS_SAMPLED = 50
# A label table may have a score or two, and some flags, sizes or counts.
_MOST_FRACTIONAL_COLUMNS, _MOST_COLUMNS = 2, 16
_MOST_NAMES_COMPARED, _MOST_FOLDERS_SEARCHED = 100_000, 100


def is_usual_name(name: str) -> bool:
    """Tell whether a cell is called as the columns of label tables usually are, which marks its line as the header."""
    # An empty cell, `No` and `y` also occur in titles and among labels.
    patterns = (LABEL_NAME, _FILE_COLUMN, ID_NAME)
    return len(name) > 1 and not INDEX_NAME.fullmatch(name) and any(pattern.fullmatch(name) for pattern in patterns)


def sample_cells(column: pa.ChunkedArray) -> list[str]:
    """Take a few different cells, spread over the column."""
    cells = column.drop_null().unique()
    return list(map(str, cells.take(np.arange(0, len(cells), max(1, len(cells) // _CELLS_SAMPLED))).to_pylist()))


def refuse_feature_table(file: Path, columns: Mapping[str, pa.ChunkedArray], *, has_images: bool) -> None:
    """Refuse a table with too many columns of fractions. It may have more of them if it names images."""
    others = (column for name, column in columns.items() if not name.startswith(_PREDICTED))
    heads = (column[:_CELLS_SAMPLED].cast(pa.string()) for column in others if _is_flat(column))
    fraction = r"^[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?$"
    count = sum(bool(pc.any(pc.match_substring_regex(head, fraction)).as_py()) for head in heads)
    if count > (_MOST_COLUMNS if has_images else _MOST_FRACTIONAL_COLUMNS):
        raise InputError(
            f"{file} looks like a table of features, so name it as features:{file}; "
            "if it lists images and their labels, set image_column"
        )


def choose_image_column(
    file: Path, columns: Mapping[str, pa.ChunkedArray], share_found: Callable[[list[str]], float]
) -> str | None:
    """Choose the column that names the most images. `share_found` gives the share of some cells that name one."""
    scores = {
        name: share_found(cells) * pc.count_distinct(column).as_py()
        for name, column in columns.items()
        if _is_flat(column) and (cells := sample_cells(column))
    }
    best = max(scores.values(), default=0)
    names = [name for name, score in scores.items() if 2 * score > best]
    preferences: list[Callable[[str], object]] = [
        lambda name: "mask" not in name.lower(),
        lambda name: sample_cells(columns[name])[0].lower().endswith(IMAGE_SUFFIXES),
        _FILE_COLUMN.match,
        lambda name: not INDEX_NAME.fullmatch(name),
        lambda name: name.lower() == "id",
    ]
    for is_preferred in preferences:
        names = list(filter(is_preferred, names)) or names
    if len(names) > 1:
        raise InputError(f"{file}: the columns {some(names)} all name images; choose one with --set image_column=NAME")
    return names[0] if names else None


def guess_label(file: Path, columns: Mapping[str, pa.ChunkedArray], taken: Collection[str]) -> str | tuple[str, ...]:
    """Choose the label column, or a 0/1 column for each class, among those not `taken`."""
    free = [name for name in columns if name not in taken and not INDEX_NAME.fullmatch(name)]
    if file.name == ROBOFLOW_TABLE and (classes := [name for name in free if name != "picked"]):
        return tuple(classes)
    if "label" in free:
        return "label"
    free = [name for name in free if name not in RESERVED and name.lower() not in _BOOKKEEPING]
    filled = [name for name in free if columns[name].null_count < len(columns[name])]
    # An id such as patient_id is no label unless the user says so, but class_id is one.
    candidates = [name for name in filled if not ID_NAME.fullmatch(name)] or list(filter(LABEL_NAME.match, filled))
    flags = {name: values for name in candidates if not ((values := flags_in(columns[name])) < 0).any()}
    if len(flags) == len(candidates) > 1:
        # Unrelated yes-or-no columns are tags only if the user says so, or the header is Roboflow's.
        if "filename" in map(str.lower, columns) or np.nansum(list(flags.values()), axis=0).max() == 1:
            return tuple(flags)
    elif len(called_so := list(filter(LABEL_NAME.fullmatch, candidates)) or candidates) == 1:
        return called_so[0]
    if not (candidates := candidates or filled):
        raise InputError(f"{file} has no column of labels; add one called label")
    as_tags = f", or take tags with --set 'label_column={','.join(list(flags)[:20])}'" if len(flags) > 1 else ""
    raise InputError(
        f"{file}: the labels may be in {some(candidates, 20)}; choose one with --set label_column=NAME{as_tags}"
    )


def _is_flat(column: pa.ChunkedArray) -> bool:
    return bool(is_text(column) or pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def refuse_label_table(file: Path, columns: Mapping[str, pa.ChunkedArray], features: Matrix) -> None:
    """Refuse a table that names images, unless its numeric columns, `features`, are enough to describe them."""
    if features.shape[1] > _MOST_COLUMNS:
        return
    if sum((np.nan_to_num(column) % 1 != 0).any() for column in features.columns()) > _MOST_FRACTIONAL_COLUMNS:
        return
    if (name := _image_column(file, columns)) is not None:
        raise InputError(
            f"{file} is a label table and not a table of features: its column {name!r} names images. "
            "Name it as table:PATH or, if it does hold features, set feature_columns"
        )


def _image_column(file: Path, columns: Mapping[str, pa.ChunkedArray]) -> str | None:
    """Find a column that is called like one of files, ends in image suffixes, or names the images beside `file`."""
    beside: set[str] | None = None
    for name, column in columns.items():
        if not (is_text(column) or ID_NAME.fullmatch(name)) or pa.types.is_nested(column.type):
            continue
        cells = {str(cell).strip().lower() for cell in column[:_MOST_NAMES_COMPARED].drop_null().to_pylist()}
        is_called_so = is_text(column) and _FILE_COLUMN.fullmatch(name)
        if is_called_so or 2 * sum(cell.endswith(IMAGE_SUFFIXES) for cell in cells) > len(cells):
            return name
        if name and ID_NAME.fullmatch(name):
            beside = _image_stems(file.parent) if beside is None else beside
            if beside and 2 * len(cells & beside) > max(len(beside), len(cells) / 10):
                return name
    return None


def _image_stems(folder: Path) -> set[str]:
    stems: set[str] = set()
    for inner in [folder, *islice(folder.glob("*/"), _MOST_FOLDERS_SEARCHED)]:
        with suppress(OSError):
            files = islice(inner.iterdir(), _MOST_NAMES_COMPARED)
            stems.update(file.stem.lower() for file in files if file.suffix.lower() in IMAGE_SUFFIXES)
    return stems
