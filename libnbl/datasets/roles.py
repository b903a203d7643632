"""The columns of a table that give each row its label, its part of the split and its group."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array
from libnbl.datasets.columns import ID_NAME, INDEX_NAME, is_text, usual_case
from libnbl.datasets.dataset import Dataset, Part, arrange_parts, counted, part_called, split_tags
from libnbl.datasets.labels import Labels, Origin, check_class_count, column_text, read_labels, same_numbers_alike
from libnbl.datasets.options import COLUMN_KEYS, ReadOptions
from libnbl.datasets.sequences import COLUMNS as SEQUENCE_COLUMNS
from libnbl.datasets.tags import TAG_LISTS, is_multi_hot, read_tags, tag_lists
from libnbl.errors import InputError, some, unknown_name
from libnbl.locations import Location

_SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum", "average", "mean")
_MOST_PART_SPELLINGS = 10
_ROWS_SAMPLED = 200_000


@dataclass(frozen=True)
class TableFile:
    """One file of a dataset. `part` is what its name says, and `label` is its label column or columns, if any."""

    path: Location
    part: Part
    count: int
    columns: Mapping[str, pa.ChunkedArray]
    label: str | tuple[str, ...] | None

    @property
    def label_columns(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    def text(self, name: str | None) -> pa.Array:
        """Return a column as text, or nulls if the file lacks it."""
        if (found := match_column(self.columns, name)) is None:
            return pa.nulls(self.count, pa.string())
        return column_text(self.columns[found], f"{self.path}, column {found}")


@dataclass(frozen=True)
class Roles:
    """The label, part and group of each row of all files, and how it was picked.

    A row whose part is None is left out. `columns` names the columns that these came from.
    """

    labels: pa.Array
    parts: Array
    groups: pa.Array
    picked: pa.Array
    columns: set[str]
    notes: tuple[str, ...]
    has_tags: bool

    def dataset(self, rows: pa.Table, parts: Array) -> Dataset:
        """Sort rows that have these labels into their parts, and say whether the labels are classes or tags."""
        dataset = arrange_parts(rows, parts)
        dataset = replace(dataset, notes=dataset.notes + self.notes)
        if not self.has_tags:
            return dataset
        labels = rows["label"].filter(parts.astype(bool)).drop_null().unique().to_pylist()
        if not (tags := sorted({tag for label in labels for tag in split_tags(label)})):
            raise InputError(f"no row has a tag in {some(sorted(self.columns))}")
        note = f"A row may have several labels. The tags that occur: {len(tags):,} ({some(tags, 20)})."
        return replace(dataset, target="tags", tags=tuple(tags), notes=(*dataset.notes, note))


def match_column(names: Collection[str], wanted: str | None) -> str | None:
    """Find the column with this name, or else the only one that has it in another letter case."""
    if wanted is None or wanted in names:
        return wanted
    alike = [name for name in names if name.lower() == wanted.lower()]
    return alike[0] if len(alike) == 1 else None


def find_label(names: Collection[str], wanted: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
    """Find the label column, or every one of several. Return None if any is missing."""
    if not isinstance(wanted, tuple):
        return match_column(names, wanted)
    found = tuple(column for name in wanted if (column := match_column(names, name)))
    return found if len(found) == len(wanted) else None


def unique_names(header: Iterable[str], source: object) -> list[str]:
    """Return the column names in their usual case, and refuse any that occurs twice."""
    names = list(map(usual_case, header))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source} has more than one column called {repeated[0]}")
    return names


def named_columns(options: ReadOptions, keys: Iterable[str] = COLUMN_KEYS) -> list[str]:
    """List the columns that these keys name."""
    values = [getattr(options, key) for key in keys]
    return [name for value in values for name in ([value] if isinstance(value, str) else value or ())]


def keys_by_column(names: Collection[str], options: ReadOptions, source: object) -> dict[str, str]:
    """Map each column that a key names to that key. A column that is missing, or named by two keys, is refused."""
    claimed: dict[str, str] = {}
    for key in (*COLUMN_KEYS, "image_column", "feature_columns"):
        for wanted in named_columns(options, [key]):
            if (name := match_column(names, wanted)) is None:
                raise InputError(f"{source}: {unknown_name(f'column in {key}', wanted, names)}")
            if claimed.setdefault(name, key) != key:
                raise InputError(f"{source}: both {claimed[name]} and {key} name the column {name}; keep one")
    return claimed


def missing_label(path: Location, names: Iterable[str], options: ReadOptions) -> InputError:
    return InputError(
        f"{path} needs a column called {some(named_columns(options, ['label_column'])) or 'label'}; "
        f"it has {some(list(filter(None, names)), 10)}, and --set label_column=NAME chooses another"
    )


def read_roles(
    files: Sequence[TableFile], claimed: Collection[str], options: ReadOptions, origin: Origin = "cells"
) -> Roles:
    """Read labels, parts and groups. Training files come first, and nothing is guessed about `claimed` columns."""
    first = files[0]
    label_columns = {name for file in files for name in file.label_columns}
    free = [name for name in first.columns if name not in claimed and name not in label_columns]
    has_split = "split" not in claimed and any("split" in file.columns for file in files)
    split = options.split_column or ("split" if has_split else None)

    cells = _label_cells(files, options)
    parts, notes = _parts(files, cells, split)
    is_labelled = np.isin(parts, ("train", "validation", "test"))
    labels, has_tags = _read_cells(pc.if_else(is_labelled, pa.concat_arrays(cells), None), first, options, origin)
    if origin == "cells" and not options.literal_labels:
        _refuse_summary_rows(files, labels.names, labels.is_ignored)
    parts[labels.is_ignored] = None
    notes += labels.notes + (() if split else _split_hint(first, free))

    group = options.group_column or ("group" if "group" in free else None)
    for file in files if options.group_column else ():
        if file.part != "unlabelled" and not match_column(file.columns, options.group_column or ""):
            raise InputError(f"{file.path} has no group column {group!r}")
    if not group and not set(SEQUENCE_COLUMNS) <= set(free):
        is_training = parts[: sum(file.count for file in files if file.part == "train")] == "train"
        if group := _repeating_id([file for file in files if file.part == "train"], free, labels.names, is_training):
            notes += (
                f"The id column {group!r} repeats, so it is taken for the group. "
                "To say otherwise, list it in ignore_columns, or name another group_column.",
            )
    groups = same_numbers_alike(pa.concat_arrays([file.text(group) for file in files]))
    picker = None if "picked" in claimed else "picked"
    picked = pa.concat_arrays([_picked(file, picker) for file in files])
    used = {found for file in files for name in (split, group, picker) if (found := match_column(file.columns, name))}
    return Roles(labels.names, parts, groups, picked, used | label_columns, notes, has_tags)


def _label_cells(files: Sequence[TableFile], options: ReadOptions) -> list[pa.Array]:
    """Return each file's labels: as lists if they are tags or 0/1 columns, and else as text."""
    first = files[0]
    column = first.columns[name := first.label_columns[0]]
    if options.asks_for_tags or isinstance(first.label, tuple) or is_multi_hot(column):
        return [
            tag_lists({name: file.columns[name] for name in file.label_columns}, options.tag_separator, file.path)
            if file.label
            else pa.nulls(file.count, TAG_LISTS)
            for file in files
        ]
    # A column of millions of ids is refused on its first rows, before it is all turned into text.
    sample = column_text(column[:_ROWS_SAMPLED], f"{first.path}, column {name}")
    check_class_count(len(sample.unique()), f"{first.path}, column {name},", spellings=2)
    return [file.text(next(iter(file.label_columns), None)) for file in files]


def _read_cells(cells: pa.Array, first: TableFile, options: ReadOptions, origin: Origin) -> tuple[Labels, bool]:
    """Read labels, and tell whether they are tags. Unasked, 0/1 columns are tags only if a row has several 1s."""
    source = f"{first.path}, column {some(first.label_columns)},"
    if cells.type != TAG_LISTS:
        return read_labels(cells, options, source, origin), False
    labels = read_tags(cells, options, source, "declared" if len(first.label_columns) > 1 else origin)
    if options.asks_for_tags or (pc.max(pc.list_value_length(cells)).as_py() or 0) > 1:
        if (empty := cells[: first.count].null_count) and not pc.any(pc.equal(labels.names, "")).as_py():
            note = (
                f"Rows whose tags are empty, read as not yet labelled: {empty:,}. So every labelled row has a tag. "
                "If empty means no tag, write [] or zeros there, or the head will not learn what such rows are like."
            )
            labels = Labels(labels.names, labels.is_ignored, (note, *labels.notes))
        return labels, True
    is_blank = pc.equal(labels.names, "")
    blank = [f"data row {row + 1}" for row in pc.indices_nonzero(is_blank).to_pylist()]
    notes = counted("Rows with no 1, read as unlabelled", blank, "A list in label_column reads the columns as tags.")
    return Labels(pc.if_else(is_blank, None, labels.names), labels.is_ignored, labels.notes + notes), False


def _picked(file: TableFile, column: str | None) -> pa.Array:
    """Read whether each row was picked for labelling at random, or by a model."""
    picked = pc.utf8_lower(file.text(column).fill_null("random"))
    if (row := pc.index(pc.is_in(picked, pa.array(["random", "model"])), False).as_py()) >= 0:
        raise InputError(
            f"{file.path}: data row {row + 1} has {file.text(column)[row].as_py()[:80]!r} in the column picked; "
            "write random or model there, or list the column in ignore_columns"
        )
    return picked


def _parts(files: Sequence[TableFile], labels: Sequence[pa.Array], split: str | None) -> tuple[Array, tuple[str, ...]]:
    """Give each row the part that its split column says, or else its file's."""
    by_file, left_out = [], Counter[str]()
    for file, text in zip(files, labels, strict=True):
        parts = np.full(file.count, file.part, object)
        if split and file.part != "unlabelled" and match_column(file.columns, split):
            values = file.text(split)
            if file.part == "train":
                is_blank = values.is_null().to_numpy(zero_copy_only=False)
                if len(rows := np.flatnonzero(is_blank & text.is_valid().to_numpy(zero_copy_only=False))):
                    raise InputError(
                        f"{file.path}: data row {rows[0] + 1} has a label but nothing in the column {split}; "
                        "write train, val or test there, or list the column in ignore_columns"
                    )
            encoded = values.fill_null(file.part).dictionary_encode()
            names, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
            said = list(map(part_called, names))
            if file.part != "train" and "train" in said:
                raise InputError(
                    f"{file.path} is the {file.part} part, but its column {split} says train; "
                    "mend one of them, or list the column in ignore_columns"
                )
            parts = np.array(said, object)[codes]
            left_out.update(
                {name: n for name, part, n in zip(names, said, np.bincount(codes), strict=True) if not part}
            )
        by_file.append(parts)
    parts = np.concatenate(by_file)
    if not (parts == "train").any():
        values = sorted(files[0].text(split).drop_null().unique().to_pylist())
        raise InputError(
            f"{files[0].path}: the column {split} must say train, val or test, with train in some rows, "
            f"not {some(values)}; if it is no split, list it in ignore_columns"
        )
    unused = [f"{name!r} with {count:,} rows" for name, count in sorted(left_out.items())]
    return parts, counted(f"Values of the column {split} that are not train, val or test, and are left out", unused)


def _split_hint(file: TableFile, free: Iterable[str]) -> tuple[str, ...]:
    for name in free:
        if is_text(file.columns[name]) and len(values := file.columns[name].unique()) <= _MOST_PART_SPELLINGS:
            said = {part_called(str(value)) for value in values.to_pylist()}
            if "train" in said and said & {"test", "validation"}:
                return (f"The column {name!r} looks like a split, and is not used; --set split_column={name} uses it.",)
    return ()


def _repeating_id(files: Sequence[TableFile], free: Iterable[str], labels: pa.Array, is_training: Array) -> str | None:
    """Find the id column that training rows share. Of nested ones, such as patient and visit, take the outer."""
    ids = {
        name: pa.concat_arrays([file.text(name) for file in files]).filter(is_training)
        for name in free
        if ID_NAME.fullmatch(name)
        and not INDEX_NAME.fullmatch(name)
        and not pa.types.is_nested(files[0].columns[name].type)
    }
    labels = labels[: len(is_training)].filter(is_training)
    # An id that the label fixes, such as class_id, names the class and not a group.
    repeating = [
        name
        for name, values in ids.items()
        if any(pc.count_distinct(text := file.text(name)).as_py() < pc.count(text).as_py() for file in files)
        and pc.count_distinct(values).as_py() < pc.count(values).as_py()
        and not _determines(labels, values)
    ]
    outer = [name for name in repeating if all(_determines(ids[other], ids[name]) for other in repeating)]
    if repeating and not outer:
        raise InputError(
            f"{files[0].path}: the id columns {some(repeating)} all repeat; "
            "name the one whose rows belong together in group_column, or list them in ignore_columns"
        )
    return min(outer, default=None)


def _determines(keys: pa.Array, values: pa.Array) -> bool:
    """Tell whether rows with the same key always have the same value. Rows that lack either are passed over."""
    pairs = pa.table({"key": keys, "value": values}).drop_null().group_by(["key", "value"]).aggregate([])
    return len(pairs) == len(pairs["key"].unique())


def _refuse_summary_rows(files: Sequence[TableFile], labels: pa.Array, is_ignored: Array) -> None:
    """Refuse the one row of a spreadsheet that is called Total or Average, unless its label is a class."""
    starts = np.cumsum([0, *(file.count for file in files)])
    by_file = [labels[start : start + file.count] for start, file in zip(starts, files, strict=False)]
    for start, file, own in zip(starts, files, by_file, strict=False):
        for column in filter(is_text, file.columns.values()) if file.path.suffix.lower() in (".csv", ".tsv") else ():
            words = pc.utf8_lower(pc.utf8_trim(column, " :"))
            rows = np.flatnonzero(pc.is_in(words, pa.array(_SUMMARIES)).to_numpy())
            for row in rows if len(rows) <= len(_SUMMARIES) else ():
                is_class = any((pc.sum(pc.equal(other, own[row])).as_py() or 0) > 1 for other in by_file)
                is_alone = pc.sum(pc.equal(words, words[row])).as_py() == 1
                if is_alone and not is_class and not is_ignored[start + row]:
                    raise InputError(
                        f"{file.path}: data row {row + 1} is called {column[row].as_py()!r}, which looks like a "
                        "summary; delete it or, if it is data, pass --set literal_labels=true"
                    )
