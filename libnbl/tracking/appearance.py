"""How a study looks in MLflow's web UI: short names, its description, and a saved view of the mean curves."""

import json
import re

_VIEW_KEY = "nbl-mean-curves"
_CHARTED = ("error", "balanced_error", "mean_average_precision", "log_loss", "ece", "m_converged")
# The UI's own saved-view format. It draws its usual charts for the other metrics, and hides those that are empty.
_VIEW = {
    "searchFilter": "tags.kind = 'mean' and tags.outdated IS NULL",
    "runsHiddenMode": "FIRST_20_RUNS",
    "isAccordionReordered": True,
    "compareRunSections": [
        {"uuid": "curves", "name": "Learning curves", "display": True, "isReordered": True, "columns": 2}
    ],
    "compareRunCharts": [
        {
            "uuid": metric,
            "type": "LINE",
            "metricSectionId": "curves",
            "metricKey": metric,
            "xAxisKey": "step",
            "xAxisScaleType": "log",
            "scaleType": "linear",
            "lineSmoothness": 0,
            "displayPoints": True,
            "runsCountToCompare": 20,
        }
        for metric in _CHARTED
    ],
}
EXPERIMENT_TAGS = {
    # Without a kind, the UI may take the experiment for a GenAI application.
    "mlflow.experimentKind": "custom_model_development",
    f"mlflow.sharedViewState.{_VIEW_KEY}": json.dumps(
        {"name": "Mean curves", "createdAt": 1, "state": json.dumps(_VIEW)}
    ),
}
_LONGEST_NOTE = 5000  # The limit of older servers.


def curves_page(experiment_id: str) -> str:
    """Return the path, on an MLflow server, of the page that charts an experiment's mean curves."""
    query = f"viewStateShareKey={_VIEW_KEY}&compareRunsMode=CHART&workflowType=machine_learning"
    return f"/#/experiments/{experiment_id}/runs?{query}"


def short_name(label: str) -> str:
    """Drop the prefix and the folders from a dataset's or backbone's label: `folder:/data/cats` becomes `cats`."""
    return re.split(r"[/\\]", label.split(":", 1)[-1].rstrip("/\\"))[-1] or label


def as_markdown(text: str) -> str:
    """Turn plain text into Markdown that shows the same characters, with a paragraph for each line."""
    # Unlike a backslash, a character reference works for every symbol, and also stops HTML, links and emoji.
    symbols = r"[\\`*_<>\[\]#|~$&@]|:(?! )|^[-+=]|^\d(?=\d*[.)])|(?<=www)\."
    lines = [re.sub(symbols, lambda found: f"&#{ord(found[0])};", line.strip()) for line in text.splitlines()]
    note = "\n\n".join(filter(None, lines))
    return note if len(note) <= _LONGEST_NOTE else re.sub(r"&#?\d*$", "", note[: _LONGEST_NOTE - 1]) + "…"
