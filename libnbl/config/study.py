"""What to compute: a study that is whole and valid once it is built."""

from collections import Counter
from math import inf
from typing import Any, Self

from pydantic import ValidationError, ValidationInfo, field_validator, model_validator

from libnbl.backbones import BackboneSpec
from libnbl.config.keys import DatasetSpec, HeadSpec, Profile, StudyKeys, explain
from libnbl.config.placement import input_base
from libnbl.datasets import holds_images
from libnbl.errors import InputError
from libnbl.heads import make_head
from libnbl.heads.head import Head

_MAX_NAME_BYTES = 255


class Study(StudyKeys):
    """The datasets, backbones, heads, sizes and seeds to compare. libnbl fits every combination.

    The parameters are the keys of a study file; `docs/studies.md` lists them all. Relative paths start from the
    current folder. A study that cannot be run raises `InputError`.

    Parameters
    ----------
    datasets : list of str, path or dict
        Folders of images, label tables, `parquet:PATH`, `features:PATH`, or the names of built-in datasets. A dict
        has the `name` and the keys that say how to read that dataset.
    backbones : list of str or dict, default: CLIP ViT-B/32 and DINOv2 ViT-S/14
        The frozen networks that turn images into features.
    heads : list of str or dict, default=["nb", "lr-cv", "auto"]
        The classifiers, which may be `python:MODULE.Class`. A dict has the `name` and the head's parameters.
    sizes, shots : list of int, optional
        The numbers of labels to try, in all or per class. The default runs from one label per class to all rows.
    seeds : int, default=5
        The number of subsets drawn at each size.
    shortlist : int, optional
        How many backbones get the full study on each dataset. The others are dropped after a sample of the images.
    sampling : "stratified", "uniform" or "active", default="stratified"
        How the subsets are drawn. "active" takes the labels that `nbl suggest` would have asked for.
    metric : "auto", "error" or "balanced_error", default="auto"
        What ranks, chooses and is forecast. "auto" takes the balanced error when the classes are very unequal.
    name : str, optional
        Names the default output folder and the MLflow experiment. The default is the datasets' name.

    Examples
    --------
    >>> from libnbl import Study
    >>> study = Study(datasets=["digits"], backbones=["pixels"], heads=["nb", {"name": "lr", "C": 0.2}], seeds=2)
    >>> study.name, [head.label for head in study.heads]
    ('digits', ['nb', 'lr'])
    """

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(error) from None

    @field_validator("datasets")
    @classmethod
    def _locate_datasets(cls, specs: tuple[DatasetSpec, ...]) -> tuple[DatasetSpec, ...]:
        return tuple(spec.located(input_base(), input_base()) for spec in specs)

    @field_validator("backbones")
    @classmethod
    def _locate_backbones(cls, specs: tuple[BackboneSpec, ...], info: ValidationInfo) -> tuple[BackboneSpec, ...]:
        if not any(holds_images(spec.name) for spec in info.data.get("datasets", ())):
            return ()
        if not specs:
            raise InputError("images need a backbone; give --backbone, or backbones in the study file")
        return tuple(spec.located(input_base()) for spec in specs)

    @field_validator("heads")
    @classmethod
    def _locate_heads(cls, specs: tuple[HeadSpec, ...]) -> tuple[HeadSpec, ...]:
        return tuple(spec.located(input_base()) for spec in specs)

    @field_validator("evaluation")
    @classmethod
    def _hold_out_for_bounds(cls, evaluation: str, info: ValidationInfo) -> str:
        return "holdout" if evaluation == "auto" and info.data.get("bounds") else evaluation

    @field_validator("evaluation")
    @classmethod
    def _hold_out_for_shortlist(cls, evaluation: str, info: ValidationInfo) -> str:
        if len(info.data.get("backbones", ())) <= (info.data.get("shortlist") or inf):
            return evaluation
        if evaluation == "cross-validation":
            raise InputError(
                "cross-validation would score the rows that chose the shortlist, and so flatter the error; "
                "leave evaluation at auto, or leave out shortlist"
            )
        return "holdout"

    @field_validator("metric")
    @classmethod
    def _plain_error_for_bounds(cls, metric: str, info: ValidationInfo) -> str:
        if metric == "balanced_error" and info.data.get("bounds"):
            raise InputError("the bounds hold for the plain error; leave metric at its default")
        return "error" if info.data.get("bounds") else metric

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if "/" in self.name or self.name.startswith(".") or len(self.name.encode()) > _MAX_NAME_BYTES:
            raise InputError(
                f"the name {self.name!r} names a folder, so it cannot have /, start with a dot "
                f"or pass {_MAX_NAME_BYTES} bytes"
            )
        if self.sizes and self.shots:
            raise InputError("give sizes or shots, not both")
        if self.bounds and (self.sampling != "uniform" or self.evaluation == "cross-validation" or self.shots):
            raise InputError(
                "the bounds need uniform sampling by sizes, and a held-out test set; leave those to their defaults"
            )
        if self.simulation and self.uses_pool:
            raise InputError("the simulation has no unlabelled pool for semi or auto")
        if not self.datasets and not self.simulation:
            raise InputError("there is no dataset; give --dataset, or datasets in the study file")
        for kind in ("datasets", "backbones", "heads"):
            for label, count in Counter(entry.label for entry in getattr(self, kind)).items():
                if count > 1:
                    raise InputError(f"{count} {kind} are called {label!r}; give each its own label")
        for head in self.heads:
            self.make_head(head)
            for override in self.overrides:
                if override.head == head.label:
                    make_head(head.name, (head.model_extra or {}) | (override.model_extra or {}))
        return self

    def make_head(
        self, head: HeadSpec, *, backbone: str | None = None, datasets: tuple[str, ...] = (), metric: str = "error"
    ) -> Head:
        """Build the head with the overrides for this backbone and any of these dataset names. The last one wins.

        For the balanced error, a head that takes `class_weight` gets "balanced", unless the study sets it.
        """
        parameters: dict[str, Any] = dict(head.model_extra or {})
        for override in self.overrides:
            if (
                override.head == head.label
                and override.backbone in (None, backbone)
                and override.dataset in (None, *datasets)
            ):
                parameters |= override.model_extra or {}
        made = make_head(head.name, parameters)
        if metric == "balanced_error" and "class_weight" not in parameters and made.takes_class_weight:
            return make_head(head.name, parameters | {"class_weight": "balanced"})
        return made

    @property
    def uses_pool(self) -> bool:
        """Whether any head learns from unlabelled rows."""
        return any(self.make_head(head).uses_pool for head in self.heads)

    @property
    def uses_names(self) -> bool:
        """Whether a head, or the choice of labels, has a use for class names."""
        return self.sampling == "active" or any(self.make_head(head).uses_names for head in self.heads)

    def profile_for(self, class_count: int) -> Profile | None:
        """Find the profile whose class count is nearest."""
        return min(self.profiles, key=lambda profile: abs(profile.classes - class_count), default=None)
