"""Preprocessed pixels in, float32 features out, on whatever this process has to compute with."""

from typing import Protocol

import numpy as np

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import Backbone, Precision


class Encoder(Protocol):
    batch_size: int
    device_name: str
    # Whether it would rather take small images as they are, and enlarge them itself.
    enlarges: bool

    def __call__(self, pixels: Array, precision: Precision) -> Floats:
        """Features (images, width) of bytes (images, height, width, 3)."""

    def fast_precisions(self) -> list[Precision]:
        """The low precisions that this hardware computes natively, best first."""

    def use_threads(self, count: int) -> None: ...


class PixelEncoder:
    """No network: the features are the pixels, from 0 to 1."""

    batch_size = 256
    device_name = "cpu"
    enlarges = False

    def __call__(self, pixels: Array, precision: Precision) -> Floats:
        return pixels.reshape(len(pixels), -1) / np.float32(255)

    def fast_precisions(self) -> list[Precision]:
        return []

    def use_threads(self, count: int) -> None:
        """One pass over the pixels needs none."""


def make_encoder(backbone: Backbone) -> Encoder:
    if backbone.family == "pixels":
        return PixelEncoder()
    from libnbl.backbones.torch_encoder import TorchEncoder

    return TorchEncoder(backbone)
