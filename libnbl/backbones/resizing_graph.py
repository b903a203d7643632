"""`Preprocessing.pixels` as ONNX nodes, for a picture of any size.

ONNX's own Resize rounds differently from Pillow, and cannot skip what the crop drops. So this computes Pillow's filter
weights, and applies them one line of the result at a time. Time and memory are linear in the picture's size.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from libnbl.backbones.preprocessing import Preprocessing
from libnbl.errors import InputError
from libnbl.graphs import Value

_FIXED_POINT = float(1 << 22)  # Pillow rounds each weight to a multiple of one over this.


def _sinc(x: Value) -> Value:
    angle = x.graph.Max(x.graph.Abs(x) * math.pi, 1e-12)
    return x.graph.Sin(angle) / angle


def _bicubic(x: Value) -> Value:
    """Keys's cubic with a = -0.5."""
    x = x.graph.Abs(x)
    return x.graph.Where(x < 1.0, (x * 1.5 - 2.5) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5)


# Each filter's radius, and its weight at a distance within that radius.
_FILTERS: dict[str, tuple[float, Callable[[Value], Value]]] = {
    "box": (0.5, lambda x: x * 0.0 + 1.0),
    "bilinear": (1.0, lambda x: x.graph.Abs(x) * -1.0 + 1.0),
    "hamming": (1.0, lambda x: _sinc(x) * (x.graph.Sin((x + 0.5) * math.pi) * 0.46 + 0.54)),
    "bicubic": (2.0, _bicubic),
    "lanczos": (3.0, lambda x: _sinc(x) * _sinc(x / 3.0)),
}


class _Axis(NamedTuple):
    """Line i of the result sums the lines `indices[i]` of the picture, each times its entry of `weights[i]`."""

    indices: Value
    weights: Value


def resized(image: Value, preprocessing: Preprocessing) -> Value:
    """Take bytes (height, width, 3) to the bytes (size, size, 3) that `preprocessing.pixels` gives."""
    op, size, side = image.graph, float(preprocessing.size), float(preprocessing.resized_side)
    # Each of these is a pair, for the height and the width.
    original = op.Shape(image, end=2).to(float)
    if preprocessing.mode == "squash":
        length = op.constant([side, side])
    elif preprocessing.mode == "border":
        length = op.Max(op.Round(original * side / op.ReduceMax(original)), 1.0)
    else:
        length = op.Max(op.Floor(original * side / op.ReduceMin(original)), 1.0)
    kept = op.Min(length, size)
    first = op.Round((length - kept) / 2.0)
    start, end = ((each * original / length).to(np.float32) for each in (first, first + kept))
    step = (end - start).to(float) / kept
    down, across = (
        _axis(preprocessing.interpolation, *(op.Gather(each, axis) for each in (original, kept, start.to(float), step)))
        for axis in (0, 1)
    )
    # Pillow rounds after each pass, so their order matters. It goes down first if that drops many more lines.
    rows_dropped, columns_dropped = (op.Gather(original - kept, axis) for axis in (0, 1))
    down_first, across_first = op.inner(), op.inner()
    tall = _swapped(_filtered(_swapped(_filtered(down_first.value(image.name), down)), across))
    usual = _filtered(_swapped(_filtered(_swapped(across_first.value(image.name)), across)), down)
    pixels = op.If(
        rows_dropped > op.Max(columns_dropped * 2.0, 0.0),
        then_branch=down_first.body([], tall.typed(np.uint8)),
        else_branch=across_first.body([], usual.typed(np.uint8)),
    )
    if preprocessing.mode == "border" or side < size:
        margins = kept * -1.0 + size
        before, colour = op.Floor(margins / 2.0), np.array(preprocessing.padding_colour, np.int32)
        pads = op.Concat(before, [0.0], margins - before, [0.0], axis=0).to(np.int64)
        pixels = (op.Pad(pixels.to(np.int32) - colour, pads) + colour).to(np.uint8)
    return op.Reshape(pixels, [preprocessing.size, preprocessing.size, 3])


def _axis(interpolation: str, original: Value, kept: Value, start: Value, step: Value) -> _Axis:
    op = original.graph
    centres = op.Unsqueeze((op.Range(0.0, kept, 1.0) + 0.5) * step + start, [1])
    if interpolation == "nearest":
        return _Axis(op.Min(centres, original - 1.0).to(np.int64), centres * 0.0 + 1.0)
    if interpolation not in _FILTERS:
        raise InputError(f"its backbone resizes by {interpolation}, which the exported file cannot do")
    radius, weight_at = _FILTERS[interpolation]
    stretch = op.Max(step, 1.0)  # When shrinking, the filter widens to cover every pixel.
    reach = stretch * radius
    lines = op.Max(op.Floor(centres - reach + 0.5), 0.0) + op.Range(0.0, op.Ceil(reach) * 2.0 + 1.0, 1.0)
    is_inside = lines < op.Min(op.Floor(centres + reach + 0.5), original)
    weights = op.Where(is_inside, weight_at((lines - centres + 0.5) / stretch), 0.0)
    weights = weights / op.ReduceSum(weights, [1])
    rounded = op.Sign(weights) * op.Floor(op.Abs(weights) * _FIXED_POINT + 0.5) / _FIXED_POINT
    return _Axis(op.Min(lines, original - 1.0).to(np.int64), rounded)


def _filtered(image: Value, axis: _Axis) -> Value:
    """Resize along the first axis. The sums are exact in float64, as Pillow's are in integers."""
    op, loop = image.graph, image.graph.inner()
    indices, weights = loop.value(), loop.value()
    line = weights @ loop.Gather(op.Flatten(image), indices).to(float)
    line = loop.Clip(line + 0.5, 0.0, 255.0).to(np.uint8)
    body = loop.body([indices.typed(np.int64), weights.typed(float)], line.typed(np.uint8, [None]))
    return op.Reshape(op.Scan(*axis, body=body, num_scan_inputs=2), op.Concat([-1], op.Shape(image, start=1), axis=0))


def _swapped(image: Value) -> Value:
    return image.graph.Transpose(image, perm=[1, 0, 2])
