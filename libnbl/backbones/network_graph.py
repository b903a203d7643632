"""A network's ONNX graph, from the cache if it is there. Only making one imports torch."""

import json
from functools import partial
from typing import Any

import numpy as np
import onnx

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import NetworkBackbone
from libnbl.backbones.graph_cache import cached
from libnbl.backbones.quantisation import quantise


def graph_bytes(backbone: NetworkBackbone, identity: dict[str, Any], *, as_convolutions: bool = False) -> bytes:
    """Return the graph as a file's content, or raise `NotConvertible`.

    `identity` is the backbone's, which takes a while to compute. `as_convolutions` is as in `quantise`.
    """
    make = partial(_quantised, backbone, as_convolutions) if backbone.quantisation else partial(_converted, backbone)
    return cached(make, identity, as_convolutions and bool(backbone.quantisation))


def sample_pixels(size: int) -> Array:
    """Return two pictures of coloured squares, which are the same each time."""
    places = np.arange(size) * 9 // size
    return np.random.default_rng(0).integers(0, 256, (2, 9, 9, 3), np.uint8)[:, places][:, :, places]


def sample_outputs(model: onnx.ModelProto) -> list[Floats]:
    """Return the features of `sample_pixels` that torch gave, for each of the backbone's outputs."""
    (recorded,) = (entry.value for entry in model.metadata_props if entry.key == "sample_outputs")
    return [np.array(output, np.float32) for output in json.loads(recorded)]


def _converted(backbone: NetworkBackbone) -> bytes:
    from libnbl.backbones.conversion import convert

    model, outputs = convert(backbone, sample_pixels(backbone.preprocessing.size))
    onnx.helper.set_model_props(model, {"sample_outputs": json.dumps([output.tolist() for output in outputs])})
    return bytes(model.SerializeToString())


def _quantised(backbone: NetworkBackbone, as_convolutions: bool) -> bytes:
    model = quantise(backbone.quantised("").graph(), backbone.quantisation, as_convolutions=as_convolutions)
    return bytes(model.SerializeToString())
