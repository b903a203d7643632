"""The geometry and normalisation that take a picture to a network's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from libnbl.arrays import Array, Floats

Channels = tuple[float, ...]
Normalisation = tuple[Channels, Channels]
UNIT_RANGE: Normalisation = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
SYMMETRIC: Normalisation = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
IMAGENET: Normalisation = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP: Normalisation = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


def normalisation_of(mean: float | Sequence[float], deviation: float | Sequence[float]) -> Normalisation:
    """Read a library's mean and standard deviation, each of which is one number or one for each channel."""
    means, deviations = (tuple(map(float, np.broadcast_to(each, 3))) for each in (mean, deviation))
    return means, deviations


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size / crop_share`, keep the central `size` pixels, divide by 255, and normalise.

    The mode `center` resizes the short side, `border` the long side (and pads), and `squash` both.
    """

    normalisation: Normalisation
    size: int = 224
    crop_share: float = 1.0
    mode: str = "center"
    interpolation: str = "bicubic"

    @property
    def resized_side(self) -> int:
        """The length in pixels to which a side is resized before the crop."""
        return math.floor(self.size / self.crop_share)

    @property
    def padding_colour(self) -> tuple[int, ...]:
        """The mean colour, which fills what a picture leaves of the square."""
        return tuple(round(255 * mean) for mean in self.normalisation[0])

    def uncropped(self) -> "Preprocessing":
        """Return the same size, normalisation and interpolation, with the whole picture stretched to the square."""
        return replace(self, crop_share=1.0, mode="squash")

    def _window(self, shape: tuple[int, int]) -> list[tuple[int, float, float]]:
        """Return, for each axis, how many pixels are kept, and where they start and end in the original.

        Resizing only the part that the crop keeps samples the same points, and bounds the cost.
        """
        side = self.resized_side
        reference, whole = (max(shape), round) if self.mode == "border" else (min(shape), int)
        window = []
        for original in shape:
            length = side if self.mode == "squash" else max(1, whole(side * original / reference))
            kept = min(self.size, length)
            start = round((length - kept) / 2)
            window.append((kept, start * original / length, (start + kept) * original / length))
        return window

    def only_enlarges(self, image: Image.Image) -> bool:
        """Tell whether an image is small enough that it is cheaper to send to a GPU as it is, and resize there."""
        return max(image.size) < self.size <= self.resized_side and self.mode != "border"

    def resizing_matrices(self, height: int, width: int) -> list[Floats]:
        """Return the matrices (size, height) and (size, width) that resize as Pillow does.

        They are found by having Pillow resize an identity matrix.
        """
        return [
            np.asarray(
                Image.fromarray(np.eye(original, dtype=np.float32)).resize(
                    (original, kept), Image.Resampling[self.interpolation.upper()], box=(0, start, original, end)
                )
            )
            for original, (kept, start, end) in zip((height, width), self._window((height, width)), strict=True)
        ]

    def pixels(self, image: Image.Image) -> Array:
        """Return the resized picture as bytes (size, size, 3). It is normalised later, on the network's device."""
        (width, left, right), (height, top, bottom) = self._window(image.size)
        kept = (width, height)
        image = image.resize(kept, Image.Resampling[self.interpolation.upper()], box=(left, top, right, bottom))
        if min(kept) < self.size:
            padded = Image.new("RGB", (self.size,) * 2, self.padding_colour)
            padded.paste(image, ((self.size - kept[0]) // 2, (self.size - kept[1]) // 2))
            image = padded
        return np.asarray(image)


def stretched(normalisation: Normalisation, size: int = 224) -> Preprocessing:
    """Return the paper's geometry, which stretches the whole picture to a square."""
    return Preprocessing(normalisation, size, mode="squash")
