"""The changes that libnbl has made to a label table, from which it mends a stale copy that was saved over them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from libnbl.datasets.picks import Entry

# By path, the entry before and after one action. None stands for no row.
Step = dict[str, tuple[Entry | None, Entry]]


class History:
    """A file with a line of JSON for each action. `classes` has the page's classes, in the order of their keys.

    `picked` remembers how each row was picked, by path, in case it is answered after the table has lost it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._bytes_read = path, 0
        self.steps: list[Step] = []
        self.classes: list[str] = []
        self.picked: dict[str, str] = {}

    def refresh(self) -> bool:
        """Read the lines that are new, which another process may have written. Tell whether there were any."""
        self.path.touch(0o600)
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < self._bytes_read:
                self.steps, self.picked, self._bytes_read = [], {}, 0
            file.seek(self._bytes_read)
            lines, self._bytes_read = file.readlines(), file.tell()
        for line in lines:
            with suppress(ValueError):  # A crash may have cut a line short.
                record = json.loads(line)
                self.classes = record.get("classes", self.classes)
                if rows := record.get("rows"):
                    self.steps.append({path: (old and Entry(*old), Entry(*new)) for path, (old, new) in rows.items()})
                    self.picked |= {path: new.picked for path, (_, new) in self.steps[-1].items() if new.picked}
        return bool(lines)

    def add(self, **record: Step | list[str]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(record))
            file.flush()
            os.fsync(file.fileno())
        self.refresh()

    def lost_from(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Find the answers that a table lacks because it was copied before they were given.

        The copy is at least as new as any step whose result it shows. A row that still shows what a later step
        replaced is stale. Any other difference from the history is the user's own edit, and stands.
        """
        first_shown: dict[str, int] = {}
        last_replaced: dict[str, int] = {}
        latest: dict[str, Entry] = {}
        for number, step in enumerate(self.steps):
            for path, (before, after) in step.items():
                latest[path] = after
                if entries.get(path) == before:
                    last_replaced[path] = number
                    first_shown.setdefault(path, -1)
                elif entries.get(path) == after:
                    first_shown.setdefault(path, number)
        copied_after = max(first_shown.values(), default=-1)
        return {
            path: latest[path]
            for path, number in last_replaced.items()
            if number > copied_after and latest[path] != entries.get(path)
            if path in entries or not latest[path].is_waiting
        }
