"""`features:PATH`: ready features in a table or an array file, as one file or `train.*` and `test.*`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from libnbl.datasets.array_files import ARRAY_FORMATS
from libnbl.datasets.columns import are_serial_numbers, is_text, label_recodings, name_order
from libnbl.datasets.dataset import (
    Dataset,
    Part,
    check_row_count,
    counted,
    make_rows,
    map_rows,
    part_called,
    ranks,
    row_names,
)
from libnbl.datasets.feature_files import (
    SUFFIXES,
    FeatureFile,
    RawFile,
    finite_blocks,
    guess_features,
    read_raw,
    tables_beside,
    take_features,
)
from libnbl.datasets.label_columns import refuse_label_table
from libnbl.datasets.listing import is_hidden, valid_utf8
from libnbl.datasets.matrix import Matrix, Rearranged, Stacked
from libnbl.datasets.options import COLUMN_KEYS, LABEL_KEYS, ReadOptions, refuse_other_keys
from libnbl.datasets.roles import Roles, TableFile, find_label, keys_by_column, missing_label, named_columns, read_roles
from libnbl.datasets.sequences import COLUMNS as SEQUENCE_COLUMNS
from libnbl.datasets.sequences import as_tokens, sequences_in
from libnbl.datasets.table_files import explained
from libnbl.errors import InputError, some
from libnbl.hashing import digest_bytes, digest_values

_PART_ORDER: tuple[Part, ...] = ("train", "unlabelled", "test", "validation")
_OVERRIDE = "feature_columns says which are."


def open_features(path: Path, options: ReadOptions) -> Dataset:
    refuse_other_keys(options, (*LABEL_KEYS, *COLUMN_KEYS, "feature_columns"), path, "a table of features")
    parts, file_notes = _find_parts(path)
    labels = named_columns(options, ["label_column"]) or ["label"]
    raws = [read_raw(parts["train"], options, labels)]
    _refuse_bare_array(raws[0], options)
    claimed = keys_by_column(raws[0].columns, options, raws[0].path)
    known = [*labels, *filter(None, raws[0].columns)]
    raws += [read_raw(file, options, known, part != "unlabelled") for part, file in parts.items() if part != "train"]
    check_row_count(sum(raw.count for raw in raws), path)
    files = [_with_label(raw, part, options) for raw, part in zip(raws, parts, strict=True)]
    if (key := claimed.get(files[0].label_columns[0], "label_column")) != "label_column":
        raise InputError(f"{path}: {key} names the label column; choose another with label_column")
    roles = read_roles(files, claimed, options)

    is_chained = {all(name in raw.columns and name not in claimed for name in SEQUENCE_COLUMNS) for raw in raws}
    if len(is_chained) > 1:
        raise InputError(f"{path}: only some of its files have the columns sequence and position")
    if (has_sequences := is_chained.pop()) and options.ignore_labels:
        raise InputError(f"{path}: ignore_labels would cut tokens out of its sequences; remove the key")
    if has_sequences and roles.has_tags:
        raise InputError(f"{path}: a token of a sequence takes one class, and not tags")
    used = roles.columns | set(SEQUENCE_COLUMNS if has_sequences else ())
    tables = _feature_tables(raws, roles.labels, claimed, used)
    ids, groups = (
        pa.concat_arrays([ids for each in zip(tables, raws, strict=True) for ids in _ids(*each)]),
        roles.groups,
    )
    if has_sequences:
        ids, groups = _number_tokens(raws, roles, ids.to_pylist(), groups.to_pylist())
    elif ranks(ids).max() + 1 < len(ids) and _rows_tie_by_chance(tables[0].features):
        ids = _numbered(ids, roles)
    names = pa.concat_arrays([row_names(raw.path.name, raw.count) for raw in raws])
    rows = make_rows(ids, names, roles.labels, "train", groups, roles.picked, position=np.arange(len(ids)))
    dataset = roles.dataset(rows, roles.parts)
    notes = dataset.notes + tables[0].notes + file_notes
    target = "sequences" if has_sequences else dataset.target
    features = Stacked([table.features for table in tables]).held_if_small()
    return replace(dataset, features=features, columns=tables[0].columns, notes=notes, target=target)


def _find_parts(path: Path) -> tuple[dict[Part, Path], tuple[str, ...]]:
    """Return each part's file, the training file first, and a note on the other files of the folder."""
    if path.is_file():
        return {"train": path}, ()
    parts: dict[Part, Path] = {}
    others = []
    files = sorted(path.iterdir())
    beside = {table for file in files for table in tables_beside(file)}
    for file in files:
        if is_hidden(file.name) or file in beside:
            continue
        if not (part := part_called(file.stem)) or file.suffix.lower() not in SUFFIXES:
            others.append(valid_utf8(file.name))
        elif parts.setdefault(part, file) != file:
            raise InputError(f"{path} has both {parts[part].name} and {file.name}; keep one")
    if "train" not in parts:
        raise InputError(f"{path} has no {' or '.join(f'train{suffix}' for suffix in SUFFIXES)}")
    notes = counted(
        "Files and folders that are not a table called train, val, test or unlabeled, and are not used", others
    )
    return {part: parts[part] for part in _PART_ORDER if part in parts}, notes


def _refuse_bare_array(raw: RawFile, options: ReadOptions) -> None:
    is_alone = raw.path.suffix.lower() in ARRAY_FORMATS and not tables_beside(raw.path)
    if is_alone and not find_label(raw.columns, options.label_column or "label") and raw.path.suffix.lower() != ".npz":
        raise InputError(
            f"{raw.path} has no labels; put {raw.path.stem}.csv beside it, with a column called label and a row for "
            "each row of features, or save an array called y with them"
        )


def _with_label(raw: RawFile, part: Part, options: ReadOptions) -> TableFile:
    label = find_label(raw.columns, options.label_column or "label")
    if label is None and part != "unlabelled":
        _refuse_bare_array(raw, options)
        if tables := tables_beside(raw.path):
            raise missing_label(tables[0], [name for name in raw.columns if name != raw.matrix_name], options)
        if raw.path.suffix.lower() in ARRAY_FORMATS:
            raise InputError(f"{raw.path} needs an array called y, or a label_column; it has {some(list(raw.columns))}")
        if raw.matrix is None and options.feature_columns is None:
            numbers = [name for name, why in guess_features(raw, ()).items() if not (why or is_text(raw.columns[name]))]
            refuse_label_table(raw.path, raw.columns, take_features(raw, numbers).features)
        raise missing_label(raw.path, raw.columns, options)
    return TableFile(raw.path, part, raw.count, raw.columns, label)


def _feature_tables(
    raws: Sequence[RawFile], labels: pa.Array, claimed: Mapping[str, str], used: set[str]
) -> list[FeatureFile]:
    """Choose the features in the training file, and take the same from every file. The first table has the notes."""
    raw, chosen = raws[0], [name for name, key in claimed.items() if key == "feature_columns"]
    reasons: dict[str, str | None] = {name: "ignored" for name, key in claimed.items() if key == "ignore_columns"}
    if chosen and raw.matrix_name and chosen != [raw.matrix_name]:
        raise InputError(f"{raw.path}: its features are in {raw.matrix_name}, so feature_columns can name only that")
    if chosen or raw.matrix is not None:
        first = take_features(raw, chosen)
    else:
        reasons |= guess_features(raw, used | claimed.keys())
        first = take_features(raw, [name for name, reason in reasons.items() if reason is None])
        refuse_label_table(raw.path, first.others, first.features)

    with explained(raw.path):
        recoded = [] if chosen else label_recodings(first.features, labels[: raw.count]).tolist()
    notes: tuple[str, ...] = ()
    if first.columns and recoded:
        reasons |= {first.columns[place]: "recodes the label" for place in recoded}
        first, recoded = take_features(raw, [name for name in first.columns if reasons[name] is None]), []
    if first.features.shape[1] == len(recoded):
        why = some([f"{name!r} ({reason})" for name, reason in reasons.items()] or ["each recodes the label"])
        raise InputError(
            f"{raw.path} has no features: {why}; is it a label table, or images for parquet:PATH? "
            "If not, set feature_columns"
        )
    if first.columns and not chosen:
        serial = [
            name
            for name, values in zip(first.columns, first.features.columns(), strict=True)
            if are_serial_numbers(values)
        ]
        advice = "If they are ids, list them in ignore_columns."
        notes += counted("Features with a different whole number in every row", list(map(repr, serial)), advice)

    tables = []
    for other in raws:
        table = first if other is raw else take_features(other, first.columns, used | claimed.keys())
        if (width := table.features.shape[1]) != first.features.shape[1]:
            raise InputError(f"{other.path} has {width} features, and the training file {first.features.shape[1]}")
        # Columns without names are matched by place, in the training file's order, so none can be dropped.
        order = name_order(first.columns) if first.columns else None
        tables.append(replace(table, features=Rearranged(table.features, recoded, order)))
    advice = f"--set feature_columns={raw.matrix_name} keeps them."
    notes += counted("Features, numbered from 0, that only recode the label and are set to zero", recoded, advice)
    unused = dict.fromkeys(name for table in tables for name in table.others if name not in used)
    described = [
        f"{name!r} ({reasons[name]})" if reasons.get(name) else repr(name)
        for name in unused
        if name or any(table.others[name].null_count < len(table.features) for table in tables if name in table.others)
    ]
    notes += counted("Columns that are not features", described, "" if chosen else _OVERRIDE, most=20)
    return [replace(tables[0], notes=notes), *tables[1:]]


def _ids(table: FeatureFile, raw: RawFile) -> Iterator[pa.Array]:
    """Check a file's features, and yield the digests of its rows, a block at a time."""
    names = table.columns and [table.columns[place] for place in name_order(table.columns)]
    for block in finite_blocks(table.features, names, raw.path):
        yield pa.array([digest_bytes(row.data) for row in block], pa.string())


def _number_tokens(
    raws: Sequence[RawFile], roles: Roles, ids: list[str], groups: list[str | None]
) -> tuple[pa.Array, pa.Array]:
    """Replace each file's ids and groups by those of its tokens."""
    start = 0
    for raw in raws:
        rows = slice(start, start := start + raw.count)
        sequences = sequences_in(raw.columns, raw.path, roles.parts[rows].tolist()) or []
        ids[rows], groups[rows] = as_tokens(
            sequences, ids[rows], roles.labels[rows].to_pylist(), groups[rows], raw.path
        )
    return pa.array(ids, pa.string()), pa.array(groups, pa.string())


def _rows_tie_by_chance(features: Matrix) -> bool:
    """Tell whether the features are so few and discrete that equal rows are separate observations, and not copies."""
    expected_ties = len(features) ** 2 / 2
    for column in features.columns():
        shares = np.unique_counts(column).counts / len(column)
        expected_ties *= float(shares @ shares)
        if expected_ties < 1:
            return False
    return True


def _numbered(ids: pa.Array, roles: Roles) -> pa.Array:
    """Give equal rows different ids, by counting them part by part."""
    rows = np.concatenate([np.flatnonzero(roles.parts == part) for part in _PART_ORDER])
    kinds = ids.dictionary_encode().indices.to_numpy()[rows]
    order = np.argsort(kinds, kind="stable")
    counts = np.zeros(len(ids), int)
    counts[rows[order]] = 1 + np.arange(len(rows)) - np.searchsorted(kinds[order], kinds[order])
    return map_rows(lambda name, count: digest_values(name, count) if count else name, ids, pa.array(counts))
