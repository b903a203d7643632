"""What a terminal or a notebook shows. Users' names are never read as markup or as control codes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Column, Table

from libnbl.engine.plan import Plan
from libnbl.engine.progress import Progress
from libnbl.engine.shortlist import Shortlist
from libnbl.errors import printable, some
from libnbl.report.section import Grid

_SECONDS_BETWEEN_LOG_LINES = 30
_LOG_WIDTH = 160


class Display(Progress):
    def __init__(self, *, quiet: bool = False, stderr: bool = False) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False, quiet=quiet, stderr=stderr)
        self._is_log = not self.console.is_terminal and not self.console.is_jupyter
        if self._is_log:
            self.console.width = _LOG_WIDTH
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
        self._bars = Bars(
            "{task.description}",
            *columns,
            console=self.console,
            speed_estimate_period=120,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=quiet,
        )
        self._bar_ids: dict[str, TaskID] = {}
        self._totals: Counter[str] = Counter()
        self._last_log_line = time.monotonic()

    def say(self, line: str) -> None:
        self.console.print(printable(line), soft_wrap=True)

    def grid(self, grid: Grid) -> None:
        columns = [
            Column(printable(name), justify="left" if place < grid.text_columns else "right", overflow="fold")
            for place, name in enumerate(grid.header)
        ]
        title, note = printable(grid.title), printable(grid.note)
        table = Table(*columns, title=title, title_justify="left", caption=note, caption_justify="left")
        for row in grid.rows:
            table.add_row(*map(printable, row))
        self.console.print(table)

    def plan(self, plan: Plan) -> None:
        for label, instructions in plan.to_download.items():
            self.say(f"{label}: a run will {instructions}")
        for label, data in plan.datasets.items():
            design = data.design
            kind = "labelled" if design.is_cross_validated else f"training and {len(design.test):,} test"
            self.say(
                f"{label}: {len(design.train):,} {kind} rows, "
                f"{len(data.classes)} {design.target.noun} ({some(data.classes, 3)}); "
                f"m = {some(design.sizes or [0], 20)}"
            )
            for note in data.notes:
                self.say(f"  {note}")
            if shortlist := plan.shortlists.get(label):
                self._shortlist(shortlist)
        if len(table := plan.table):
            rows = [
                [cell if isinstance(cell, str) else f"{cell:,}" for cell in row.values()] for row in table.to_pylist()
            ]
            self.grid(Grid("Plan", [name.replace("_", " ") for name in table.column_names], rows, text_columns=2))
        left = Counter(work.activity for work in plan.general.unfinished())
        for activity, count in Counter(work.activity for work in plan.general.work if work.activity).items():
            self.say(f"{activity}: {count - left[activity]} cached, {left[activity]} left")
        if not plan.has_work and not plan.to_download:
            self.say("Nothing to compute.")

    def _shortlist(self, shortlist: Shortlist) -> None:
        for each in shortlist.dropped:
            self.say(f"  {each.describe()}")
        if not shortlist.is_decided:
            sample = f"{shortlist.round.size:,} training images" if shortlist.round else "a sample"
            self.say(
                f"  The shortlist has room for {shortlist.length} of the {len(shortlist.remaining)} backbones below, "
                f"which are compared on {sample} next. The others will skip the rest of their images and fits."
            )

    @contextmanager
    def bars(self) -> Iterator[None]:
        with self._bars:
            yield

    def expect(self, activity: str, steps: int) -> None:
        if steps:
            if activity not in self._bar_ids:
                self._bar_ids[activity] = self._bars.add_task(activity)
            self._totals[activity] += steps
            self._bars.update(self._bar_ids[activity], total=self._totals[activity])

    def advance(self, activity: str, steps: int) -> None:
        self._bars.advance(self._bar_ids[activity], steps)
        # A log file gets no live bars.
        if self._is_log and time.monotonic() > self._last_log_line + _SECONDS_BETWEEN_LOG_LINES:
            self._last_log_line = time.monotonic()
            self.say("; ".join(f"{bar.description} {bar.completed:.0f}/{bar.total:.0f}" for bar in self._bars.tasks))
