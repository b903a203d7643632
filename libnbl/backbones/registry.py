"""Finds a backbone's provider by the prefix of its name."""

from pathlib import Path
from typing import Any

from libnbl.backbones.backbone import Backbone, PreprocessingName
from libnbl.backbones.providers import open_clip_models, paper, pixels, python_function, timm_names, transformers_models
from libnbl.backbones.providers.provider import Provider
from libnbl.backbones.spec import BackboneSpec
from libnbl.errors import InputError, unknown_name
from libnbl.hashing import digest_values
from libnbl.locations import is_file

# A key that ends in a colon is a prefix, and any other is a whole name.
PROVIDERS: dict[str, Provider] = {
    **dict.fromkeys(paper.PAPER_BACKBONES, paper.PROVIDER),
    "pixels": pixels.PROVIDER,
    "timm:": timm_names.PROVIDER,
    "hf:": transformers_models.PROVIDER,
    "open_clip:": open_clip_models.PROVIDER,
    "python:": python_function.PROVIDER,
}


def resolve_backbone(spec: BackboneSpec, preprocessing: PreprocessingName) -> Backbone:
    """Settle every choice. A hub repository's small configuration files may be downloaded, but no weights are.

    `preprocessing` is the study's, which the spec may replace. Here `auto` means `native`.
    """
    key, model = _split(spec.name)
    if key not in PROVIDERS:
        whole_names = [name for name in PROVIDERS if not name.endswith(":")]
        prefixed = [prefix + (model or spec.name) for prefix in PROVIDERS if prefix.endswith(":") and model]
        raise unknown_name("backbone", spec.name, [*whole_names, *(prefixed or timm_names.known_names())])
    if spec.checkpoint and not is_file(spec.checkpoint):
        raise InputError(f"backbone {spec.label!r}: the checkpoint {spec.checkpoint} does not exist")
    chosen = spec.preprocessing or preprocessing
    settled = spec.model_copy(update={"preprocessing": "native" if chosen == "auto" else chosen})
    try:
        return PROVIDERS[key].resolve(model, settled)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:  # A repository's JSON can hold anything.
        raise InputError(f"the configuration of {spec.name} cannot be used: {error!r}") from error


def backbone_for_saved_head(
    spec: BackboneSpec,
    preprocessing: PreprocessingName,
    identity: dict[str, Any],
    *,
    quantisation: str = "",
    trust_code: bool = False,
) -> Backbone:
    """Return the backbone that a saved head was fitted on, with its weights on this machine.

    The head may have come from someone else, so a backbone that names code is refused without `trust_code`.
    """
    provider = PROVIDERS.get(_split(spec.name)[0])
    if provider and provider.names_code(spec) and not trust_code:
        raise InputError(
            f"this head's backbone, {spec.name!r}, can run code that the head names; "
            "if you trust where it came from, pass --trust-code (trust_code=True in Python)"
        )
    backbone = resolve_backbone(spec, preprocessing).fetched().quantised(quantisation)
    for candidate in (backbone, *backbone.earlier_versions()):
        if digest_values(candidate.identity()) == digest_values(identity):
            return candidate
    raise InputError(f"the weights or preprocessing of {spec.label} have changed since the study")


def located_name(name: str, base: Path) -> str:
    """Return a backbone's name with any relative path in it taken from the folder `base`."""
    key, model = _split(name)
    return key + PROVIDERS[key].locate(model, base) if key in PROVIDERS else name


def _split(name: str) -> tuple[str, str]:
    prefix, colon, model = name.partition(":")
    return prefix + colon, model
