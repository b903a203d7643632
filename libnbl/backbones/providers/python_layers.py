"""Runs the user's function, and takes the digest of the code and the module that it gives."""

import json
import runpy
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from libnbl.backbones.checkpoints import load_weights
from libnbl.backbones.layers import Final, Layers, TimmLayers, Tokens
from libnbl.backbones.providers.python_calls import constant_calls, digest_tensor
from libnbl.backbones.readout import Readout
from libnbl.backbones.torch_settings import exact_inference, own_random_numbers
from libnbl.errors import InputError, first_line, unknown_name
from libnbl.hashing import digest_file, digest_values
from libnbl.user_code import importing_from, own_modules

if TYPE_CHECKING:
    from libnbl.backbones.providers.python_function import PythonBackbone


class UserLayers(Layers):
    """The module's layers are the entries of its `blocks` if it has that, and otherwise its children."""

    def __init__(self, model: nn.Module) -> None:
        prefix, parent = ("blocks.", model.blocks) if hasattr(model, "blocks") else ("", model)
        assert isinstance(parent, nn.Module)
        super().__init__(model, [prefix + name for name, _ in parent.named_children()])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self._output(images)
        return output if output.ndim == 2 else Tokens.of(output).pooled("default")

    def final(self, images: torch.Tensor) -> Final:
        tokens = Tokens.of(self._output(images))
        return Final(tokens, lambda: tokens.pooled("default"))

    def _output(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(images.clone())  # The module may change its input in place.
        if not torch.is_tensor(output) or not 2 <= output.ndim <= 4 or output.shape[0] != images.shape[0]:
            raise InputError("the module must return one tensor, with a vector, sequence or map for each image")
        return output


class UserNetwork(NamedTuple):
    """The user's module, the digest of its code, tensors and calls, and the size of those tensors."""

    layers: Layers
    content: str
    tensor_bytes: int


def call_function(backbone: "PythonBackbone") -> UserNetwork:
    """Call the function with a fixed seed, and load the checkpoint into its module if there is one."""
    file, name = backbone.file.absolute(), backbone.architecture
    with exact_inference("cpu"), own_random_numbers(), importing_from(file.parent):
        try:
            names = runpy.run_path(str(file), run_name="libnbl_user_backbone")
            if not callable(names.get(name)):
                raise unknown_name(f"function of {file}", name, filter(lambda key: callable(names[key]), names))
            model = names[name](**json.loads(backbone.arguments))
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{file}:{name} raised {type(error).__name__}: {first_line(error)}") from error
        imported = own_modules(file.parent).values()
    if not isinstance(model, nn.Module):
        raise InputError(f"{file}:{name} must return a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        # A module from `torch.export.load` keeps the mode that it was exported in, and raises if it is given one.
        if isinstance(module, torch.fx.GraphModule):
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
    model.to("cpu", torch.float32)
    if backbone.weights:
        load_weights(model, backbone)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers()) | _frozen_tensors(model)
    digests = {key: digest_tensor(tensor) for key, tensor in tensors.items()}
    code = [digest_file(path) for path in (file, *imported)]
    settings = [_plain(names), *([type(each).__name__, _plain(vars(each))] for each in model.modules())]
    layers = (
        TimmLayers(model) if hasattr(model, "pretrained_cfg") and hasattr(model, "forward_head") else UserLayers(model)
    )
    calls = constant_calls(model.eval(), backbone.preprocessing.size, tensors)
    content = digest_values(code, repr(settings), digests, calls)
    return UserNetwork(layers, content, sum(tensor.nbytes for tensor in tensors.values()))


def treats_images_apart(network: Readout) -> bool:
    """Tell whether the sample image keeps its features when it is given again, beside a very different image."""
    with exact_inference("cpu"):
        again, other = network(torch.cat([network.sample, network.sample.flip(3) / 4 + 1]))
    alone = network.sample_features[0]
    # The margins allow for rounding, and for a module that quantises each batch by that batch's range.
    return not (again - alone).norm() > 0.05 * (other - alone).norm() + 1e-4 * alone.norm()


def _frozen_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the constants of the model's TorchScript code, which is where `torch.jit.freeze` puts the weights."""
    found: dict[str, torch.Tensor] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            with suppress(AttributeError, RuntimeError):  # A container has no code.
                constants = module.code_with_constants[1].const_mapping
                found |= {f"{name}:{key}": each.to_dense() for key, each in constants.items() if torch.is_tensor(each)}
    return found


def _plain(value: object, depth: int = 4) -> object:
    """Keep the numbers and words in a value, which may have come from a file of settings. Paths differ by machine."""
    if isinstance(value, dict) and depth:
        public = {key: each for key, each in value.items() if isinstance(key, str) and key.isidentifier()}
        return {key: _plain(each, depth - 1) for key, each in sorted(public.items()) if not key.startswith("_")}
    if isinstance(value, list | tuple) and depth:
        return [_plain(each, depth - 1) for each in value]
    return value if isinstance(value, int | float) or (isinstance(value, str) and "/" not in value) else None
