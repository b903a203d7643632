"""open_clip's text towers, which are loaded from the same file as the image tower."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from libnbl.arrays import Floats
from libnbl.backbones.backbone import NetworkBackbone
from libnbl.backbones.text import PROMPTS
from libnbl.errors import InputError, first_line
from libnbl.hashing import digest_file

if TYPE_CHECKING:
    from libnbl.backbones.checkpoints import Tensors

# open_clip builds both towers together, and here the real image tower is not needed.
_EMPTY_IMAGE_TOWER = {"image_size": 1, "patch_size": 1, "width": 1, "head_width": 1, "layers": 1}
_BATCH_PHRASES = 32


@dataclass(frozen=True)
class OpenClipText:
    """`config` is open_clip's `text_cfg` as JSON text. A model in a `folder` has its tokenizer's files there."""

    backbone: NetworkBackbone
    config: str
    folder: str | None

    def identity(self) -> dict[str, Any]:
        weights = self.backbone.weights and digest_file(self.backbone.weights)
        shape = {"config": json.loads(self.config), "arguments": json.loads(self.backbone.arguments)}
        return {"weights": weights, "checkpoint_part": self.backbone.checkpoint_part, "prompts": PROMPTS, **shape}

    def embed(self, phrases: Sequence[str]) -> Floats:
        from libnbl.backbones.torch_settings import exact_inference, own_random_numbers

        with exact_inference("cpu"), own_random_numbers():
            try:
                tokenizer, model = self._tokenizer(), self._model()
                batches = (phrases[start : start + _BATCH_PHRASES] for start in range(0, len(phrases), _BATCH_PHRASES))
                return np.concatenate([self._embed_batch(model, tokenizer, batch) for batch in batches])
            except InputError:
                raise
            except Exception as error:  # Model libraries signal a misfit with every kind of exception.
                raise InputError(f"its text tower cannot be loaded: {first_line(error)}") from error

    def _embed_batch(self, model: Any, tokenizer: Any, phrases: Sequence[str]) -> Floats:
        config = json.loads(self.config)
        tokens = tokenizer([prompt.format(phrase) for phrase in phrases for prompt in PROMPTS])
        if config.keys() <= {"context_length", "vocab_size", "width", "heads", "layers"}:
            # CLIP's own tower is causal and reads its end token, which has the largest number. What follows is wasted.
            tokens = tokens[:, : int(tokens.argmax(dim=1).max()) + 1]
        means = model.encode_text(tokens, normalize=True).reshape(len(phrases), len(PROMPTS), -1).mean(dim=1)
        return np.asarray((means / means.norm(dim=1, keepdim=True) * model.logit_scale.exp()).numpy())

    def _tokenizer(self) -> Any:
        from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH, HFTokenizer, SimpleTokenizer

        config = json.loads(self.config)
        options = config.get("tokenizer_kwargs", {}) | {
            "context_length": config.get("context_length", DEFAULT_CONTEXT_LENGTH)
        }
        if not (name := config.get("hf_tokenizer_name")):
            return SimpleTokenizer(**options)
        options |= {"tokenizer_mode": config.get("tokenizer_mode"), "trust_remote_code": False}
        try:
            return HFTokenizer(self.folder or name, **options)
        except ModuleNotFoundError as error:
            raise InputError("its tokenizer needs a package that is missing; pip install transformers") from error

    def _model(self) -> Any:
        from open_clip.model import CustomTextCLIP, convert_to_custom_text_state_dict

        from libnbl.backbones.checkpoints import load_weights

        def renamed(tensors: "Tensors") -> "Tensors":
            return dict(convert_to_custom_text_state_dict(tensors))

        config = json.loads(self.config) | {"output_tokens": False}
        if config.get("hf_model_name") or config.get("tokenizer_type"):
            raise InputError("its text tower or tokenizer is not open_clip's own, and could name code to run")
        model = CustomTextCLIP(
            **json.loads(self.backbone.arguments) | {"vision_cfg": _EMPTY_IMAGE_TOWER}, text_cfg=config
        )
        del model.visual
        load_weights(model, self.backbone, renamed)
        return model.eval().requires_grad_(False)
