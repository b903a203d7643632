"""open_clip's image towers: `open_clip:MODEL:TAG`, `open_clip:hf-hub:REPOSITORY` and `open_clip:local-dir:PATH`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from libnbl.backbones.backbone import NetworkBackbone
from libnbl.backbones.outputs import Output
from libnbl.backbones.preprocessing import CLIP, Preprocessing, normalisation_of
from libnbl.backbones.providers.cards import remembered
from libnbl.backbones.providers.open_clip_text import OpenClipText
from libnbl.backbones.providers.provider import Provider, as_json, common_fields
from libnbl.backbones.providers.repository import Repository, locate_folder
from libnbl.backbones.spec import BackboneSpec
from libnbl.downloads import Download, UrlFile
from libnbl.errors import InputError, some, unknown_name

if TYPE_CHECKING:
    from libnbl.backbones.checkpoints import Tensors
    from libnbl.backbones.layers import Layers

_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_ARGUMENTS = ("pretrained", "force_quick_gelu")
_CROP_MODES = {"shortest": "center", "squash": "squash"}
# open_clip builds both towers together. The real text tower is not needed, and its configuration could name code.
_EMPTY_TEXT_TOWER = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


@dataclass(frozen=True, kw_only=True)
class OpenClipBackbone(NetworkBackbone):
    """Its own feature is that of `encode_image`. `arguments` holds the image tower's configuration.

    `text_config` and `folder` are for the text tower, and are no part of the features' identity.
    """

    family: ClassVar[str] = "open_clip"

    text_config: str = "{}"
    folder: str | None = None

    def text_tower(self, output: str = "") -> OpenClipText | None:
        is_shared = self.selected[self.outputs.index(output)].identity() == Output().identity()
        return OpenClipText(self, self.text_config, self.folder) if is_shared and self.text_config != "{}" else None

    def build(self) -> "Layers":
        import open_clip
        from open_clip.model import resize_pos_embed

        from libnbl.backbones.checkpoints import load_weights
        from libnbl.backbones.layers import Layers, TimmLayers

        config = json.loads(self.arguments)
        config["vision_cfg"] |= {"image_size": self.preprocessing.size, "timm_model_pretrained": False}
        both = open_clip.CLIP(**config, text_cfg=_EMPTY_TEXT_TOWER)
        tower = both.visual

        def resized(tensors: "Tensors") -> "Tensors":
            named = {f"visual.{key}": value for key, value in tensors.items()}
            resize_pos_embed(named, both)
            return {key.removeprefix("visual."): value for key, value in named.items()}

        load_weights(tower, self, resized)
        if hasattr(tower, "trunk"):
            return TimmLayers(tower.trunk, tower.head)
        if hasattr(tower, "transformer"):
            blocks = [f"transformer.resblocks.{index}" for index in range(len(tower.transformer.resblocks))]
            return Layers(tower, blocks, norm=None if tower.attn_pool else "ln_post")
        return Layers(tower, ["layer1", "layer2", "layer3", "layer4"])


def _resolve(model: str, spec: BackboneSpec) -> OpenClipBackbone:
    if unknown := [key for key in spec.arguments if key not in _ARGUMENTS]:
        raise unknown_name("open_clip argument", unknown[0], _ARGUMENTS)
    if repository := Repository.named(model):
        whole = repository.config("open_clip_config.json")
        config, card = whole.get("model_cfg", {}), whole.get("preprocess_cfg", {})
        spec, source = repository.weights(spec, *_WEIGHT_FILES)
    else:
        config, card, source = _from_open_clips_list(model, spec)
    if "vision_cfg" not in config:
        raise InputError(f"{spec.name} has no image tower")
    size, mode = config["vision_cfg"].get("image_size", 224), card.get("resize_mode", "shortest")
    if mode not in _CROP_MODES and spec.preprocessing == "native":
        raise InputError(f'{spec.name} resizes by {mode!r}, which libnbl cannot do; set preprocessing = "whole"')
    native = Preprocessing(
        normalisation_of(card.get("mean", CLIP[0]), card.get("std", CLIP[1])),
        size if isinstance(size, int) else size[-1],
        mode=_CROP_MODES.get(mode, "squash"),
        interpolation=card.get("interpolation", "bicubic"),
    )
    quick_gelu = bool(spec.arguments.get("force_quick_gelu") or config.get("quick_gelu") or card.get("quick_gelu"))
    tower = {"embed_dim": config["embed_dim"], "vision_cfg": config["vision_cfg"], "quick_gelu": quick_gelu}
    fields: dict[str, Any] = common_fields(spec, source, native) | {
        "text_config": as_json(config.get("text_cfg") or {}),
        "folder": repository.name if repository and repository.is_folder else None,
    }
    return OpenClipBackbone(architecture="the image tower", arguments=as_json(tower), **fields)


def _open_clips_cards(model: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]] | None:
    """Return a listed model's configuration, and the card of each of its tags."""
    import open_clip

    if model not in open_clip.list_models():
        return None
    tags = open_clip.list_pretrained_tags_by_model(model)
    return open_clip.get_model_config(model), {tag: open_clip.get_pretrained_cfg(model, tag) for tag in tags}


def _from_open_clips_list(name: str, spec: BackboneSpec) -> tuple[dict[str, Any], dict[str, Any], Download | None]:
    """Return a listed model's configuration, the card of its weights, and their source."""
    model, _, tag = name.partition(":")
    model, tag = model.replace("/", "-"), tag or str(spec.arguments.get("pretrained", ""))
    if not (listed := remembered("open_clip", "open-clip-torch", _open_clips_cards, model)):
        import open_clip

        known = [f"open_clip:{each}" for each in open_clip.list_pretrained(as_str=True)]
        raise unknown_name("backbone", spec.name, known)
    (config, cards), tags = listed, list(listed[1])
    if not tag and spec.checkpoint:
        return config, {}, None
    if not tag and len(tags) != 1:
        choices = f"add one of the tags {some(tags, 20)}, as in {spec.name}:{tags[0]}" if tags else "give a checkpoint"
        raise InputError(f"{spec.name} does not say which weights to load; {choices}")
    tag = tag or tags[0]
    if not (card := cards.get(tag.lower().replace("-", "_"))):  # As open_clip spells a tag.
        raise unknown_name(f"tag of {model}", tag, tags)
    if not card.get("hf_hub"):
        return config, card, UrlFile(f"open_clip-{model}-{tag}{Path(card['url']).suffix}", card["url"])
    repository, _, filename = card["hf_hub"].rpartition("/")
    return config, card, Repository(repository, is_folder=False).hub_file(*([filename] if filename else _WEIGHT_FILES))


PROVIDER = Provider(_resolve, locate_folder)
