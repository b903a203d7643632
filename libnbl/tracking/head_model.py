"""Describes a saved head to MLflow: the packages that it needs, and its input and output."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from libnbl.datasets.sequences import COLUMNS
from libnbl.results.columns import columns_for
from libnbl.results.saved_head import SavedHead
from libnbl.tracking.model import Model

# The packages whose versions can change a prediction. libnbl's own requirements bring the rest.
_PINNED = ("libnbl", "mlflow", "numpy", "pillow", "torch", "timm")
_PINNED_FOR_FAMILY = {"open_clip": "open-clip-torch", "hf": "transformers"}


def model_of(head_file: Path) -> Model:
    head = SavedHead.load(head_file)
    outputs = [(str(field.type), field.name) for field in columns_for(head).schema]
    return Model(head_file, _requirements(head), _inputs(head), outputs)


def _requirements(head: SavedHead) -> list[str]:
    recipe, lines = head.about["backbone"], []
    for name in filter(None, (*_PINNED, recipe and _PINNED_FOR_FAMILY.get(recipe["identity"]["family"]))):
        with suppress(PackageNotFoundError):
            lines.append(f"{name}=={version(name).partition('+')[0]}")  # No index has a build such as 2.14+cpu.
    return lines


def _inputs(head: SavedHead) -> list[tuple[str | None, str | None]]:
    """List the input's columns.

    MLflow refuses a plain list or array if the columns have names, and whole numbers if their type is double. So the
    columns have no names and take any type, unless the head needs to know which of them order its sequences.
    """
    if head.about["backbone"]:
        return [("binary", None)]
    if head.scorer.uses_sequences:
        return [(None, name) for name in (*(head.about["columns"] or ["features"]), *COLUMNS)]
    return [(None, None)] * head.scorer.width
