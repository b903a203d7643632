"""A backbone and its head as one ONNX model, which is tested against libnbl's own prediction before it is used."""

import json
from collections.abc import Callable

import numpy as np
import onnx
from PIL import Image

from libnbl.arrays import Array, Floats
from libnbl.backbones import Backbone
from libnbl.backbones.backbone import NotConvertible
from libnbl.backbones.precision import LEAST_COSINE
from libnbl.backbones.resizing_graph import resized
from libnbl.errors import InputError, first_line
from libnbl.graphs import MOST_BYTES, Graph, Value, session
from libnbl.results import head_graph
from libnbl.results.saved_head import SavedHead

# The heights and widths of the test pictures: some are shrunk, some enlarged, and some long.
_SHAPES = ((300, 400), (701, 350), (20, 33), (90, 1000), (224, 224))
_MOST_PROBABILITY_GAP = 0.01


def check_exportable(head: SavedHead) -> None:
    """Raise `InputError` if the head needs more than one 8-bit picture, or one row of features."""
    if head.scorer.uses_sequences:
        raise InputError("it labels whole sequences; choose another with --head, or use nbl predict")
    if not head_graph.can_export(head.scorer):
        raise InputError(f"a head of the kind {head.scorer.kind!r} has no ONNX form; choose another with --head")
    if any((head.about["backbone"] or {}).get("rendering", {}).values()):
        raise InputError(
            "its images were read with bands or an intensity range, and an exported model takes 8-bit RGB; "
            "use nbl predict, or run the study on 8-bit RGB copies"
        )


def image_model(head: SavedHead, backbone: Backbone, encode: Callable[[Array], Floats]) -> onnx.ModelProto:
    """Return the model from `image` to `probabilities`. Its features are tested against those of `encode`."""
    graph = Graph()
    image = graph.value("image")
    pixels = graph.Unsqueeze(resized(image, backbone.preprocessing), [0])
    try:
        features = graph.Reshape(graph.include(backbone.graph(), pixels), [-1])
    except NotConvertible as error:
        raise InputError(
            f"its backbone does not convert to ONNX, because {error}; choose another with --backbone"
        ) from error
    pictures = [sample_picture(*shape) for shape in _SHAPES]
    expected = encode(np.stack([backbone.preprocessing.pixels(picture) for picture in pictures]))
    given = image.typed(np.uint8, ["height", "width", 3])
    return _checked_model(head, given, features, list(map(np.asarray, pictures)), expected)


def feature_model(head: SavedHead) -> onnx.ModelProto:
    """Return the model from `features` to `probabilities`, for a head that was fitted on ready features."""
    features, width = Graph().value("features"), head.scorer.width
    rows = np.random.default_rng(0).normal(size=(len(_SHAPES), width)).astype(np.float32)
    given = features.typed(np.float32, [width])
    return _checked_model(head, given, features.graph.Identity(features), list(rows), rows)


def sample_picture(height: int, width: int) -> Image.Image:
    """Return a smooth colour picture that is the same each time."""
    coarse = np.random.default_rng([height, width]).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def _checked_model(
    head: SavedHead, given: onnx.ValueInfoProto, features: Value, inputs: list[Array], expected: Floats
) -> onnx.ModelProto:
    graph, about = features.graph, head.about
    chances = graph.Identity(head_graph.probabilities(features, head).to(np.float32), output="probabilities")
    if sum(constant.ByteSize() for constant in graph.constants) > MOST_BYTES:
        raise InputError("it passes the 2 GB that one ONNX file can hold; choose another head or backbone")
    outputs = chances.typed(np.float32, [len(about["classes"])]), features.typed(np.float32, [head.scorer.width])
    model = graph.model(given, *outputs)
    try:
        runtime = session(model)
        found, rows = map(np.stack, zip(*(runtime.run(None, {given.name: each}) for each in inputs), strict=True))
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InputError(f"ONNX Runtime cannot run it ({first_line(error)}); use nbl predict") from error
    # Two vectors of one length with the least cosine allowed are this share of that length apart.
    allowed = np.sqrt(2 * (1 - LEAST_COSINE)) * np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean()
    if rows.shape != expected.shape or not np.linalg.norm(rows - expected, axis=1).max() <= allowed:
        raise InputError("its backbone gives other features in ONNX Runtime; choose another with --backbone")
    if not _agrees(found, *head.predict(rows)):
        raise InputError("its head gives other probabilities in ONNX Runtime; choose another with --head")
    del model.graph.output[1]
    described = {"classes": json.dumps(about["classes"]), "target": about["target"]}
    if about["columns"]:
        described["columns"] = json.dumps(about["columns"])
    onnx.helper.set_model_props(model, described)
    return model


def _agrees(found: Floats, choices: Array, calibrated: Floats) -> bool:
    """Tell whether the model's probabilities are the head's, other than where its choice had to be put first."""
    is_close = np.abs(found - calibrated).max(axis=1) <= _MOST_PROBABILITY_GAP
    if choices.ndim == 2:
        return bool(is_close.all())
    is_first = found[np.arange(len(found)), choices] >= found.max(axis=1) - _MOST_PROBABILITY_GAP
    return bool((is_first & (is_close | (calibrated.argmax(axis=1) != choices))).all())
