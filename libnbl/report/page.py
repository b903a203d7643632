"""`report.html` and `figures/`."""

import base64
import warnings
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from libnbl.files import is_safe_name, replacing
from libnbl.report.findings import findings
from libnbl.report.sections import full_grids, page_grids
from libnbl.report.tables import Tables

_KINDS = ("curves", "backbones", "diagnostics", "simulation", "bounds", "theory")


def write_report(out: Path, tables: Tables) -> Path:
    tables = tables.for_reading
    templates = Environment(loader=PackageLoader("libnbl.report", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("report.html").render(
        record=tables.record,
        findings=findings(tables),
        problems=tables.problems(),
        grids=page_grids(tables),
        full_grids=full_grids(tables),
        sections=_save_figures(out / "figures", tables),
    )
    path = out / "report.html"
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path


def _save_figures(folder: Path, tables: Tables) -> dict[str, list[dict[str, object]]]:
    from matplotlib import style

    from libnbl.report.figures import drawings
    from libnbl.report.plotting import STYLE

    folder.mkdir(exist_ok=True)
    outdated = {path for path in folder.iterdir() if is_safe_name(path.stem, *_KINDS)}
    sections: dict[str, list[dict[str, object]]] = {}
    with style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for drawing in drawings(tables):
            png, pdf = (folder / f"{drawing.filename}.{suffix}" for suffix in ("png", "pdf"))
            drawing.figure.savefig(png, dpi=200)
            drawing.figure.set_layout_engine("none")  # Laid out once for both files.
            drawing.figure.savefig(pdf, metadata={"CreationDate": None})
            outdated -= {png, pdf}
            shown = {
                "caption": drawing.caption,
                "wide": drawing.is_wide,
                "png": base64.b64encode(png.read_bytes()).decode(),
            }
            sections.setdefault(drawing.section, []).append(shown)
    for path in outdated:
        path.unlink()
    return sections
