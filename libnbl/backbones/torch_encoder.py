"""Runs a network in torch, on the GPU that this process was given, or else on its CPU."""

import logging
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from libnbl.arrays import Array, Floats, Tensor
from libnbl.backbones.backbone import NetworkBackbone, Precision
from libnbl.backbones.encoder import Gpu
from libnbl.backbones.gpu import find_gpu, has_gpu
from libnbl.backbones.kernels import DTYPES, fast_precisions, network_in
from libnbl.backbones.precision import LEAST_COSINE, lowest_cosine
from libnbl.backbones.shortcuts import with_shortcuts
from libnbl.backbones.torch_settings import exact_inference

# Images of 224 x 224 per batch. On a CPU, small batches keep the activations in cache.
_CPU_BATCH, _GPU_BATCH = 4, 256
_log = logging.getLogger(__name__)


def gpu_encoder(backbone: NetworkBackbone) -> "TorchEncoder | None":
    """Load a network on the GPU if it gives the CPU's features there. Apple's, for one, lacks some operations."""
    if has_gpu() and not (gpu := find_gpu()).fault:
        try:
            return TorchEncoder(backbone, gpu).checked()
        except (RuntimeError, TypeError):
            _log.debug("%s does not run on the %s", backbone.architecture, gpu.model, exc_info=True)
    return None


class TorchEncoder:
    """The `Encoder` of a network. It halves its batch whenever the device runs out of memory."""

    runtime = "torch"

    def __init__(self, backbone: NetworkBackbone, gpu: Gpu | None = None, *, note: str = "") -> None:
        on_gpu, self.note = gpu is not None, note
        self.device, self.device_name = (torch.device(gpu.device), gpu.model) if gpu else (torch.device("cpu"), "cpu")
        self.preprocessing, self.enlarges = backbone.preprocessing, on_gpu
        size = backbone.preprocessing.size
        self.batch_size = int(np.clip((_GPU_BATCH if on_gpu else _CPU_BATCH) * (224 / size) ** 2, 1, _GPU_BATCH))
        self.threads: int | None = None
        network = backbone.network()
        self.widths = network.widths
        with exact_inference("cpu"):
            self.network = with_shortcuts(network, network.sample, network.sample_features).to(self.device)
            if backbone.takes_channels_last:
                self.network.to(memory_format=torch.channels_last)
        self.layout = torch.channels_last if backbone.takes_channels_last else torch.contiguous_format
        self.networks: dict[Precision, nn.Module] = {}
        self.mean, self.deviation = (
            255 * torch.tensor(channels, dtype=torch.float32, device=self.device).view(3, 1, 1)
            for channels in backbone.preprocessing.normalisation
        )

    def checked(self) -> "TorchEncoder":
        """Return this encoder, or raise `RuntimeError` if its device changes the features of the sample image."""
        network = self.network
        with exact_inference(self.device.type):
            features = network(network.sample.to(self.device, copy=True)).cpu().numpy()
        if not lowest_cosine(network.sample_features.numpy(), features) >= LEAST_COSINE:
            raise RuntimeError("its features differ from the CPU's")
        return self

    def stage(self, pixels: Array) -> Tensor:
        if self.device.type == "cuda":
            # On a stream of its own, the copy does not queue behind the network. It is complete when this returns.
            with suppress(torch.OutOfMemoryError), torch.Stream(self.device):
                return torch.from_numpy(pixels).to(self.device)
        return pixels

    def __call__(self, pixels: Tensor, precision: Precision) -> Floats:
        features: list[Floats] = []
        while (done := sum(map(len, features))) < len(pixels):
            try:
                features.append(self.forward(pixels[done : done + self.batch_size], precision).cpu().numpy())
            except RuntimeError as error:
                is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
                if self.batch_size == 1 or not is_out_of_memory:
                    raise
                self.batch_size //= 2
        return np.concatenate(features)

    def forward(self, pixels: Tensor, precision: Precision) -> torch.Tensor:
        """Give the float32 features of one batch, still on the device."""
        with exact_inference(self.device.type, self.threads):
            if precision not in self.networks:
                self.networks[precision] = network_in(self.network, precision, self.device.type)
            low_precision = torch.autocast(self.device.type, DTYPES[precision], precision != "float32")
            with torch.inference_mode():
                images = self._full_size(pixels).contiguous(memory_format=self.layout)
                images.sub_(self.mean).div_(self.deviation)
                with low_precision:
                    features: torch.Tensor = self.networks[precision](images).float()
        return features

    def _full_size(self, pixels: Tensor) -> torch.Tensor:
        # Permuting (images, height, width, 3) gives the channels-last layout without a copy.
        images = torch.as_tensor(pixels).to(self.device).permute(0, 3, 1, 2).float()
        if pixels.shape[1] == self.preprocessing.size:
            return images
        down, across = (
            torch.tensor(each, device=self.device) for each in self.preprocessing.resizing_matrices(*pixels.shape[1:3])
        )
        # Pillow resizes across and then down, and rounds to bytes after each.
        images = (images @ across.T).add_(0.5).floor_().clamp_(0, 255)
        return (down @ images).add_(0.5).floor_().clamp_(0, 255)

    def fast_precisions(self) -> list[Precision]:
        return fast_precisions(self.device.type)

    def use_threads(self, count: int) -> None:
        self.threads = count
