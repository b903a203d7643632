"""A dataset that is being labelled, with the table that its new labels go to."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from libnbl.annotation.label_file import Entries, LabelFile, check_label_file
from libnbl.config.study import Study
from libnbl.datasets import added_tables, open_to_label
from libnbl.datasets.extra_labels import RowPaths, class_names, refuse_other_targets, with_entries, with_extra_labels
from libnbl.datasets.labels import label_text
from libnbl.datasets.picks import Entry
from libnbl.datasets.sheet import Sheet, is_batch_table
from libnbl.engine.data.dataset import DatasetRows
from libnbl.engine.data.survey import survey
from libnbl.errors import InputError, printable

MAX_CLASS_LENGTH = 200


@dataclass(frozen=True)
class Answers:
    """What is known at one moment, by row. `labels` has the dataset's own labels too, and `entries` only the table."""

    labels: dict[int, str]
    entries: dict[int, Entry]

    @property
    def waiting(self) -> list[int]:
        """The rows that were asked for and have no answer, in the table's order."""
        return [row for row, entry in self.entries.items() if entry.is_waiting and row not in self.labels]

    @property
    def asked(self) -> list[int]:
        """The rows that must not be asked for again."""
        return [*self.labels, *(row for row, entry in self.entries.items() if any(entry))]


class Collection:
    """The study's only dataset, and the label table at `path`. Rows are numbered as in `data.rows`.

    `asked_elsewhere` has the rows that other tables of the dataset have asked for. `cache` is empty unless the user
    named one.
    """

    def __init__(self, study: Study, path: Path, classes: Sequence[str], cache: str = "") -> None:
        (spec,), self.cache = study.datasets, cache
        self.study, self.spec = study, spec
        self.classes = self.checked_classes([*classes, *(spec.class_names or ())])
        check_label_file(path)
        scheme, _, location = spec.name.partition(":")
        is_the_dataset = Path(location).resolve() == path.resolve()
        if is_the_dataset and (scheme != "table" or spec.label_column not in (None, "label")):
            raise InputError(f"{path} is the dataset, and new labels cannot be added to it; name another file for them")
        others = [table for table in added_tables(spec.name, spec) if table.resolve() != path.resolve()]
        dataset = with_extra_labels(open_to_label(spec.name, spec, [*others, path], self.classes), others, spec)
        refuse_other_targets(dataset)
        if is_the_dataset:
            dataset = with_entries(
                dataset, [None] * len(dataset.rows), dict.fromkeys(range(len(dataset.rows)), "random")
            )
        surveyed = survey(dataset, spec, None)
        self.data = DatasetRows(spec, surveyed, rows := surveyed.source.rows)
        self.file = LabelFile(
            path, RowPaths(rows, Path(spec.images if is_the_dataset and spec.images else path.parent))
        )
        self.notes = [*surveyed.source.notes, *self.file.notes]
        labelled = pc.indices_nonzero(rows["label"].is_valid())
        self.own_labels = dict(zip(labelled.to_pylist(), rows["label"].take(labelled).to_pylist(), strict=True))
        self._stands_alone = is_the_dataset or (scheme == "folder" and not self.own_labels)

        if scheme == "table" and not is_the_dataset and is_batch_table(Path(location)):
            others.append(Path(location))
        self.asked_elsewhere: list[int] = []
        for table in others:
            names = RowPaths(rows, table.parent)
            entries = names.entries(Sheet.read(table))
            self.asked_elsewhere += [names.rows[name] for name, entry in entries.items() if any(entry)]
        self._answers: tuple[Entries | None, Answers] = None, Answers({}, {})

    def checked_classes(self, names: Sequence[str], known: Sequence[str] = ()) -> list[str]:
        """Add new classes to the `known` ones, and refuse a name that a study would read as something else."""
        new = list(filter(None, map(label_text, names)))
        if odd := [name for name in new if len(name) > MAX_CLASS_LENGTH or printable(name) != name]:
            raise InputError(f"a class needs a name of up to {MAX_CLASS_LENGTH} plain characters, not {odd[0][:40]!r}")
        classes = list(dict.fromkeys([*known, *new]))
        for name, read in zip(classes, class_names(classes, self.spec, "the list of classes"), strict=True):
            if read != name:
                meaning = f"take {name!r} and {read!r} for one class" if read else f"read {name!r} as no class"
                raise InputError(f"a study would {meaning}; choose another name")
        return classes

    def answers(self) -> Answers:
        """Give the labels as they are now, after reading the table again if it has changed."""
        with self.file.locked():
            self.file.update(lambda _: {})
            if self._answers[0] is not self.file.entries:
                entries = {self.file.names.rows[path]: entry for path, entry in self.file.entries.items()}
                given = self.own_labels | {row: entry.label for row, entry in entries.items() if entry.label}
                names = class_names(list(given.values()), self.spec, self.file.path.name)
                labels = {row: name for row, name in zip(given, names, strict=True) if name}
                self._answers = self.file.entries, Answers(labels, entries)
            return self._answers[1]

    def ask(self, rows: Sequence[int], is_random: Sequence[bool]) -> None:
        """Add these rows to the table with an empty label, unless they have been asked for in the meantime."""
        asked = {
            self.file.names.paths[row]: Entry(picked="random" if at_random else "model")
            for row, at_random in zip(rows, is_random, strict=True)
        }
        self.file.update(lambda entries: {path: asked[path] for path in asked if not any(entries.get(path, ()))})

    @property
    def run_command(self) -> str:
        """The command that studies all the labels, old and new."""
        table = self.file.path.relative_to(Path.cwd()) if self.file.path.is_relative_to(Path.cwd()) else self.file.path
        keys = self.spec.model_dump(exclude_none=True, exclude={"name", "label"})
        keys |= self.study.model_dump(include={"preprocessing", "precision"}, exclude_unset=True)
        if self._stands_alone:
            words = ["--dataset", str(table)]
        else:
            words = ["--dataset", self.spec.label]
            if self.file.path.resolve() not in map(Path.resolve, added_tables(self.spec.name, self.spec)):
                keys["extra_labels"] = (*keys.get("extra_labels", ()), str(table))
        for key, value in keys.items():
            words += ["--set", f"{key}={_as_setting(value)}"]
        if self.study.backbones != Study(datasets=[self.spec]).backbones:
            words += [word for spec in self.study.backbones for word in ("--backbone", spec.name)]
        return shlex.join(["nbl", "run", *words, *["--cache", self.cache] * bool(self.cache)])


def _as_setting(value: object) -> str:
    """Write a value as `--set` reads it."""
    if isinstance(value, tuple) and len(value) == 1 and "," not in str(value[0]):
        (value,) = value
    if isinstance(value, dict):
        pairs = (" = ".join(json.dumps(each, ensure_ascii=False) for each in pair) for pair in value.items())
        return f"{{{', '.join(pairs)}}}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
