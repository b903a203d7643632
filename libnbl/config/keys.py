"""The keys of a study, as frozen models that refuse unknown keys. Checking them reads no file and imports no code."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from libnbl.analysis.metric import Metric
from libnbl.backbones import BackboneSpec, Precision
from libnbl.backbones.backbone import PreprocessingName
from libnbl.backbones.text import in_words
from libnbl.curves.subsets import Sampling
from libnbl.datasets import full_name
from libnbl.datasets.images import ImageOptions
from libnbl.datasets.options import ReadOptions
from libnbl.errors import InputError, unknown_name
from libnbl.files import expand_home
from libnbl.heads.imported import FOLDER_KEY, PREFIX

MAX_SEEDS = 10_000
_MAX_DEPTH, _MAX_TEXT = 20, 4096
_DEFAULT_HEADS = ("nb", "lr-cv", "auto")
# Labelling uses the first, which has a text tower.
_DEFAULT_BACKBONES = (
    "open_clip:ViT-B-32-quickgelu:openai",
    {"name": "timm:vit_small_patch14_dinov2.lvd142m", "input_size": 224},
)

Count = Annotated[int, Field(ge=1, strict=True)]
Counts = Annotated[tuple[Count, ...], Field(min_length=1, max_length=500)]


def as_table(entry: Any) -> Any:
    """A dataset, backbone or head may be given as its name alone, which in Python may be a path."""
    entry = {"name": entry} if isinstance(entry, str | os.PathLike) else entry
    has_path = isinstance(entry, dict) and isinstance(entry.get("name"), os.PathLike)
    return entry | {"name": os.fspath(entry["name"])} if has_path else entry


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Named(Model):
    name: str
    label: str = Field(default_factory=lambda given: given.get("name", ""), min_length=1)


def _as_class_names(given: Any) -> Any:
    """A list of labels, or text with commas, stands for each with its own words. A number needs no quotes."""
    if isinstance(given, str):
        given = list(filter(None, map(str.strip, given.strip("[]").split(","))))
    if isinstance(given, list | tuple):
        given = {label: in_words(str(label)) for label in given}
    return {str(label): words for label, words in given.items()} if isinstance(given, dict) else given


class DatasetSpec(Named, ReadOptions, ImageOptions):
    sizes: Counts | None = None
    group_pattern: str | None = Field(None, max_length=1000)
    find_copies: bool | None = None
    class_names: Annotated[dict[str, str], BeforeValidator(_as_class_names)] | None = None

    def __hash__(self) -> int:
        return hash((self.name, self.label))

    def located(self, base: Path, images_base: Path) -> "DatasetSpec":
        """Make the paths absolute. If `images` is not found from its base, it is looked for beside the table."""
        changes: dict[str, Any] = {"name": full_name(self.name, base)}
        if self.extra_labels:  # From the same base or, failing that, from the current folder.
            changes["extra_labels"] = tuple(
                str(path if (path := base / expand_home(name)).exists() else expand_home(name).absolute())
                for name in self.extra_labels
            )
        if self.images is not None and (images := images_base / expand_home(self.images)).is_dir():
            changes["images"] = str(images)
        return self.model_copy(update=changes)


# Given at the top of a study, one of these holds for every dataset that does not set it.
DATASET_KEYS = DatasetSpec.model_fields.keys() - {"name", "label", "sizes"}


class HeadSpec(Named):
    """A head's name and label. Any other key is a parameter of the head. `python:MODULE.Class` is labelled `Class`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    label: str = Field(
        default_factory=lambda given: re.sub(rf"^{PREFIX}.*\.(?=.)", "", given.get("name", "")), min_length=1
    )

    def located(self, base: Path) -> "HeadSpec":
        """Have a head that names a module look for it in `base` first, or in the folder that it gives."""
        if not self.name.startswith(PREFIX):
            return self
        return self.model_copy(update={FOLDER_KEY: str(base / expand_home(str(getattr(self, FOLDER_KEY, ""))))})


class Override(Model):
    """Parameters of one head, for one backbone or dataset. With neither named, they hold for all."""

    model_config = ConfigDict(frozen=True, extra="allow")

    head: str
    backbone: str | None = None
    dataset: str | None = None


class Profile(Model):
    """Settings for every dataset whose class count is nearer to `classes` than to another profile's."""

    name: str
    classes: Count
    sizes: Counts


class Simulation(Model):
    classes: Annotated[tuple[Annotated[Count, Field(ge=2, le=16)], ...], Field(min_length=1)]
    dimensions: Annotated[tuple[Annotated[Count, Field(le=4096)], ...], Field(min_length=1)]
    tolerance: float = Field(0.01, gt=0, lt=1)
    test_rows: Count = Field(10_000, le=100_000)


def _default_name(given: dict[str, Any]) -> str:
    paths = [Path(spec.name.rpartition(":")[2]).resolve() for spec in given.get("datasets", ())]
    names = "-".join((path.name if path.is_dir() else path.stem).lstrip(".") for path in paths)
    return names.encode(errors="replace")[:200].decode(errors="ignore")[:100] or "study"


class StudyKeys(Model):
    """A study as it is written down, in a study file or in `study.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    datasets: tuple[Annotated[DatasetSpec, BeforeValidator(as_table)], ...] = ()
    name: str = Field(default_factory=_default_name, min_length=1, max_length=200)
    backbones: tuple[Annotated[BackboneSpec, BeforeValidator(as_table)], ...] = _DEFAULT_BACKBONES  # type: ignore[assignment]
    heads: tuple[Annotated[HeadSpec, BeforeValidator(as_table)], ...] = Field(_DEFAULT_HEADS, min_length=1)  # type: ignore[arg-type]
    sizes: Counts | None = None
    shots: Counts | None = None
    seeds: Count = Field(5, le=MAX_SEEDS)
    shortlist: Count | None = None
    bounds: bool = False
    sampling: Sampling = Field(default_factory=lambda given: "uniform" if given.get("bounds") else "stratified")
    preprocessing: PreprocessingName = "auto"
    precision: Precision | Literal["auto"] = "auto"
    skip_unreadable: bool = False
    evaluation: Literal["auto", "holdout", "cross-validation"] = "auto"
    metric: Metric | Literal["auto"] = "auto"
    target_error: float | None = Field(None, gt=0, lt=1)
    profiles: tuple[Profile, ...] = ()
    overrides: tuple[Override, ...] = ()
    simulation: Simulation | None = None

    @model_validator(mode="before")
    @classmethod
    def _share_dataset_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in given.items()}
        check_values(given)
        shared = {key: value for key, value in given.items() if key in DATASET_KEYS and value is not None}
        keys = {key: value for key, value in given.items() if key not in DATASET_KEYS}
        if shared and isinstance(keys.get("datasets"), list | tuple):
            tables = (as_table(entry) for entry in keys["datasets"])
            tables = (entry.model_dump(exclude_none=True) if isinstance(entry, Named) else entry for entry in tables)
            keys["datasets"] = [shared | entry if isinstance(entry, dict) else entry for entry in tables]
        return keys


def check_values(value: Any, where: str = "the study", depth: int = 0) -> None:
    """Refuse values that no study needs, and on which a path, a message or a parser would fail."""
    if depth > _MAX_DEPTH:
        raise InputError(f"{where} is nested past the limit of {_MAX_DEPTH} levels")
    if isinstance(value, dict):
        for key, inner in value.items():
            check_values(key, "a key")
            check_values(inner, where if depth else str(key), depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value:
            check_values(inner, where, depth + 1)
    elif isinstance(value, int) and value.bit_length() > 63:
        raise InputError(f"{where} has a whole number past the limit of 64 bits")
    elif isinstance(value, str) and len(value) > _MAX_TEXT:
        raise InputError(f"{where} has text past the limit of {_MAX_TEXT:,} characters")
    elif isinstance(value, str) and re.search(r"[\x00-\x1f\x7f]", value):
        raise InputError(
            f"{where} has a control character in {value[:80]!r}; in TOML, put text with backslashes in single quotes"
        )


def explain(error: ValidationError) -> InputError:
    """Turn pydantic's list of problems into one line about the likeliest cause."""
    # A misspelt key is the likelier cause of whatever else is missing.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    location = first["loc"]
    if first["type"] == "value_error":
        return InputError(str(first["ctx"]["error"]))
    if first["type"] == "extra_forbidden":
        tables: dict[object, type[BaseModel]] = {
            "datasets": DatasetSpec,
            "backbones": BackboneSpec,
            "profiles": Profile,
            "simulation": Simulation,
        }
        valid = tables[location[0]].model_fields if location[1:] else [*StudyKeys.model_fields, *sorted(DATASET_KEYS)]
        return unknown_name("key", str(location[-1]), valid)
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
    if first["type"] == "missing":
        return InputError(f"{where} is missing")
    expected = first["msg"].replace("a valid tuple", "a list").replace("Tuple", "Input")
    expected = expected.replace(" after validation", "").removeprefix("Input ")
    return InputError(f"{where}: {expected}; got {str(first['input'])[:80]!r}")
