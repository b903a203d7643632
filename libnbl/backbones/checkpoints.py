"""Checkpoint files, opened without running code and loaded whole or not at all."""

import argparse
import pickle
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import clean_state_dict

from libnbl.errors import InputError, first_line, some

Tensors = dict[str, torch.Tensor]
_WRAPPING_KEYS = ("state_dict", "model", "model_state_dict", "resnet")
# Training scripts save their options beside the weights; SimMIM's config is read as a plain dictionary.
_HARMLESS_CLASSES: list[Any] = [argparse.Namespace, (OrderedDict, "yacs.config.CfgNode")]


def read_tensors(path: Path) -> Tensors:
    saved: Any
    try:
        if path.suffix == ".safetensors":
            saved = load_file(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS_CLASSES):
                saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not plain tensors, and pickled code is never run; save its state_dict() instead"
        ) from error
    except (RuntimeError, SafetensorError, EOFError, KeyError, IndexError, OSError) as error:
        raise InputError(f"{path} is not a checkpoint that can be read: {first_line(error)[:200]}") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a dictionary of tensors")
    saved = next((saved[key] for key in _WRAPPING_KEYS if isinstance(saved.get(key), dict)), saved)
    return clean_state_dict({str(key): value for key, value in saved.items() if torch.is_tensor(value)})


def under_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """The tensors under `prefix`, without it; all of them if the prefix was stripped already."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)} or tensors


def load_whole(model: Any, tensors: Tensors, path: Path) -> None:
    """timm's own loader stops being strict once the classifier is removed, and leaves weights random."""
    misfit = f"the checkpoint {path} does not fit {model.pretrained_cfg['architecture']}"
    try:
        # timm keeps each family's renaming and position-table resizing in a function of this name.
        if adapt := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
            tensors = adapt(tensors, model)
        outcome = model.load_state_dict(tensors, strict=False)
    except (RuntimeError, KeyError, ValueError, AttributeError) as error:
        raise InputError(f"{misfit}: {' '.join(str(error).split())[:250]}") from error
    if missing := [key for key in outcome.missing_keys if not key.endswith("num_batches_tracked")]:
        raise InputError(f"{misfit}: it lacks {some(missing, 3)}")
    # A classifier or a decoder may be left over, but not part of the trunk, as with ResNet-34 for ResNet-18.
    trunk = {key.partition(".")[0] for key in model.state_dict()} - {"head"}
    if extra := [key for key in outcome.unexpected_keys if key.partition(".")[0] in trunk]:
        raise InputError(f"{misfit}: it also has {some(extra, 3)}")
