"""From a study file, a preset or a `Study`, with the command line's changes, to a checked `Study`."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import ValidationError

from libnbl.config.keys import DATASET_KEYS, DatasetSpec, Simulation, StudyKeys, as_table, check_values, explain
from libnbl.config.placement import input_base
from libnbl.config.study import Study
from libnbl.errors import InputError, unknown_name
from libnbl.files import expand_home
from libnbl.locations import is_file

PRESETS = Path(__file__).with_name("presets")
_MAX_STUDY_BYTES = 1_000_000
_MAX_DOTS_IN_A_LINE = 1000  # The parser's time grows as the square of a dotted key's length.


def load_study(
    source: Study | str | os.PathLike[str] | None,
    datasets: Sequence[Any] = (),
    backbones: Sequence[Any] = (),
    settings: Sequence[str] | Mapping[str, Any] = (),
) -> Study:
    """Load a study, replace its datasets and backbones if any are given, and change the keys in `settings`.

    A path is relative to where it was written: the study file's folder, or else the current one.
    """
    path, written = None, {}
    if isinstance(source, Study):
        written = source.model_dump(exclude_unset=True)
        for table, spec in zip(written.get("datasets", ()), source.datasets, strict=True):
            table["label"] = spec.label  # It came from the name as typed, which is now a full path.
    elif source:
        path = _study_file(os.fspath(source))
        written = {"name": path.stem} | _read(path)
    changed = dict(written)
    for key, value in settings.items() if isinstance(settings, Mapping) else map(_parse_setting, settings):
        _apply(changed, key, value)
    for key, names in (("datasets", datasets), ("backbones", backbones)):
        if names:
            # A name that the study already has keeps its table.
            known = {_label(entry): entry for entry in _entries(changed, key)}
            changed[key] = [known.get(name, name) if isinstance(name, str) else name for name in names]
    try:
        keys = StudyKeys.model_validate(changed)
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error)}" if path else explain(error)) from error

    def base(key: str, label: str) -> Path:
        labels = [[_label(entry) for entry in _entries(table, key)] for table in (written, changed)]
        return input_base() / path.parent if path and all(label in each for each in labels) else input_base()

    def images_base(spec: DatasetSpec) -> Path:
        tables = [written, *map(as_table, _entries(written, "datasets"))]
        is_written = any(isinstance(table, dict) and table.get("images") == spec.images for table in tables)
        return input_base() / path.parent if path and is_written else input_base()

    located = {
        "datasets": [spec.located(base("datasets", spec.label), images_base(spec)) for spec in keys.datasets],
        "backbones": [spec.located(base("backbones", spec.label)) for spec in keys.backbones],
    }
    if path and "heads" in written and changed["heads"] is written["heads"]:
        located["heads"] = [spec.located(input_base() / path.parent) for spec in keys.heads]
    _check_overrides(keys, written)
    return Study(**{name: getattr(keys, name) for name in keys.model_fields_set} | located)


def defining_file(source: Study | str | os.PathLike[str] | None, study: Study) -> Path | None:
    """Give the study's file, if every dataset of the study is written in it."""
    if not source or isinstance(source, Study):
        return None
    path = _study_file(os.fspath(source))
    written = set(map(_label, _entries(_read(path), "datasets")))
    return path.resolve() if all(spec.label in written for spec in study.datasets) else None


def _study_file(source: str) -> Path:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    path = expand_home(source)
    if is_file(path):
        return path
    if source in presets:
        return presets[source]
    if path.is_dir():
        raise InputError(f"{source} is a folder, not a study file; for images, give --dataset {source}")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"the study file {source} does not exist")
    raise unknown_name("study", source, [*presets, *map(str, Path().glob("*.toml"))])


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_STUDY_BYTES:
        raise InputError(f"{path} is past the limit of {_MAX_STUDY_BYTES:,} bytes for a study file")
    try:
        return _parse_toml(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {str(error)[:200]}") from error


def _parse_toml(text: str) -> dict[str, Any]:
    if any(line.count(".") > _MAX_DOTS_IN_A_LINE for line in text.split("\n")):
        raise InputError(f"a line is past the limit of {_MAX_DOTS_IN_A_LINE:,} dots")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise InputError("its brackets are nested too deeply") from None
    check_values(table)
    return table


def _entries(table: dict[str, Any], key: str) -> Sequence[Any]:
    entries = table.get(key, StudyKeys.model_fields[key].default)
    return entries if isinstance(entries, list | tuple) else []


def _label(entry: Any) -> str:
    table = as_table(entry)
    return str(table.get("label", table.get("name")) if isinstance(table, dict) else table)


def _parse_setting(setting: str) -> tuple[str, Any]:
    """Read KEY=VALUE, where the value is TOML, but text needs no quotes and a list no brackets."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {setting[:80]!r}")
    fields = DatasetSpec.model_fields | StudyKeys.model_fields
    field = (fields | {f"simulation.{name}": field for name, field in Simulation.model_fields.items()}).get(key)
    kinds = _outer_types(field.annotation) if field else set()
    value = _parse_value(text)
    if isinstance(value, list) or not kinds & {str, tuple}:
        return key, value

    def parse_item(item: str) -> Any:
        """A label or a column that looks like a number or a truth value stays as it was typed."""
        value = _parse_value(item)
        return item if key.endswith(("_labels", "_columns", "_column")) and not isinstance(value, str) else value

    if tuple in kinds and (str not in kinds or ("," in text and value == text)):
        items = (
            [value] if isinstance(value, dict) else [parse_item(each.strip()) for each in text.strip("[]").split(",")]
        )
        return key, items
    return key, value if isinstance(value, str) else text


def _outer_types(annotation: Any) -> set[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return set().union(*map(_outer_types, arguments[:1] if origin is Annotated else arguments))
    return {origin or annotation}


def _parse_value(text: str) -> Any:
    try:
        return _parse_toml(f"value = {text}")["value"]
    except ValueError:
        return text


def _apply(table: dict[str, Any], key: str, value: Any) -> None:
    outer, dot, inner = key.partition(".")
    if dot and not isinstance(table.get(outer, {}), dict):
        raise InputError(f"--set {key}: set {outer} as a whole")
    table[outer] = {**table.get(outer, {}), inner: value} if dot else value
    if key in ("sizes", "shots"):
        table.pop("shots" if key == "sizes" else "sizes", None)
    if key in DATASET_KEYS and "datasets" in table:  # The command line wins over a dataset's own table.
        table["datasets"] = [
            entry | {key: value} if isinstance(entry, dict) else entry for entry in _entries(table, "datasets")
        ]


def _check_overrides(study: StudyKeys, written: dict[str, Any]) -> None:
    """An override may name what the command line removed, but not what the study never had."""
    for kind in ("head", "backbone", "dataset"):
        labels = [entry.label for entry in getattr(study, f"{kind}s")] + [*map(_label, _entries(written, f"{kind}s"))]
        labels += [profile.name for profile in study.profiles if kind == "dataset"]
        for override in study.overrides:
            if (name := getattr(override, kind)) is not None and name not in labels:
                unknown = unknown_name(kind, name, dict.fromkeys(labels))
                raise InputError(f"an override must name one of this study's {kind}s: {unknown}")
