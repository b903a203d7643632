"""The geometry and normalisation that take a picture to a network's input."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from libnbl.arrays import Array

Channels = tuple[float, ...]
Normalisation = tuple[Channels, Channels]
UNIT_RANGE: Normalisation = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
SYMMETRIC: Normalisation = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
IMAGENET: Normalisation = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP: Normalisation = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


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
        return math.floor(self.size / self.crop_share)

    def pixels(self, image: Image.Image) -> Array:
        """The (size, size, 3) bytes before normalisation, which happens on the network's device."""
        side = self.resized_side
        reference, whole = (max(image.size), round) if self.mode == "border" else (min(image.size), int)
        resized = [side if self.mode == "squash" else max(1, whole(side * length / reference)) for length in image.size]
        kept = [min(self.size, length) for length in resized]
        # Resizing only the part that the crop keeps samples the same points, and bounds the cost.
        starts = [round((length - keep) / 2) for length, keep in zip(resized, kept, strict=True)]
        (left, right), (top, bottom) = (
            (start * original / length, (start + keep) * original / length)
            for start, keep, original, length in zip(starts, kept, image.size, resized, strict=True)
        )
        resampling = Image.Resampling[self.interpolation.upper()]
        image = image.resize((kept[0], kept[1]), resampling, box=(left, top, right, bottom))
        if min(kept) < self.size:
            padded = Image.new("RGB", (self.size,) * 2, tuple(round(255 * mean) for mean in self.normalisation[0]))
            padded.paste(image, ((self.size - kept[0]) // 2, (self.size - kept[1]) // 2))
            image = padded
        return np.asarray(image)


def stretched(normalisation: Normalisation, size: int = 224) -> Preprocessing:
    """The paper's geometry: the whole picture, stretched to a square."""
    return Preprocessing(normalisation, size, mode="squash")
