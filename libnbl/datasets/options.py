"""The keys of a study that say how to read one dataset's rows and labels."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from libnbl.errors import InputError


def _as_name(value: object) -> object:
    """Let a column or a label that is called 3 be written without quotes."""
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


_Name = Annotated[str, BeforeValidator(_as_name)]
_Names = Annotated[tuple[_Name, ...], BeforeValidator(_as_list)]

LABEL_KEYS = ("ignore_labels", "literal_labels", "tag_separator")
COLUMN_KEYS = ("label_column", "split_column", "group_column", "ignore_columns")
_SOURCE_KEYS = (*LABEL_KEYS, *COLUMN_KEYS, "images", "image_column", "feature_columns", "class_level")


class ReadOptions(BaseModel):
    """Each key overrides a guess that a reader would otherwise make. None leaves the guess to the reader."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    images: _Name | None = None
    label_column: _Name | Annotated[tuple[_Name, ...], Field(min_length=1)] | None = None
    image_column: _Name | None = None
    split_column: _Name | None = None
    group_column: _Name | None = None
    feature_columns: _Names | None = None
    ignore_columns: _Names | None = None
    ignore_labels: _Names | None = None
    extra_labels: _Names | None = None
    literal_labels: bool | None = None
    tag_separator: str | None = None
    class_level: Literal["top", "leaf"] | None = None

    @property
    def asks_for_tags(self) -> bool:
        return bool(self.tag_separator) or isinstance(self.label_column, tuple)


def refuse_other_keys(options: ReadOptions, honoured: tuple[str, ...], source: object, kind: str) -> None:
    """Refuse any key that is set although this kind of source has no use for it."""
    for key in _SOURCE_KEYS:
        if key not in honoured and getattr(options, key) is not None:
            instead = ", or take groups from the file names with group_pattern" if key == "group_column" else ""
            raise InputError(f"{key} does not apply to {source}, which is {kind}; remove the key{instead}")
