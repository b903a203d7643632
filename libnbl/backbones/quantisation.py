"""Static int8 quantisation of a graph's convolutions and matrix products.

Each channel of a layer's input has its own step. The step is folded into the weights, which moves half of the spread
between the channels there (SmoothQuant, Xiao et al. 2023). The mean error that rounding the weights causes is added
back to the output (bias correction, Nagel et al. 2019). The first layer and grouped convolutions stay in float.

A calibration is JSON text. It has whole numbers for each layer, in the graph's order, and decides the quantisation.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import NotConvertible
from libnbl.graphs import Graph, Value, session

# A step is a power of two to this many parts, and a channel's mean is stored to this many parts of its step.
_PARTS = 16
_ONE = np.float32(1)
_LARGEST_WEIGHT = 127


class _Layer(NamedTuple):
    """A node, and its weights as (outputs, input channels, the kernel's axes if it has any)."""

    node: onnx.NodeProto
    weights: Floats

    @property
    def by_channel(self) -> Floats:
        return self.weights.reshape(*self.weights.shape[:2], -1)

    def along_channels(self, values: Array) -> Floats:
        """Shape a number for each channel so that it broadcasts over the layer's input or output."""
        return values.astype(np.float32).reshape(-1, *[1] * (self.weights.ndim - 2))


def calibrate(model: onnx.ModelProto, pixels: Array, threads: int) -> str:
    """Return the calibration that suits these images. The model is used up."""
    layers, graph = _layers(model), Graph("range")
    if not layers:
        raise NotConvertible("it has no layer that int8 would speed up")
    peaks: dict[str, Floats] = {}  # Layers that share an input share its steps.
    for layer in layers:
        name, (_, channels, *kernel) = layer.node.input[0], layer.weights.shape
        if name not in peaks:
            given = graph.Transpose(graph.value(name), perm=[0, *range(2, 2 + len(kernel)), 1]) if kernel else None
            rows = graph.Reshape(given or graph.value(name), [-1, channels])
            reduced = (graph.node(kind, rows, [0]) for kind in ("ReduceMin", "ReduceMax", "ReduceMean"))
            model.graph.output.append(graph.Concat(*reduced, axis=0).typed(np.float32))
        peaks[name] = np.maximum(peaks.get(name, 1e-9), np.abs(layer.by_channel).max(axis=(0, 2)))
    model.graph.node.extend(graph.nodes)
    model.graph.initializer.extend(graph.constants)
    runtime = session(model, threads)
    seen = zip(*(runtime.run(None, {"pixels": image[None]})[1:] for image in pixels), strict=True)
    steps = {name: _steps(np.stack(ranges), peak) for (name, peak), ranges in zip(peaks.items(), seen, strict=True)}
    return json.dumps([steps[layer.node.input[0]] for layer in layers], separators=(",", ":"))


def _steps(ranges: Floats, weight_peaks: Floats) -> dict[str, Any]:
    """Choose an input's steps, from each image's least, greatest and mean value in each channel."""
    least, greatest, mean = np.moveaxis(ranges.astype(float), 1, 0)
    peaks = np.maximum(-least, greatest).max(axis=0)
    # A channel that these few images left silent may not be so for the next.
    shares = np.sqrt(np.maximum(peaks, 0.1 * np.median(peaks) + 1e-9) / weight_peaks)
    # The mean of the images' extremes clips a few values, and leaves finer steps for all the others.
    low, high = min(0, (least / shares).min(axis=1).mean()), max(1e-9, (greatest / shares).max(axis=1).mean())
    exponents = np.round(_PARTS * np.log2(shares * (high - low) / 255))
    means = np.round(_PARTS * mean.mean(axis=0) / 2 ** (exponents / _PARTS))
    zero = round(-255 * low / (high - low))
    return {"exponents": exponents.astype(int).tolist(), "zero": zero, "means": means.astype(int).tolist()}


def products_overflow() -> bool:
    """Tell whether this CPU adds pairs of int8 products in 16 bits, and clips the sums, as x86 without VNNI does."""
    graph, size = Graph(), 64
    given = graph.value("given")
    sums = graph.MatMulInteger(given, np.full((size, size), _LARGEST_WEIGHT, np.int8))
    model = graph.model(given.typed(np.uint8, [size, size]), sums.typed(np.int32))
    (found,) = session(model, 1).run(None, {"given": np.full((size, size), 255, np.uint8)})
    return bool((found != size * 255 * _LARGEST_WEIGHT).any())


def with_seven_bit_weights(calibration: str) -> str:
    """Return the calibration with weights that are coarser, but small enough for no pair of products to overflow."""
    records = [record | {"largest_weight": _LARGEST_WEIGHT // 2} for record in json.loads(calibration)]
    return json.dumps(records, separators=(",", ":"))


def quantise(model: onnx.ModelProto, calibration: str, *, as_convolutions: bool = False) -> onnx.ModelProto:
    """Change the model to int8, and return it. It may be the first part of the network that was calibrated.

    With `as_convolutions`, matrix products are written as 1 x 1 convolutions, which computes the same numbers.
    """
    layers, graph, records = _layers(model), Graph("int8"), json.loads(calibration)
    if [layer.weights.shape[1] for layer in layers] != [len(each["exponents"]) for each in records[: len(layers)]]:
        raise NotConvertible("its layers are no longer those that were calibrated for int8")
    chosen = {layer.node.output[0]: (layer, record) for layer, record in zip(layers, records, strict=False)}
    scaled: dict[str, Value] = {}
    for node in model.graph.node:
        if node.output[0] not in chosen:
            graph.nodes.append(node)
            continue
        layer, record = chosen[node.output[0]]
        steps = np.exp2(np.array(record["exponents"]) / _PARTS)
        if (name := node.input[0]) not in scaled:
            scaled[name] = graph.value(name) * layer.along_channels(1 / steps)
        _add_layer(scaled[name], layer, steps, record, as_convolutions)
    used = {name for node in graph.nodes for name in node.input}
    graph.constants += [each for each in model.graph.initializer if each.name in used]
    model.graph.CopyFrom(graph.body(model.graph.input, *model.graph.output))
    return model


def _add_layer(given: Value, layer: _Layer, steps: Floats, record: dict[str, Any], as_convolutions: bool) -> None:
    """Add the int8 form of a layer, whose input is `given` in steps."""
    op, node, exact = given.graph, layer.node, layer.by_channel * steps[:, None]
    largest = record.get("largest_weight", _LARGEST_WEIGHT)
    scales = np.maximum(np.abs(exact).max(axis=(1, 2)) / largest, 1e-30).astype(np.float32)
    whole = np.round(exact / scales[:, None, None])
    bias = (exact - whole * scales[:, None, None]).sum(axis=2) @ record["means"] / _PARTS
    whole, zero = whole.astype(np.int8).reshape(layer.weights.shape), np.uint8(record["zero"])
    rounded = op.DequantizeLinear(op.QuantizeLinear(given, _ONE, zero), _ONE, zero)

    def weights(numbers: Array, axis: int) -> Value:
        return op.DequantizeLinear(numbers, scales, np.zeros(len(scales), np.int8), axis=axis)

    if node.op_type == "Conv":
        result = op.Conv(rounded, weights(whole, 0), **_attributes(node))
    elif as_convolutions:
        column = op.Transpose(op.Reshape(rounded, [1, -1, 1, whole.shape[1]]), perm=[0, 3, 1, 2])
        rows = op.Transpose(op.Conv(column, weights(whole[..., None, None], 0)), perm=[0, 2, 3, 1])
        result = op.Reshape(rows, op.Concat(op.Shape(given, end=-1), [len(whole)], axis=0))
    else:
        result = rounded @ weights(whole.T, 1)
    offset = op.constant(layer.along_channels(bias))
    if any(node.input[2:]):
        own = op.value(node.input[2])
        offset += op.Reshape(own, layer.along_channels(bias).shape) if node.op_type == "Conv" else own
    op.Add(result, offset, output=node.output[0])


def _layers(model: onnx.ModelProto) -> list[_Layer]:
    """List the layers to quantise. Nodes that only rearrange weights, as a split of them does, are computed here."""
    known, layers = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}, []
    for place in [place for place, node in enumerate(model.graph.node) if _fold(node, known, model)][::-1]:
        del model.graph.node[place]
    for node in model.graph.node:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.input[1] not in known:
            continue
        weights, options = known[node.input[1]], _attributes(node)
        is_usual = options.get("group", 1) == options.get("alpha", 1) == options.get("beta", 1) == 1
        if not is_usual or options.get("transA") or weights.dtype != np.float32:
            continue
        if node.op_type == "Conv" or weights.ndim == 2:
            layers.append(_Layer(node, weights if node.op_type == "Conv" or options.get("transB") else weights.T))
    return layers[1:]


def _fold(node: onnx.NodeProto, known: dict[str, Array], model: onnx.ModelProto) -> bool:
    if node.op_type not in ("Split", "Slice", "Transpose") or not all(name in known for name in node.input):
        return False
    results = ReferenceEvaluator(node).run(None, {name: known[name] for name in node.input})
    for name, result in zip(node.output, results, strict=True):
        known[name] = np.asarray(result)
        model.graph.initializer.append(numpy_helper.from_array(known[name], name))
    return True


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
