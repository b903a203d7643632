"""Runs a network on the GPU that this process was given, or else on its CPU."""

import copy
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import Backbone, Precision
from libnbl.backbones.network import build_network
from libnbl.backbones.onednn import on_onednn, unfuse_attention
from libnbl.backbones.shortcuts import is_unchanged, with_shortcuts
from libnbl.errors import InputError, first_line

# Images of 224 x 224 per batch. On a CPU, small batches keep the activations in cache.
_CPU_BATCH, _GPU_BATCH = 4, 256
_MOST_SIZE_FOR_PLAIN_ATTENTION = 400  # Its scores take memory as the fourth power of the size.


class TorchEncoder:
    def __init__(self, backbone: Backbone) -> None:
        on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda" if on_gpu else "cpu")
        self.device_name = torch.cuda.get_device_name() if on_gpu else "cpu"
        self.preprocessing, self.enlarges = backbone.preprocessing, on_gpu
        size = backbone.preprocessing.size
        self.batch_size = int(np.clip((_GPU_BATCH if on_gpu else _CPU_BATCH) * (224 / size) ** 2, 1, _GPU_BATCH))
        # cuDNN would otherwise round float32 convolutions to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
        network = build_network(backbone)
        try:
            noise = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
            exact = network(noise)
            network = with_shortcuts(network, noise, exact)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{backbone.architecture} fails at input size {size}: {first_line(error)}") from error
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.plain, self.fuses = network, None if on_gpu else _how_onednn_runs(network, noise, exact)
        self.networks: dict[Precision, nn.Module] = {}
        self.mean, self.deviation = (
            255 * torch.tensor(channels, device=self.device).view(3, 1, 1)
            for channels in backbone.preprocessing.normalisation
        )

    def __call__(self, pixels: Array, precision: Precision) -> Floats:
        features: list[Floats] = []
        while (done := sum(map(len, features))) < len(pixels):
            try:
                features.append(self._forward(pixels[done : done + self.batch_size], precision))
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2
        return np.concatenate(features)

    def _forward(self, pixels: Array, precision: Precision) -> Floats:
        if precision not in self.networks:
            self.networks[precision] = self._network_in(precision)
        low_precision = torch.autocast(self.device.type, getattr(torch, precision), precision != "float32")
        with torch.inference_mode():
            images = self._full_size(pixels)
            images.sub_(self.mean).div_(self.deviation)
            with low_precision:
                features: Floats = self.networks[precision](images).float().flatten(1).cpu().numpy()
        return features

    def _network_in(self, precision: Precision) -> nn.Module:
        dtype = getattr(torch, precision)
        if self.fuses is None or precision not in ("float32", *self.fast_precisions()):
            return self.plain if precision == "float32" else _with_weights_in(dtype, self.plain)
        network = on_onednn(self.plain, dtype, fuse=self.fuses)
        is_small = self.preprocessing.size <= _MOST_SIZE_FOR_PLAIN_ATTENTION
        if precision == "bfloat16" and is_small and not torch.cpu.get_capabilities().get("amx_bf16"):
            unfuse_attention(network)
        return network

    def _full_size(self, pixels: Array) -> torch.Tensor:
        # Permuting (images, height, width, 3) gives the channels-last layout without a copy.
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2).float()
        if pixels.shape[1] == self.preprocessing.size:
            return images
        down, across = (
            torch.tensor(each, device=self.device) for each in self.preprocessing.resizing_matrices(*pixels.shape[1:3])
        )
        # Pillow resizes across and then down, and rounds to bytes after each.
        images = (images @ across.T).add_(0.5).floor_().clamp_(0, 255)
        return (down @ images).add_(0.5).floor_().clamp_(0, 255).contiguous(memory_format=torch.channels_last)

    def fast_precisions(self) -> list[Precision]:
        if self.device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return ["float16", "bfloat16"] if has_bfloat16 else ["float16"]
        abilities = torch.cpu.get_capabilities()
        return ["bfloat16"] if any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else []

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)


def _how_onednn_runs(network: nn.Module, images: torch.Tensor, exact: torch.Tensor) -> bool | None:
    """Whether its layers may be fused; None if this build of torch, or this network, cannot use those kernels."""
    for fuse in (True, False):
        with suppress(Exception), torch.inference_mode():
            if is_unchanged(on_onednn(network, torch.float32, fuse=fuse)(images.clone()), exact):
                return fuse
    return None


def _with_weights_in(dtype: torch.dtype, network: nn.Module) -> nn.Module:
    """Autocast would convert these weights again for every batch. Norm layers stay in float32."""
    network = copy.deepcopy(network)
    for layer in network.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(dtype)
    return network
