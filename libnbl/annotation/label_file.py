"""The CSV file that keeps the labels, which other processes and a spreadsheet may be changing too."""

import os
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_state_path

from libnbl.annotation.history import History
from libnbl.datasets.extra_labels import RowPaths, unmatched_note
from libnbl.datasets.image_search import is_in_named_folder
from libnbl.datasets.picks import STATUS, Entry
from libnbl.datasets.sheet import Sheet
from libnbl.errors import InputError
from libnbl.files import replacing
from libnbl.hashing import digest_bytes
from libnbl.locations import exists, is_dir
from libnbl.results.summary import as_cell

Entries = Mapping[str, Entry]
# A spreadsheet may write its file in place, so one that has only just changed may be unfinished.
_SECONDS_TO_SETTLE = 0.25


class _ChangedMeanwhile(Exception):
    """Another program saved the table between our reading it and our replacing it."""


def check_label_file(path: Path) -> None:
    """Refuse a path that cannot keep labels, and a file that is no label table."""
    try:
        if path.suffix.lower() != ".csv" or (exists(path) and not path.is_file()):
            raise InputError(f"the labels go in a .csv file, and {path} is not one")
        folder = next(filter(Path.exists, path.resolve().parents))
        if not folder.is_dir() or not all(os.access(each, os.W_OK) for each in filter(Path.exists, (folder, path))):
            raise InputError(f"cannot write to {path}")
        if path.exists():
            Sheet.read(path)
    except InputError as error:
        raise InputError(
            f"{error}; nbl label takes another file with --labels, and nbl suggest with --output"
        ) from error


class LabelFile:
    """Every change rereads the table under a lock, alters only the cells concerned, and replaces the file whole.

    `entries` is what the table said when it was last read, by path. `restored` counts the answers that were put back
    after a stale copy was saved over them.
    """

    def __init__(self, path: Path, names: RowPaths) -> None:
        self.path, self.names, self.restored = path, names, 0
        self.entries: Entries = {}
        # Kept per user, so that nothing but the table appears among the images.
        (folder := user_state_path("libnbl") / "labels").mkdir(0o700, parents=True, exist_ok=True)
        name = digest_bytes(os.fsencode(path.resolve()))
        self.history, self._file_lock = History(folder / f"{name}.jsonl"), FileLock(folder / f"{name}.lock")
        self._thread_lock = threading.RLock()
        self._sheet, self._stamp_read = Sheet(), self._stamp()
        self._may_be_stale = True
        with self._file_lock:
            if not exists(path):  # Deleting the table is how one starts afresh.
                self.history.path.unlink(missing_ok=True)
            self._read()
            self._refuse_other_folders()
            self.notes = unmatched_note(self._sheet, names, path)
        self.update(lambda _: {})

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._thread_lock, self._file_lock:
            yield

    def update(self, change: Callable[[Entries], Entries]) -> None:
        """Read the table if it has changed, and save the new entries that `change` returns for the present ones."""
        with self.locked():
            while True:
                with suppress(_ChangedMeanwhile):
                    if self.history.refresh() or self._stamp() != self._stamp_read:
                        self._read()
                    if self._may_be_stale:
                        lost = self.history.lost_from(self.entries)
                        self._write({path: lost[path] for path in lost if path in self.names.rows})
                        self.restored += sum(path in self.names.rows for path in lost)
                        self._may_be_stale = False
                    return self._write(change(self.entries))

    def forget(self) -> None:
        """Delete the history and the lock of a table that is about to be deleted."""
        for file in (self.history.path, Path(self._file_lock.lock_file)):
            file.unlink(missing_ok=True)

    def _refuse_other_folders(self) -> None:
        """Refuse earlier batches that fit the images only by their file names, and not by their folders.

        The folder may have been renamed, or be another with the same file names. Beside new rows, a study would no
        longer find those images.
        """
        cells = self._sheet.column("path")
        for cell, path, picked in zip(cells, self.names.match(cells), self._sheet.column("picked"), strict=True):
            if (
                picked
                and path
                and path != cell
                and not is_in_named_folder(os.path.normpath(self.path.absolute().parent / path), cell)
            ):
                raise InputError(
                    f"{self.path} names {cell[:200]}, which is gone; if it is now {path}, correct the folder "
                    "throughout the column path, and otherwise use another table"
                )

    def _stamp(self) -> tuple[int, ...] | None:
        with suppress(FileNotFoundError):
            found = self.path.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        return None

    def _read(self) -> None:
        self._stamp_read = ()
        stamp = self._stamp()
        if (self.entries and not stamp) or (stamp and abs(time.time() - stamp[-1] / 1e9) < _SECONDS_TO_SETTLE):
            time.sleep(_SECONDS_TO_SETTLE)
            stamp = self._stamp()
        if self.entries and not is_dir(self.path.parent):
            raise InputError(f"the folder {self.path.parent} is gone; move it back, or start again where it is now")
        self.history.refresh()
        self._sheet = Sheet.read(self.path) if stamp else Sheet()
        self.entries, self._stamp_read, self._may_be_stale = self.names.entries(self._sheet), stamp, True

    def _write(self, changes: Entries) -> None:
        if not (step := {path: (old, new) for path, new in changes.items() if (old := self.entries.get(path)) != new}):
            return
        stamp, self._stamp_read = self._stamp_read, ()  # If this fails, the cells are read again.
        sheet, numbers = self._sheet, defaultdict(list)
        for number, path in enumerate(self.names.match(sheet.column("path"))):
            numbers[path].append(number)
        splits = sheet.column("split")
        for path, (old, new) in step.items():
            if not numbers[path]:
                numbers[path].append(len(sheet.rows))
                sheet.rows.append([])
                splits.append("")
                sheet.set(-1, "path", path)
            for number in numbers[path]:
                for name, was, cell in zip(("label", STATUS, "picked"), old or Entry(), new, strict=True):
                    if cell != was:
                        sheet.set(number, name, f"'{cell}" if re.fullmatch(r"0\d+", cell) else as_cell(cell))
                if sheet.place("split") is not None and not splits[number]:
                    sheet.set(number, "split", "train")
        with replacing(target := self.path.resolve()) as partial:
            partial.write_bytes(sheet.to_bytes())
            self.history.add(rows=step)
            if self._stamp() != stamp:
                raise _ChangedMeanwhile
            if stamp:
                shutil.copymode(target, partial)
        self.entries, self._stamp_read = {**self.entries, **changes}, self._stamp()
