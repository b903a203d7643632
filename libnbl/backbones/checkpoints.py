"""Checkpoint files, opened without running code and loaded whole or not at all."""

import argparse
import pickle
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import clean_state_dict
from torch import nn

from libnbl.backbones.backbone import NetworkBackbone
from libnbl.backbones.old_checkpoints import is_old_checkpoint, read_old_checkpoint
from libnbl.errors import InputError, first_line, some, unknown_name

Tensors = dict[str, torch.Tensor]
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "resnet")
_MOST_NESTING = 4
_NUMPY_SCALAR = np.float64().__reduce__()[0]
# Training scripts save their options and scores beside the weights. A pair reads a named class as a plain one.
_HARMLESS_CLASSES: list[Any] = [
    argparse.Namespace,
    (OrderedDict, "yacs.config.CfgNode"),
    (OrderedDict, "lightning.fabric.utilities.data.AttributeDict"),
    (OrderedDict, "lightning_fabric.utilities.data.AttributeDict"),
    (OrderedDict, "pytorch_lightning.utilities.parsing.AttributeDict"),
    *((PurePosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    *((PureWindowsPath, f"{module}.WindowsPath") for module in ("pathlib", "pathlib._local")),
    *((_NUMPY_SCALAR, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


class _Misfit(Exception):
    """Says how some tensors differ from a network's."""


def load_weights(
    model: nn.Module, backbone: NetworkBackbone, adapt: Callable[[Tensors], Tensors] = dict, optional: str | None = None
) -> list[str]:
    """Load the part of the backbone's file that fits the model whole. A lenient load would leave weights random.

    `adapt` renames or resizes a part's tensors. Tensors whose names start with `optional` may be absent, and the
    names of those that are absent are returned.
    """
    path = backbone.weights
    assert path is not None
    saved, target = _read(path), _Target(model, adapt, optional)
    parts = _parts(saved, len(list(model.parameters())) // 2)
    try:
        if (name := backbone.checkpoint_part) is not None:
            if name not in parts:
                raise unknown_name("checkpoint_part", name, parts)
            return target.load(parts[name])
        wrapped = next((saved[key] for key in _USUAL_KEYS if isinstance(saved.get(key), dict)), saved)
        usual = {str(key): value for key, value in wrapped.items() if torch.is_tensor(value)}
        try:
            return target.load(usual)
        except _Misfit:
            fitting = {name: tensors for name, tensors in parts.items() if target.fits(tensors)}
        if fitting:
            return target.load(_the_one(fitting, path))
        # Nothing fits, so this raises, with the reason why the likeliest part does not.
        names = model.state_dict().keys()
        return target.load(max([usual, *parts.values()], key=lambda part: len(names & clean_state_dict(part).keys())))
    except _Misfit as misfit:
        raise InputError(f"the checkpoint {path} does not fit {backbone.architecture}: {misfit}") from misfit


@dataclass
class _Target:
    """A model, and the rules by which tensors are loaded into it."""

    model: nn.Module
    adapt: Callable[[Tensors], Tensors]
    optional: str | None

    def load(self, tensors: Tensors) -> list[str]:
        own = self.model.state_dict()
        if any(tensor.is_meta for tensor in own.values()):
            tensors = {key: value.to("meta") for key, value in tensors.items()}
        try:
            outcome = self.model.load_state_dict(self.adapt(clean_state_dict(tensors)), strict=False)
        except (RuntimeError, LookupError, ValueError, AttributeError, AssertionError) as error:
            raise _Misfit(" ".join(str(error).split())[:250]) from error
        absent = [key for key in outcome.missing_keys if not key.endswith("num_batches_tracked")]
        if needed := [key for key in absent if not (self.optional and key.startswith(self.optional))]:
            raise _Misfit(f"it lacks {some(needed, 3)}")
        # A classifier or a decoder may be left over, but not part of the trunk, as with ResNet-34 for ResNet-18.
        trunk = {key.partition(".")[0] for key in own} - {"head"}
        if extra := [key for key in outcome.unexpected_keys if key.partition(".")[0] in trunk]:
            raise _Misfit(f"it also has {some(extra, 3)}")
        return absent

    def fits(self, tensors: Tensors) -> bool:
        try:
            self.load(tensors)
        except _Misfit:
            return False
        return True


def _read(path: Path) -> dict[Any, Any]:
    saved: Any
    already_allowed = torch.serialization.get_safe_globals()  # Leaving the block below would disallow them.
    try:
        if path.suffix == ".safetensors":
            saved = load_file(path)
        elif is_old_checkpoint(path):
            saved = read_old_checkpoint(path)
        else:
            with torch.serialization.safe_globals([each for each in _HARMLESS_CLASSES if each not in already_allowed]):
                saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not plain tensors, and pickled code is never run; save its state_dict() instead"
        ) from error
    except (RuntimeError, SafetensorError, EOFError, KeyError, IndexError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a checkpoint that can be read: {first_line(error)[:200]}") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a dictionary of tensors")
    return saved


def _flattened(saved: dict[Any, Any], prefix: str = "", nesting: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in saved.items():
        if torch.is_tensor(value):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict) and nesting < _MOST_NESTING:
            yield from _flattened(value, f"{prefix}{key}.", nesting + 1)


def _parts(saved: dict[Any, Any], least: int) -> dict[str, Tensors]:
    """Group the tensors under every dotted prefix of their names, and keep the groups of at least `least`."""
    parts: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in _flattened(saved):
        words = key.split(".")
        for length in range(1, len(words)):
            parts[".".join(words[:length])][".".join(words[length:])] = tensor
    return {name: tensors for name, tensors in parts.items() if len(tensors) >= least}


def _the_one(fitting: dict[str, Tensors], path: Path) -> Tensors:
    """Choose among the parts that fit. Of a student and a teacher, DINO and its successors evaluate the teacher."""
    # A wrapper such as `module` fits together with what it wraps.
    names = [name for name in fitting if not any(other.startswith(f"{name}.") for other in fitting)]
    teachers = [name for name in names if "teacher" in name]
    if len(teachers) == 1 and any("student" in name for name in names):
        names = teachers
    if len(names) > 1:
        raise InputError(
            f"the checkpoint {path} holds several such networks; set checkpoint_part to one of {some(names)}"
        )
    return fitting[names[0]]
