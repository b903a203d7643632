"""Access to a network's final output and to its inner layers, in one form for every provider."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn

from libnbl.backbones.outputs import Pooling
from libnbl.errors import InputError


class Tokens(NamedTuple):
    """A layer's output: patches (images, patches, width), and the class token (images, width) if there is one."""

    patches: torch.Tensor
    class_token: torch.Tensor | None = None

    @classmethod
    def of(cls, output: Any) -> "Tokens":
        """Read a map (images, width, rows, columns), or a sequence whose patches form a square at its end."""
        if not torch.is_tensor(output) or output.ndim not in (3, 4):
            raise InputError("the layer to be pooled gives no map of patches; choose other layers or another pooling")
        if output.ndim == 4:
            return cls(output.flatten(2).transpose(1, 2))
        others = output.shape[1] - math.isqrt(output.shape[1]) ** 2
        return cls(output[:, others:], output[:, 0] if others else None)

    def pooled(self, pooling: Pooling) -> torch.Tensor:
        """Return one vector for each image. The default is the class token, or else the mean patch."""
        if pooling != "token" and not self.patches.shape[1]:
            raise InputError("its last layer gives no single map of patches; leave pooling at default")
        if pooling == "max":
            return self.patches.amax(1)
        if pooling == "avg" or (pooling == "default" and self.class_token is None):
            return self.patches.mean(1)
        if self.class_token is None:
            raise InputError("it has no class token; pool by avg or max")
        return torch.cat([self.class_token, self.patches.mean(1)], 1) if pooling == "token+avg" else self.class_token


class Final(NamedTuple):
    """The end of a forward pass: the last tokens, and a function that gives the network's own feature vectors."""

    tokens: Tokens
    own_features: Callable[[], torch.Tensor]


class _FarEnough(Exception):
    """Ends a forward pass once the last layer that is needed has run."""


class Layers(nn.Module):
    """Any torch module, whose layers are the submodules named in `blocks`.

    `norm` names the network's final normalisation, which is applied to every layer that has its width.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[str] = (), norm: str | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.blocks, self.norm = list(blocks), norm

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the network's own feature vectors."""
        features: torch.Tensor = self.model(images)
        return features

    def depth(self, images: torch.Tensor) -> int:
        """Return the number of layers."""
        return len(self.blocks)

    def final(self, images: torch.Tensor) -> Final:
        """Run the whole network, and keep the last tokens before its own pooling."""
        last = len(self.blocks) - 1
        with ExitStack() as hooks:
            found = self._listen(hooks, [last] if self.blocks else [], stop=False)
            own = self(images)
        if last not in found:
            raise InputError("its last layer cannot be read; leave pooling at default")
        return Final(found[last], lambda: own)

    def inner(self, images: torch.Tensor, indices: list[int]) -> list[Tokens]:
        """Return the layers at these ascending indices, and compute nothing after them."""
        with ExitStack() as hooks, suppress(_FarEnough):
            # The exporter cannot follow an exception, and drops the later layers by itself.
            found = self._listen(hooks, indices, stop=not torch.compiler.is_exporting())
            self(images)
        if silent := [self.blocks[index] for index in indices if index not in found]:
            raise InputError(f"its forward pass never calls {silent[0]}; choose other layers")
        return [found[index] for index in indices]

    def _listen(self, hooks: ExitStack, indices: list[int], *, stop: bool) -> dict[int, Tokens]:
        """Return a dictionary that the next forward pass fills."""
        found: dict[int, Tokens] = {}

        def keep(index: int, _block: nn.Module, _inputs: object, output: Any) -> None:
            if index not in found:
                found[index] = Tokens.of(self._normalised(output if torch.is_tensor(output) else output[0]))
            if stop and len(found) == len(indices):
                raise _FarEnough

        for index in indices:
            hooks.enter_context(
                self.model.get_submodule(self.blocks[index]).register_forward_hook(partial(keep, index))
            )
        return found

    def _normalised(self, output: torch.Tensor) -> torch.Tensor:
        norm = self.model.get_submodule(self.norm) if self.norm else None
        if norm is not None and output.ndim == 3 and norm.weight.shape == output.shape[2:]:
            return torch.as_tensor(norm(output))
        return output.clone()  # A later layer may work in place.


class TimmLayers(Layers):
    """A timm model, whose layers are those of its `forward_intermediates`: a ViT's blocks, or a CNN's stages."""

    def __init__(self, model: nn.Module, projection: nn.Module | None = None) -> None:
        super().__init__(model)
        self.projection = nn.Identity() if projection is None else projection
        self.has_class_token = getattr(model, "cls_token", None) is not None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.projection(self.model(images))
        return features

    def depth(self, images: torch.Tensor) -> int:
        return len(self.inner(images, None)) if hasattr(self.model, "forward_intermediates") else 0

    def final(self, images: torch.Tensor) -> Final:
        # timm's `global_pool` is not used, because it would swap a ViT's trained norm for a new one.
        output = self.model.forward_features(images)
        if not torch.is_tensor(output):
            raise InputError("its last layer gives no single map of patches; leave pooling at default")
        is_channels_first = output.ndim == 4 and getattr(self.model, "output_fmt", "NCHW") == "NCHW"
        tokens = (output.permute(0, 2, 3, 1) if is_channels_first else output).flatten(1, -2)
        # Some networks, such as PiT, drop their patches before this point.
        has_patches = output.ndim == 4 or output.shape[1] > 1
        patches = tokens[:, getattr(self.model, "num_prefix_tokens", 0) :] if has_patches else tokens[:, :0]
        last = Tokens(patches, tokens[:, 0] if self.has_class_token else None)
        return Final(last, lambda: self.projection(self.model.forward_head(output)))

    def inner(self, images: torch.Tensor, indices: list[int] | None) -> list[Tokens]:
        options = {"norm": True, "stop_early": True, "intermediates_only": True}
        if self.has_class_token and "return_prefix_tokens" in signature(self.model.forward_intermediates).parameters:
            options["return_prefix_tokens"] = True
        return [
            Tokens.of(layer) if torch.is_tensor(layer) else Tokens(Tokens.of(layer[0]).patches, layer[1][:, 0])
            for layer in self.model.forward_intermediates(images, indices, **options)
        ]
