"""The baseline with no network: an image's features are its pixels."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import Precision
from libnbl.backbones.outputs import Output
from libnbl.backbones.preprocessing import UNIT_RANGE, Preprocessing, stretched
from libnbl.backbones.providers.provider import Provider
from libnbl.backbones.spec import BackboneSpec
from libnbl.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

_USUAL_SIZE, _MOST_SIZE = 32, 128


class PixelEncoder:
    """An `Encoder` that returns the pixels, from 0 to 1."""

    batch_size = 256
    device_name, runtime, note = "cpu", "NumPy", ""
    enlarges = False

    def __init__(self, size: int) -> None:
        self.widths: tuple[int, ...] = (3 * size * size,)

    def stage(self, pixels: Array) -> Array:
        return pixels

    def __call__(self, pixels: Array, precision: Precision) -> Floats:
        return pixels.reshape(len(pixels), -1) / np.float32(255)

    def fast_precisions(self) -> list[Precision]:
        return []

    def use_threads(self, count: int) -> None:
        """Do nothing, since one pass over the pixels needs no threads."""


@dataclass(frozen=True)
class Pixels:
    """A `Backbone` that has no files and needs no torch."""

    preprocessing: Preprocessing
    outputs = ("",)
    source = weights = None
    files = ()
    needs_download = is_network = False
    memory = 0

    def fetched(self) -> Self:
        return self

    def on_this_node(self) -> Self:
        return self

    def identity(self, output: str = "") -> dict[str, Any]:
        fixed = {"family": "pixels", "architecture": "pixels", "weights": None, "pooling": "default"}
        return fixed | {"preprocessing": asdict(self.preprocessing)}

    def earlier_versions(self) -> Iterator[Self]:
        return iter(())

    def check(self) -> None:
        """Do nothing, since resolving the name has checked all that there is."""

    def graph(self) -> "ModelProto":
        from libnbl.graphs import Graph

        pixels = Graph("pixels").value("pixels")
        features = pixels.graph.Flatten(pixels).to(np.float32) / np.float32(255)
        return pixels.graph.model(pixels.typed(np.uint8), features.typed(np.float32))

    def quantised(self, calibration: str) -> Self:
        return self

    def load(self, *, on_gpu: bool = True, convert: bool = False) -> PixelEncoder:
        return PixelEncoder(self.preprocessing.size)


def _resolve(_: str, spec: BackboneSpec) -> Pixels:
    size = spec.input_size or _USUAL_SIZE
    if spec.checkpoint or spec.arguments or spec.outputs != (Output(),) or size > _MOST_SIZE:
        raise InputError(
            f"pixels takes no checkpoint or pooling, layers or arguments, and an input_size up to {_MOST_SIZE}"
        )
    return Pixels(stretched(UNIT_RANGE, size))


PROVIDER = Provider(_resolve)
