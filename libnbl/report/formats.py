"""Numbers and tables as the report prints them."""

from dataclasses import dataclass

from libnbl.analysis.advice import Candidate
from libnbl.analysis.intervals import Estimate
from libnbl.curves.fitting import NO_BACKBONE

BLANK = "\N{EN DASH}"


@dataclass(frozen=True)
class Grid:
    """The first `text_columns` are words, and the rest numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int
    note: str = ""

    def without_blank_columns(self) -> "Grid":
        kept = [place for place in range(len(self.header)) if any(row[place] != BLANK for row in self.rows)]
        rows = [[row[place] for place in kept] for row in self.rows]
        text_columns = sum(place < self.text_columns for place in kept)
        return Grid(self.title, [self.header[place] for place in kept], rows, text_columns, self.note)


def percent(estimate: Estimate) -> str:
    return f"{100 * estimate.value:.1f} ({100 * estimate.low:.1f} to {100 * estimate.high:.1f})"


def in_percent(estimate: Estimate) -> str:
    """For a sentence."""
    return percent(estimate).replace(" (", " % (", 1)


def candidate_name(candidate: Candidate) -> str:
    backbone, head = candidate
    return head if backbone == NO_BACKBONE else f"{head} on {backbone}"


def rounded(value: float, digits: int = 3) -> str:
    """To significant digits, with an exponent only where plain digits would be long."""
    value = float(f"{value:.{digits}g}")
    if value and not 1e-3 <= abs(value) < 1e7:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:g}"


def size_range(estimate: Estimate) -> str:
    return f"{rounded(estimate.value, 2)} ({estimate.low:,.0f} to {estimate.high:,.0f})"


def exponent(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"
