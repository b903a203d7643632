"""The rows that deserve a look: confident mistakes, suspect labels and copies."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.curves.targets import TARGETS
from libnbl.datasets.dataset import ranks
from libnbl.report.classes import predictions_of
from libnbl.report.names import Names
from libnbl.report.section import Card, Gallery, Section
from libnbl.results.results import Results

_MOST_CARDS, _MOST_SETS, _MOST_IN_SET = 14, 6, 4
_ROLES = {"train": "training", "pool": "unlabelled"}


def galleries_section(results: Results, names: Names, dataset: str) -> Section:
    if "rows" not in results.tables:
        return Section("")
    rows: pa.Table = results.of_dataset("rows", dataset)
    noun = names.row_noun(dataset)
    shared_folder = os.path.commonprefix([pc.min(rows["path"]).as_py(), pc.max(rows["path"]).as_py()]).rfind("/") + 1  # noqa: RUF071
    rows = rows.append_column("name", pc.utf8_slice_codeunits(rows["path"], shared_folder))
    galleries, spoken = [], TARGETS[results.record.datasets[dataset].target].in_words
    if predictions := predictions_of(results, dataset):
        is_wrong = (pc.field("label") != pc.field("predicted")) & ~pc.field("suspect")
        mistakes = (
            predictions.drop_columns(["dataset", "path"]).filter(is_wrong).sort_by([("confidence", "descending")])
        )
        note = "The head was surest of these wrong answers, leaving aside the suspect labels."
        galleries.append(_predicted("Confident mistakes", mistakes, rows, note, spoken))
        note = f"The other {noun} suggest that these have the wrong label. The likeliest come first; check them by eye."
        galleries.append(_predicted("Suspect labels", predictions.filter(predictions["suspect"]), rows, note, spoken))
    # Equal tokens are not copies. A study may not have looked for copies, so their absence is not stated.
    copies = [] if results.record.datasets[dataset].test_lengths else [_copies(rows, noun)]
    title = f"{noun.capitalize()} to look at in {names.dataset(dataset)}"
    shown = [gallery for gallery in (*galleries, *copies) if gallery.cards]
    lacking = [gallery.title.lower() for gallery in galleries if not gallery.cards]
    return Section(title, [f"This study found no {' and no '.join(lacking)}."] if lacking else [], galleries=shown)


def _predicted(title: str, predictions: pa.Table, rows: pa.Table, note: str, spoken: Callable[[str], str]) -> Gallery:
    shown = predictions[:_MOST_CARDS]
    cards = [
        Card(
            [(row["name"], row["pixels_id"])],
            [
                f"Labelled {spoken(each['label'])}",
                f"Predicted {spoken(each['predicted'])}",
                f"Confidence {min(99, 100 * each['confidence']):.0f} %",
            ],
        )
        for each, row in zip(shown.to_pylist(), rows.take(shown["row"]).to_pylist(), strict=True)
    ]
    more = f" These are {len(cards)} of {len(predictions):,}; predictions.parquet has all."
    return Gallery(title, cards, note + more * (len(cards) < len(predictions)))


def _copies(rows: pa.Table, noun: str) -> Gallery:
    """Show the sets of copies. Those with several labels come first, and then those on both sides of the split."""
    keys = (
        pc.coalesce(rows["copy_group"].cast(pa.string()), rows["id"])
        if "copy_group" in rows.column_names and rows["copy_group"].null_count < len(rows)
        else rows["id"]
    )
    numbers = ranks(keys)
    has_copy = np.bincount(numbers)[numbers] > 1
    rows, keys = rows.filter(has_copy), keys.filter(has_copy)
    counts = [("label", "count_distinct"), ("role", "count_distinct"), ([], "count_all")]
    sets = rows.append_column("key", keys).group_by("key").aggregate(counts)
    order = [(name, "descending") for name in ("label_count_distinct", "role_count_distinct", "count_all", "key")]
    cards = [_card_of_copies(rows.filter(pc.equal(keys, key))) for key in sets.sort_by(order)["key"][:_MOST_SETS]]
    note = f"Sets of identical or nearly identical {noun}: {len(sets):,}."
    note += " A split that libnbl makes keeps each set on one side."
    return Gallery("Copies", cards, note + f" These are {len(cards)} of them." * (len(cards) < len(sets)))


def _card_of_copies(rows: pa.Table) -> Card:
    # One row of each label and role comes first, so that the card shows what differs.
    kinds: dict[Any, int] = {}
    for number, kind in enumerate(zip(rows["label"].to_pylist(), rows["role"].to_pylist(), strict=True)):
        kinds.setdefault(kind, number)
    numbers = list(dict.fromkeys([*kinds.values(), *range(min(len(rows), _MOST_IN_SET))]))[:_MOST_IN_SET]
    labels = list(dict.fromkeys(label for label, _ in kinds if label is not None))
    roles = list(dict.fromkeys(_ROLES.get(role, role) for _, role in kinds))
    caption = [
        f"{len(rows):,} copies, " + (f"labelled {' and '.join(labels[:_MOST_IN_SET])}" if labels else "unlabelled")
    ]
    caption += [f"Among the {' and '.join(roles)} rows"] * (len(roles) > 1)
    return Card([(row["name"], row["pixels_id"]) for row in rows.take(numbers).to_pylist()], caption)
