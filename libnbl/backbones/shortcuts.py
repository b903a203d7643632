"""Rewrites of a network that give the same features for less work."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from libnbl.backbones.readout import Readout

_ALLOWED_CHANGE = 1e-4
# What timm, open_clip and transformers call the norm before a transformer block's feed-forward layer.
_SECOND_NORMS = ("norm2", "ln_2", "layer_norm2", "layernorm_after")


def with_shortcuts(network: Readout, images: torch.Tensor, exact: torch.Tensor) -> Readout:
    """Return the network with every rewrite that leaves the features of `images` equal to `exact`.

    A rewrite guesses how the layers are wired, which is why each is tested.
    """
    for rewrite in (_fold_batch_norms, _keep_class_token_only):
        with suppress(Exception):  # A user's module may not allow copying, or may fail once it is rewritten.
            rewritten = _sharing_weights(network)
            if rewrite(rewritten, images) and _is_unchanged(rewritten(images), exact, network.widths):
                network = rewritten
    return network


def _sharing_weights(network: Readout) -> Readout:
    """Copy a network but not its weights. A rewrite must replace any weights that it changes."""
    return copy.deepcopy(network, {id(weights): weights for weights in network.parameters()})


def _is_unchanged(features: torch.Tensor, exact: torch.Tensor, widths: Sequence[int]) -> bool:
    """Tell whether features differ only by rounding. Each output is judged alone, since their scales differ."""
    pairs = zip(torch.split(features, list(widths), 1), torch.split(exact, list(widths), 1), strict=True)
    return all((ours - true).norm() <= _ALLOWED_CHANGE * true.norm() for ours, true in pairs)


def _fold_batch_norms(network: nn.Module, images: torch.Tensor) -> bool:
    """A frozen batch norm is an affine map, which the convolution just before it can apply for nothing."""
    norms = {
        layer: name
        for name, layer in network.named_modules()
        if type(layer) in (nn.BatchNorm2d, BatchNormAct2d) and layer.running_mean is not None
    }
    if not norms:
        return False
    calls: list[tuple[Any, int, int]] = []
    hooks = [
        layer.register_forward_hook(lambda layer, given, made: calls.append((layer, id(given[0]), id(made))))
        for layer in network.modules()
        if layer in norms or type(layer) is nn.Conv2d
    ]
    network(images)
    for hook in hooks:
        hook.remove()
    uses = Counter(layer for layer, _, _ in calls)
    for (conv, _, made), (norm, given, _) in pairwise(calls):
        if norm in norms and conv not in norms and made == given and uses[conv] == uses[norm] == 1:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            network.set_submodule(norms[norm], getattr(norm, "act", nn.Identity()))
    return True


def _keep_class_token_only(network: nn.Module, images: torch.Tensor) -> bool:
    """A transformer's last feed-forward layer, two thirds of its block, need not see the tokens that are dropped."""
    norms = [layer for name, layer in network.named_modules() if name.rpartition(".")[2] in _SECOND_NORMS]
    if norms:
        norms[-1].register_forward_pre_hook(lambda _, given: given[0][:, :1])
    return bool(norms)
