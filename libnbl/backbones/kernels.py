"""A torch network in each precision."""

import copy
from typing import Any

import torch
from timm.layers.attention import Attention
from torch import nn

from libnbl.backbones.backbone import Precision
from libnbl.backbones.precision import MIXED_SHARE

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "mixed": torch.bfloat16, "float16": torch.float16}
_FIRST_WITH_TENSOR_CORES = (7, 0)


def fast_precisions(device: str) -> list[Precision]:
    """Return the low precisions that a `cuda`, `mps` or `cpu` device computes natively, best first."""
    if device == "mps":
        return ["float16"]
    if device == "cuda":
        if torch.cuda.get_device_capability() < _FIRST_WITH_TENSOR_CORES:
            return []
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["float16", "bfloat16", "mixed"] if has_bfloat16 else ["float16"]
    abilities = torch.cpu.get_capabilities()
    return ["bfloat16", "mixed"] if any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else []


def network_in(network: nn.Module, precision: Precision, device: str) -> nn.Module:
    """Return the network to call under autocast. Its weights are converted here, and not for every batch.

    The first layer always stays in float32.
    """
    if precision == "float32":
        return network
    network = copy.deepcopy(network)
    layers = [layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.Linear)]
    exact = max(1, int(MIXED_SHARE * len(layers))) if precision == "mixed" else 1
    for layer in layers[exact:]:
        layer.to(DTYPES[precision])
    attentions = [layer for layer in network.modules() if type(layer) is Attention and layer.proj in layers[:exact]]
    for layer in (*layers[:exact], *attentions):
        _keep_exact(layer, device)
    return network


def _keep_exact(layer: Any, device: str) -> None:
    forward = torch.autocast(device, enabled=False)(layer.forward)
    layer.forward = lambda inputs, *others, **options: forward(inputs.float(), *others, **options)
