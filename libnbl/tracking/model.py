"""A saved head as an MLflow model: its file, our loader's name, a signature and requirements. Nothing is pickled."""

import json
import platform
import shutil
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from libnbl.datasets.sequences import COLUMNS
from libnbl.hashing import digest_file
from libnbl.results.columns import columns_for
from libnbl.results.saved_head import SavedHead

# The packages whose versions can change a prediction. libnbl's own requirements bring the rest.
_PINNED = ("libnbl", "mlflow", "numpy", "pillow", "torch", "timm")
_PINNED_FOR_FAMILY = {"open_clip": "open-clip-torch", "hf": "transformers"}
_HEAD = "head.parquet"
_OTHER_FILES = ("MLmodel", "requirements.txt", "python_env.yaml", "conda.yaml")


def holds_model(folder: Path, head_file: Path) -> bool:
    """Tell whether a folder has all of a model's files, and this very head."""
    return all((folder / name).is_file() for name in _OTHER_FILES) and is_copy(folder / _HEAD, head_file)


def is_copy(copy: Path, file: Path) -> bool:
    return copy.is_file() and digest_file(copy) == digest_file(file)


def write_model(head_file: Path, folder: Path) -> list[Path]:
    """Write the model's files into an empty folder, and list them."""
    from mlflow.models import Model

    head, python = SavedHead.load(head_file), platform.python_version()
    shutil.copyfile(head_file, folder / _HEAD)
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in _requirements(head)))
    # JSON is valid YAML.
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(json.dumps(environment, indent=2))
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": _requirements(head)}]}
    (folder / "conda.yaml").write_text(json.dumps({"name": "libnbl", **conda}, indent=2))
    model = Model(signature=_signature(head))
    model.add_flavor(
        "python_function",
        loader_module="libnbl.study.prediction",
        data=_HEAD,
        env={"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
        python_version=python,
    )
    model.save(folder / "MLmodel")
    return sorted(folder.iterdir())


def _requirements(head: SavedHead) -> list[str]:
    recipe, lines = head.about["backbone"], []
    for name in filter(None, (*_PINNED, recipe and _PINNED_FOR_FAMILY.get(recipe["identity"]["family"]))):
        with suppress(PackageNotFoundError):
            lines.append(f"{name}=={version(name).partition('+')[0]}")  # No index has a build such as 2.14+cpu.
    return lines


def _signature(head: SavedHead) -> Any:
    """Describe the input and the output.

    MLflow refuses a plain list or array if the columns have names, and whole numbers if their type is double. So the
    columns have no names and take any type, unless the head needs to know which of them order its sequences.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    anything = AnyType()  # type: ignore[no-untyped-call]
    if head.about["backbone"]:
        inputs: list[Any] = [ColSpec("binary")]
    elif head.scorer.uses_sequences:
        inputs = [ColSpec(anything, name) for name in (*(head.about["columns"] or ["features"]), *COLUMNS)]
    else:
        inputs = [ColSpec(anything)] * head.scorer.width
    return ModelSignature(
        Schema(inputs), Schema([ColSpec(str(field.type), field.name) for field in columns_for(head).schema])
    )
