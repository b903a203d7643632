"""The report of a study: its parts in order, as `report.html` and as lines for the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from libnbl.errors import printable
from libnbl.report.acceptance import acceptance_section
from libnbl.report.answer import answer
from libnbl.report.classes import classes_section
from libnbl.report.comparison import backbone_ranking, comparison, error_tables
from libnbl.report.galleries import galleries_section
from libnbl.report.image_files import write_image_files
from libnbl.report.method import data_notes, method
from libnbl.report.names import Names
from libnbl.report.savings import savings_section
from libnbl.report.section import Section
from libnbl.report.shortlist import shortlist_section
from libnbl.report.tags import tags_section
from libnbl.report.terminal import Display
from libnbl.report.thumbnails import read_thumbnails
from libnbl.report.unscored import unscored_section
from libnbl.results.folder import REPORT, OutputFolder
from libnbl.results.results import Results

MAX_BYTES = 4_800_000
# The most items of any list that the page shows. The first of these that keeps it small enough is used.
_ITEM_LIMITS = (1000, 300, 100, 50, 25, 12, 6, 3, 1)
_ROWS_IN_TERMINAL = 6
# The section on each label, for the targets whose labels are not classes.
_BY_LABEL = {"tags": tags_section}


class Report:
    """`extra` holds the sections that come from outside this package."""

    def __init__(self, results: Results, extra: Sequence[Section] = ()) -> None:
        self._results, self._names = results, (names := Names(results.record))
        self._extra = list(filter(None, [unscored_section(results, names), *extra]))
        self.answers = [answer(results, names, dataset) for dataset in results.curves]
        self.leading = [section for section in self._extra if section.leads]
        sections = []
        for dataset in results.record.datasets:
            parts = [
                savings_section,
                _BY_LABEL.get(results.record.datasets[dataset].target, classes_section),
                galleries_section,
                acceptance_section,
                data_notes,
                comparison,
                shortlist_section,
            ]
            sections += [
                part(results, names, dataset) for part in (parts if dataset in results.curves else [data_notes])
            ]
        sections += [backbone_ranking(results, names), *(section for section in self._extra if not section.leads)]
        self.sections = list(filter(None, [*sections, method(results, names)]))

    @property
    def summary(self) -> str:
        """The findings that open the page, as lines of plain text."""
        lines = [line for each in self.answers for line in (each.headline, *each.warnings, each.findings[0])]
        return "\n".join([*lines, *(line for section in self.leading for line in section.sentences)])

    @property
    def pictures(self) -> set[str]:
        """The `pixels_id` of each row that the page shows."""
        cards = (card for section in self.sections for gallery in section.galleries for card in gallery.cards)
        return {picture for card in cards for _, picture in card.pictures}

    def write(self, folder: OutputFolder) -> None:
        """Write the page with the folder's thumbnails, and each figure as PNG and PDF."""
        figures = [figure for section in (*self.leading, *self.sections) for figure in section.figures]
        write_image_files(folder, [*(each.figure for each in self.answers), *figures])
        folder.write_text(REPORT, self.html(read_thumbnails(folder)))

    def html(self, thumbnails: Mapping[str, str]) -> str:
        """Make the page, with those of its pictures that `thumbnails` has, as JPEG files in Base64."""
        for most in _ITEM_LIMITS:
            if len((page := self._html(thumbnails, most)).encode()) <= MAX_BYTES:
                break
        return page

    def _html(self, thumbnails: Mapping[str, str], most: int) -> str:
        def plain(value: Any) -> Any:
            if isinstance(value, Markup) or not isinstance(value, str):
                return value
            longest = max(400, 50 * most)
            return printable(value[:longest] + "…" * (len(value) > longest)).encode(errors="backslashreplace").decode()

        templates = Environment(
            loader=PackageLoader("libnbl.report", "."),
            autoescape=True,
            undefined=StrictUndefined,
            finalize=plain,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.globals |= {"most": most, "thumbnails": thumbnails, "zip": zip}
        template = templates.get_template("report.html")
        return template.render(report=self, record=self._results.record, problems=self._results.problems)

    def show(self, display: Display) -> None:
        """Print the best few pairs, the answer, and the findings of the extra sections that are not folded."""
        for dataset in self._results.curves:
            for table in shortlist_section(self._results, self._names, dataset).tables:
                display.grid(table)
            for table in error_tables(self._results, self._names, dataset):
                more = f" The report has all {len(table.rows):,} rows." * (len(table.rows) > _ROWS_IN_TERMINAL)
                display.grid(replace(table, rows=table.rows[:_ROWS_IN_TERMINAL], note=table.note + more))
        for table in (table for section in self.leading for table in section.tables[:1]):
            display.grid(table)
        lines = [line for each in self.answers for line in each.lines]
        for dataset in self._results.curves:
            lines += savings_section(self._results, self._names, dataset).sentences
        lines += [line for section in self._extra if not section.folded for line in section.sentences]
        for line in (*lines, *self._results.problems):
            display.say(line)
