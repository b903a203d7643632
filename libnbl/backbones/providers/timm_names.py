"""The names `timm:MODEL`, `timm:hf-hub:REPOSITORY` and `timm:local-dir:PATH`."""

from pathlib import Path
from typing import Any

from libnbl.backbones.preprocessing import IMAGENET, Preprocessing, normalisation_of
from libnbl.backbones.providers.cards import remembered
from libnbl.backbones.providers.paper import paper_normalisation
from libnbl.backbones.providers.provider import Provider, as_json, common_fields
from libnbl.backbones.providers.repository import Repository, locate_folder
from libnbl.backbones.providers.timm_backbone import WEIGHT_FILES, TimmBackbone, timm_arguments
from libnbl.backbones.spec import MAX_INPUT_SIZE, BackboneSpec
from libnbl.downloads import Download, UrlFile
from libnbl.errors import InputError, unknown_name

# What timm assumes where a card is silent.
_CARD_DEFAULTS = {
    "input_size": (3, 224, 224),
    "fixed_input_size": False,
    "mean": IMAGENET[0],
    "std": IMAGENET[1],
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
}
# timm's card has no note for these, but open_clip's list marks the same weights as QuickGELU.
_UNMARKED_QUICK_GELU = ("vit_base_patch16_clip_224.dfn2b",)


def known_names() -> list[str]:
    """Return the backbone names of all the models in timm's own list."""
    import timm

    return [f"timm:{model}" for model in (*timm.list_pretrained(), *timm.list_models())]


def _resolve(model: str, spec: BackboneSpec) -> TimmBackbone:
    repository = Repository.named(model)
    return _from_repository(repository, spec) if repository else _from_timms_list(model, spec)


def _timms_card(model: str) -> dict[str, Any] | None:
    """Return what timm says of a model in its own list, with its `tagged` name and whether it needs `quick_gelu`."""
    import timm

    if not (model in timm.list_pretrained() or ("." not in model and timm.is_model(model))):
        return None
    card = timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
    model = f"{model}.{card.tag}" if card.tag and "." not in model else model
    keys = (*_CARD_DEFAULTS, "hf_hub_id", "hf_hub_filename", "url")
    return {key: getattr(card, key) for key in keys} | {"tagged": model, "quick_gelu": _needs_quick_gelu(model)}


def _from_timms_list(model: str, spec: BackboneSpec) -> TimmBackbone:
    if not (card := remembered("timm", "timm", _timms_card, model)):
        raise unknown_name("backbone", spec.name, [f"timm:hf-hub:{model}"] if "/" in model else known_names())
    model = card["tagged"]
    source: Download | None = None
    if card["hf_hub_id"]:
        filenames = [card["hf_hub_filename"]] if card["hf_hub_filename"] else WEIGHT_FILES
        source = Repository(card["hf_hub_id"], is_folder=False).hub_file(*filenames)
    elif isinstance(url := card["url"], str) and url:
        source = UrlFile(f"{model}{Path(url).suffix}", url)
    elif not spec.checkpoint:
        raise InputError(f"timm has no pretrained weights for {model}; give it a checkpoint")
    return TimmBackbone(
        architecture=model,
        arguments=timm_arguments(spec.arguments),
        # A checkpoint that was trained in timm under this name had the GELU that timm builds for it.
        quick_gelu=not spec.checkpoint and card["quick_gelu"],
        **common_fields(spec, source, _native(spec, card, spec.arguments), paper_normalisation(model)),
    )


def _from_repository(repository: Repository, spec: BackboneSpec) -> TimmBackbone:
    config = repository.config("config.json")
    if not isinstance(architecture := config.get("architecture"), str):
        raise InputError(f"{repository.name} is not a timm model; for one of transformers, use hf:{repository.name}")
    card = _CARD_DEFAULTS | {key: value for key, value in config.get("pretrained_cfg", config).items() if value}
    # The classifier is removed whatever the repository says, and the user's arguments come last.
    arguments = {key: value for key, value in (config.get("model_args") or {}).items() if key != "num_classes"}
    arguments |= spec.arguments
    # As in timm, a repository's `img_size` sets the input size only of a model that takes no other.
    is_fixed = card["fixed_input_size"] and not arguments.get("dynamic_img_size")
    native = _native(spec, card, arguments if is_fixed else arguments | {"img_size": spec.arguments.get("img_size")})
    tagged, head_width = f"{architecture}.{card.get('tag')}", config.get("num_classes")
    quick_gelu = not spec.checkpoint and _needs_quick_gelu(tagged, head_width)
    spec, source = repository.weights(spec, *WEIGHT_FILES)
    return TimmBackbone(
        architecture=architecture,
        arguments=timm_arguments(arguments),
        card=as_json({key: card[key] for key in ("input_size", "fixed_input_size")}),
        quick_gelu=quick_gelu,
        **common_fields(spec, source, native, paper_normalisation(tagged)),
    )


def _native(spec: BackboneSpec, card: dict[str, Any], arguments: dict[str, Any]) -> Preprocessing:
    if card["input_size"][0] != 3 or arguments.get("in_chans", 3) != 3:
        raise InputError(f"{spec.name} does not take RGB images")
    size = arguments.get("img_size") or card["input_size"]
    size = size[-1] if isinstance(size, list | tuple) else size
    if not isinstance(size, int) or not 1 <= size <= MAX_INPUT_SIZE:
        raise InputError(f"{spec.name}: img_size must be a whole number from 1 to {MAX_INPUT_SIZE}")
    normalisation = normalisation_of(card["mean"], card["std"])
    return Preprocessing(normalisation, size, card["crop_pct"], card["crop_mode"], card["interpolation"])


def _needs_quick_gelu(model: str, head_width: int | None = None) -> bool:
    """Tell whether these published weights were trained with QuickGELU, although timm builds them with GELU.

    A copy that was fine-tuned in timm keeps the tag but has a head of another width, and has learnt to use GELU.
    """
    if "_clip_" not in model or "quickgelu" in model:
        return False
    import timm

    card = timm.get_pretrained_cfg(model) if model in timm.list_pretrained() else None
    if card is None or head_width not in (None, card.num_classes):
        return False
    return "natively QuickGELU" in str(card.notes) or model in _UNMARKED_QUICK_GELU


PROVIDER = Provider(_resolve, locate_folder)
