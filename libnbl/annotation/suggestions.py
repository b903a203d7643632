"""`nbl suggest`: the next batch, as rows of a table to fill in."""

import os
from collections import Counter

import pyarrow as pa

from libnbl.annotation.collection import Answers, Collection
from libnbl.annotation.features import Extractor
from libnbl.engine.progress import Progress
from libnbl.errors import InputError, some

_CLASSES_LISTED = 20


def refuse_if_all_labelled(collection: Collection) -> None:
    if len(collection.own_labels) == len(collection.data.rows):
        raise InputError(
            f"every row of {collection.spec.label} has a label already; "
            "if its subfolders are not its classes, name the classes with --classes"
        )


def add_suggestions(collection: Collection, count: int, progress: Progress, *, is_saved: bool) -> pa.Table:
    """Add the next `count` rows to the collection's table, and return them. Unless it `is_saved`, it is only scratch.

    While the table has no answer at all, its waiting rows count as part of the batch, so that the same command gives
    the same file.
    """
    refuse_if_all_labelled(collection)
    extractor = Extractor(collection, progress)
    progress.expect("Extracting", extractor.left)
    for images in extractor.extract():
        progress.advance("Extracting", images)
    sample = extractor.sample()
    assert sample, "no least number of images was asked for"
    extractor.read_names([*collection.classes, *collection.answers().labels.values()])
    for note in extractor.notes:
        progress.say(note)

    with collection.file.locked():
        answers = collection.answers()
        is_untouched = not any(entry.label or entry.status for entry in answers.entries.values())
        rows = answers.waiting[:count] if is_untouched else []
        batch = sample.choose(answers, extractor.names, count - len(rows), collection.asked_elsewhere)
        if not len(batch.rows) and not rows:  # Another table may simply list every row.
            batch = sample.choose(answers, extractor.names, count)
        collection.ask(batch.rows.tolist(), batch.is_random.tolist())
        entries = collection.answers().entries
    rows += batch.rows.tolist()
    paths = [collection.file.names.paths[row] for row in rows]
    if is_saved:
        for line in _account(collection, answers, rows, len(batch.rows)):
            progress.say(line)
    else:
        collection.file.forget()
        folder = collection.file.path.parent
        paths = [os.path.normpath(folder / path) if collection.file.names.has_files else path for path in paths]
    columns = {"path": paths, "label": [None] * len(rows), "picked": [entries[row].picked for row in rows]}
    return pa.table(columns, pa.schema(dict.fromkeys(columns, pa.string())))


def _account(collection: Collection, before: Answers, rows: list[int], added: int) -> list[str]:
    table, lines = collection.file.path, []
    if collection.file.restored:
        lines.append(f"Answers of nbl label that the saved table lacked, now put back: {collection.file.restored:,}.")
    if waiting := before.waiting:
        lines.append(f"Earlier rows that still have no label: {len(waiting):,}.")
    if at_random := sum(before.entries[row].picked == "random" for row in waiting):
        lines[-1] += f" Do label the {at_random:,} random ones, or the error says nothing about images like them."
    if counts := Counter(before.labels.values()).most_common():  # A misspelt class shows among the rarest.
        listed = [f"{name!r} {count:,}" for name, count in reversed(counts)]
        lines.append(f"Labels by class, rarest first: {some(listed, _CLASSES_LISTED)}.")
    if not rows:
        return [*lines, "Every row has been labelled or asked for already."]
    return [
        *lines,
        f"Labels so far: {len(before.labels):,}. Rows added to {table}: {added:,}.",
        f"Fill in the column label. Then run this again for more, or: {collection.run_command}",
    ]
