"""A saved head as an MLflow model: its file, our loader's name, a signature and requirements. Nothing is pickled."""

import json
import platform
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from libnbl.hashing import digest_file

_HEAD = "head.parquet"
_OTHER_FILES = ("MLmodel", "requirements.txt", "python_env.yaml", "conda.yaml")


class Model(NamedTuple):
    """The file of a saved `head`, and what MLflow is told about it.

    A column of the `inputs` or `outputs` has a type and a name. None stands for any type, and for no name.
    """

    head: Path
    requirements: list[str]
    inputs: list[tuple[str | None, str | None]]
    outputs: list[tuple[str, str]]


def holds_model(folder: Path, head_file: Path) -> bool:
    """Tell whether a folder has all of a model's files, and this very head."""
    return all((folder / name).is_file() for name in _OTHER_FILES) and is_copy(folder / _HEAD, head_file)


def is_copy(copy: Path, file: Path) -> bool:
    return copy.is_file() and digest_file(copy) == digest_file(file)


def write_model(model: Model, folder: Path) -> list[Path]:
    """Write the model's files into an empty folder, and list them."""
    from mlflow import models

    python = platform.python_version()
    shutil.copyfile(model.head, folder / _HEAD)
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in model.requirements))
    # JSON is valid YAML.
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(json.dumps(environment, indent=2))
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": model.requirements}]}
    (folder / "conda.yaml").write_text(json.dumps({"name": "libnbl", **conda}, indent=2))
    written = models.Model(signature=models.ModelSignature(_schema(model.inputs), _schema(model.outputs)))
    written.add_flavor(
        "python_function",
        loader_module="libnbl.study.prediction",
        data=_HEAD,
        env={"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
        python_version=python,
    )
    written.save(folder / "MLmodel")
    return sorted(folder.iterdir())


def _schema(columns: Iterable[tuple[str | None, str | None]]) -> Any:
    from mlflow.types.schema import AnyType, ColSpec, Schema

    return Schema([ColSpec(kind or AnyType(), name) for kind, name in columns])  # type: ignore[no-untyped-call]
