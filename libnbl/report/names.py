"""Short names for datasets and backbones, and the words for a dataset's rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from libnbl.analysis.advice import Candidate
from libnbl.curves.fitting import NO_BACKBONE
from libnbl.results.record import Record

_FAMILIES = {"dinov2": "DINOv2 ", "dinov3": "DINOv3 ", "clip": "CLIP ", "siglip": "SigLIP "}


class Names:
    """A label that the user chose is kept. So is one whose short form would also stand for another."""

    def __init__(self, record: Record) -> None:
        self._record, study = record, record.study
        chosen = {spec.label for spec in study.backbones if not spec.name.endswith(PurePosixPath(spec.label).name)}
        paths = [spec.label for spec in study.datasets if spec.name.endswith(_last_part(spec.label))]
        backbones = [label for label in record.tried_backbones if label not in chosen]
        self._datasets = _shortened(paths, record.datasets, _last_part)
        self._backbones = _shortened(backbones, chosen, _last_part) | _shortened(backbones, chosen, _model_name)

    def dataset(self, label: str) -> str:
        return self._datasets.get(label, label)

    def backbone(self, label: str) -> str:
        return self._backbones.get(label, label)

    def pair(self, candidate: Candidate) -> str:
        """Name a backbone with a head, as in `lr on ResNet-50`."""
        backbone, head = candidate
        return head if backbone == NO_BACKBONE else f"{head} on {self.backbone(backbone)}"

    def features(self, dataset: str, backbone: str) -> str:
        """Name a feature set, as in `ResNet-50 on photos`."""
        name = self.dataset(dataset)
        return name if backbone == NO_BACKBONE else f"{self.backbone(backbone)} on {name}"

    def size_unit(self, dataset: str) -> str:
        """Say what the sizes of a dataset's learning curves count."""
        return "sequences" if self._record.datasets[dataset].test_lengths else "labels"

    def row_noun(self, dataset: str) -> str:
        """Say what a dataset's rows are, in the plural."""
        if self._record.datasets[dataset].test_lengths:
            return "tokens"
        is_table = any((each.dataset, each.backbone) == (dataset, NO_BACKBONE) for each in self._record.feature_sets)
        return "rows" if is_table else "images"


def _shortened(labels: Iterable[str], others: Iterable[str], shorten: Callable[[str], str]) -> dict[str, str]:
    short = {label: shorten(label) for label in labels}
    uses = Counter([*short.values(), *(label for label in others if label not in short)])
    return {label: name for label, name in short.items() if name and uses[name] == 1}


def _last_part(label: str) -> str:
    return PurePosixPath(label.rpartition(":")[2]).name


def _model_name(label: str) -> str:
    """Turn `timm:vit_small_patch14_dinov2.lvd142m` into `DINOv2 ViT-S/14`. A layer's name after a space stays."""
    model, space, layer = _last_part(label).partition(" ")
    if found := re.fullmatch(r"open_clip:(ViT-\w+)-(\d+)(?:-quickgelu)?:[^:]+", label):
        return f"CLIP {found[1]}/{found[2]}{space}{layer}"
    if re.fullmatch(r"timm:[^:]+", label):
        model = model.partition(".")[0]
    if found := re.fullmatch(r"vit_(tiny|small|base|large|huge)_patch(\d+)(?:_(dinov[23]|clip|siglip))?(_\d+)?", model):
        model = f"{_FAMILIES.get(found[3], '')}ViT-{found[1][0].upper()}/{found[2]}"
    return re.sub(r"^resnet(\d+)$", r"ResNet-\1", model) + space + layer
