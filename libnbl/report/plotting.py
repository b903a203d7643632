"""What all figures share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs stays text.
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4,
}
# Okabe and Ito's palette, with a marker per series so that colour is never the only cue.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>PX"
WIDTH = 4.4


@dataclass(frozen=True)
class Drawing:
    section: str
    filename: str
    caption: str
    figure: Figure
    is_wide: bool = False


def short(name: str, width: int = 42) -> str:
    """The end of a path or a model's name says more than its start."""
    return name if len(name) <= width else f"…{name[1 - width :]}"


def look(place: int) -> dict[str, Any]:
    return {"color": COLOURS[place % len(COLOURS)], "marker": _MARKERS[place % len(_MARKERS)]}


def plain_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.4 else (1,), numticks=8 if decades < 4 else 5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}" if 0.001 <= value < 1e6 else f"{value:.0e}"))
