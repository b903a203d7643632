"""A dataset's labels as class names, so that 3, 3.0 and "3" are one class in every file."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array
from libnbl.datasets.dataset import counted, map_rows, means_unlabelled
from libnbl.datasets.options import ReadOptions
from libnbl.errors import InputError, some, unknown_name

MAX_CLASSES = 25_000

# The cells of a column, the names of folders, or a list of classes that the file declares.
Origin = Literal["cells", "folders", "declared"]

# Exactly three zeros may be thousands, as in 10,000, so they stay.
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,](?!000$)0+)?")
_SCIENTIFIC = re.compile(r"-?\d\.\d+e\+0\d")  # As numpy.savetxt writes every number.
_NUMBER = re.compile(r"[-+]?[$€£¥]? ?[.,]?\d[\d.,]*([eE][-+]?\d+)?( ?[%$€£])?")
_FRACTION = re.compile(r"[-+]?\d*(\.|,(?!\d{3}$))(?=\d*[1-9])\d+([eE][-+]?\d+)?")
_LIST = re.compile(r'(\{"choices": *)?\[[^\[\],]+,[^\[\]]+\]\}?')
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\u200e\u200f\ufeff]")
GAPS = ("NA", "N/A", "n/a", "#N/A", "nan", "NaN", "null", "NULL", "None", "<NA>", "?", "-")
_LEAST_VALUES_OF_A_MEASUREMENT = 20
_LONGEST_SYMBOL = 2
_AS_WRITTEN = "--set literal_labels=true makes every label a class, as written."


@dataclass(frozen=True)
class Labels:
    """`names` has each row's class, or null for none. `is_ignored` marks the rows that `ignore_labels` drops."""

    names: pa.Array
    is_ignored: Array
    notes: tuple[str, ...]


def label_text(value: object) -> str | None:
    """Return a label as trimmed text, or None if it is missing or blank."""
    if value is None or value != value:
        return None
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    # macOS stores accents in file names decomposed.
    return unicodedata.normalize("NFC", text.strip()) or None


def column_text(column: pa.ChunkedArray, source: object) -> pa.Array:
    """Apply `label_text` to every cell of a column."""
    if pa.types.is_nested(column.type):
        raise InputError(
            f"{source}: each row needs a single value, not tags or a list, but it has {column.type}; "
            "for tags, name the column in a list, as in --set 'label_column=[NAME]'"
        )
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_string(column.type) or pa.types.is_integer(column.type)):
        return map_rows(label_text, column)
    distinct = column.unique()  # Each distinct cell is converted once.
    return map_rows(label_text, distinct).take(pc.index_in(column, distinct).combine_chunks())


def same_numbers_alike(text: pa.Array) -> pa.Array:
    """In a column of whole numbers, write 3.0 as 3 and make gaps such as NA null."""
    return _renamed(text, _whole_numbers(text.drop_null().unique().to_pylist()))


def read_labels(text: pa.Array, options: ReadOptions, source: object, origin: Origin) -> Labels:
    """Decide what class each label stands for. `text` has the labels of every part, so that the parts agree."""
    check_class_count(pc.count_distinct(text).as_py(), source, spellings=2)
    wanted = {label_text(name) or "" for name in options.ignore_labels or ()}
    found = _counts(text)
    ignored = wanted & found.keys()
    numbers = _whole_numbers(found.keys() - ignored) if origin == "cells" else {}
    ignored |= {label for label, number in numbers.items() if number in wanted}
    if absent := sorted(wanted - ignored - set(numbers.values())):
        raise unknown_name("label in ignore_labels", absent[0], sorted(found))
    is_ignored = pc.is_in(text, pa.array(ignored, pa.string())).to_numpy(zero_copy_only=False)
    notes = _tally("Rows left out by ignore_labels", ignored, found)
    notes += _tally("Rows whose label is a gap among numbers, read as unlabelled", _without_name(numbers), found)
    text = _renamed(text, numbers | dict.fromkeys(ignored))

    if not options.literal_labels:
        found = _counts(text)
        pooled = _marks_of_no_label(found, origin)
        if pooled and len(found) - len(pooled) == 1:
            raise InputError(f"{source} has one class, since {min(pooled)!r} means no label; {_AS_WRITTEN[:-1]}")
        notes += _tally("Rows whose label is read as no label", pooled, found, _AS_WRITTEN)
        classes = {label: count for label, count in found.items() if label not in pooled}
        merged, spelling_notes = _merge_spellings(classes) if origin != "declared" else ({}, ())
        gaps = [label for label in classes if label in GAPS]
        advice = "If they mean no label, list them in ignore_labels."
        notes += spelling_notes + _tally(
            "Rows whose label looks like a gap but is read as a class", gaps, found, advice
        )
        text = _renamed(text, merged | dict.fromkeys(pooled))
    classes = _counts(text)
    if origin == "cells":
        _refuse_measurements(classes, source, bool(options.label_column or options.literal_labels))
    if origin != "declared" and options.tag_separator is None and not options.literal_labels:
        _refuse_tags(classes, source, origin)
    check_class_count(len(classes), source)
    return Labels(text, is_ignored, notes)


def check_class_count(count: int, source: object, spellings: int = 1) -> None:
    """Refuse too many classes. Before labels are tidied, each class may still have several `spellings`."""
    if count > MAX_CLASSES * spellings:
        raise InputError(
            f"{source} has at least {count:,} different labels, and the limit is {MAX_CLASSES:,} classes; "
            "a label must be a class, and not an id or a measured number"
        )


def _counts(text: pa.Array) -> dict[str, int]:
    counts = text.drop_null().value_counts()
    return dict(sorted(zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True)))


def _renamed(text: pa.Array, new_names: Mapping[str, str | None]) -> pa.Array:
    distinct = text.unique()
    names = map_rows(lambda name: new_names.get(name, name), distinct)
    return names.take(pc.index_in(text, distinct))


def _without_name(new_names: Mapping[str, str | None]) -> list[str]:
    return [label for label, name in new_names.items() if name is None]


def _tally(what: str, labels: Collection[str], counts: Mapping[str, int], advice: str = "") -> tuple[str, ...]:
    total, names = sum(counts[label] for label in labels), some(list(map(repr, sorted(labels))))
    return (f"{what}: {total:,} ({names}). {advice}".strip(),) if labels else ()


def _whole_numbers(labels: Iterable[str]) -> dict[str, str | None]:
    """Map each label to its plainest form if all are numbers, and else return nothing.

    Among numbers, NA is R's gap and not a class; and pandas writes 3 as 3.0 once its column has a gap.
    """
    plain: dict[str, str | None] = {}
    for label in labels:
        if label in GAPS:
            plain[label] = None
        elif match := _WHOLE_NUMBER.fullmatch(label):
            plain[label] = match[1]
        elif _SCIENTIFIC.fullmatch(label) and float(label).is_integer():
            plain[label] = str(int(float(label)))
        elif _NUMBER.fullmatch(label):
            plain[label] = label
        else:
            return {}
    return plain


def _marks_of_no_label(labels: Collection[str], origin: Origin) -> set[str]:
    """Find labels such as `no_label`, and scikit-learn's -1 unless it is one of two classes or part of a scale."""
    marks = set(filter(means_unlabelled, labels))
    negative = [label for label in labels if label.startswith("-") and _NUMBER.fullmatch(label)]
    if origin == "cells" and negative in (["-1"], ["-1.000"]) and len(labels) - len(marks) > 2:
        marks.update(negative)
    return marks


def _merge_spellings(counts: Mapping[str, int]) -> tuple[dict[str, str | None], tuple[str, ...]]:
    """Map `Cat`, `cat` and `cat.` to the commonest spelling. Short symbols, such as letters, stay apart."""
    spellings = defaultdict(list)
    for label in counts:
        plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label)).casefold()
        spellings[" ".join(plain.replace("_", " ").split()).removesuffix(".") or label].append(label)
    twins = {plain: labels for plain, labels in spellings.items() if len(labels) > 1}
    words = [labels for plain, labels in twins.items() if len(plain) > _LONGEST_SYMBOL]
    symbols = [labels for plain, labels in twins.items() if len(plain) <= _LONGEST_SYMBOL]
    merged: dict[str, str | None] = {label: max(labels, key=counts.__getitem__) for labels in words for label in labels}
    notes: tuple[str, ...] = ()
    for what, sets, advice in (("one class", words, _AS_WRITTEN), ("separate classes", symbols, "Rename to merge.")):
        names = [" and ".join(map(repr, labels)) for labels in sets]
        notes += counted(f"Names that differ only in case, spacing or a final dot, read as {what}", names, advice)
    return merged, notes


def _refuse_measurements(counts: Mapping[str, int], source: object, is_meant: bool) -> None:
    """Refuse numbers that are mostly unique and, unless the user means them as classes, any fractions."""
    numbers = list(filter(_NUMBER.fullmatch, counts))
    alone = sum(counts[number] == 1 for number in numbers)
    # Class numbers run without a gap, even where each class has one row.
    are_class_numbers = any(set(numbers) == set(map(str, range(first, first + len(numbers)))) for first in (0, 1))
    if alone >= _LEAST_VALUES_OF_A_MEASUREMENT and 2 * alone > sum(counts.values()) and not are_class_numbers:
        raise InputError(
            f"{source} holds {len(numbers):,} different numbers, such as {some(numbers[:3])}, and most occur once; "
            "libnbl predicts classes and not numbers, so bin them, or choose another label_column"
        )
    fractions = list(filter(_FRACTION.fullmatch, numbers))
    if fractions and not is_meant and 2 * len(numbers) > len(counts):
        raise InputError(
            f"{source} holds fractional numbers, such as {some(fractions[:3])}, and libnbl predicts classes; "
            "bin them or, if each is a class, name the column in label_column"
        )


def _refuse_tags(labels: Collection[str], source: object, origin: Origin) -> None:
    """Refuse a label that joins several others. The commoner a separator is in plain names, the more proof it takes."""
    words = [label for label in labels if not _NUMBER.fullmatch(label)]
    joined = [(label, ",") for label in words if _LIST.fullmatch(label) and origin == "cells"]
    joined += [(label, ";") for label in words if label == "[]" and origin == "cells"]
    for separator in ";|, +&/" if origin == "cells" else ";|,":
        pieces = {label: {piece.strip() for piece in label.split(separator)} - {""} for label in labels}
        uses = Counter(piece for tags in pieces.values() for piece in tags)
        for label in words:
            recurs = [uses[tag] > 1 if separator in ";|," else tag in labels for tag in pieces[label]]
            if len(recurs) > 1 and (any(recurs) if separator in ";|" else all(recurs)):
                joined.append((label, separator))
    if joined:
        label, separator = joined[0]
        fix = (
            f"""for tags, pass --set 'tag_separator="{separator}"'"""
            if origin == "cells"
            else "tags need a label table"
        )
        raise InputError(
            f"{source} has labels that look like several tags, such as {label[:80]!r}; {fix}, "
            """and if these are plain class names, pass --set 'tag_separator=""'"""
        )
