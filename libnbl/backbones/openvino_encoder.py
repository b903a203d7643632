"""Runs a network's ONNX graph on the CPU, with OpenVINO. It needs no torch once the graph is cached."""

import json
import os
from functools import cached_property
from typing import Any

import numpy as np

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import NetworkBackbone, NotConvertible, Precision
from libnbl.backbones.graph_cache import cached
from libnbl.backbones.network_graph import graph_bytes, sample_outputs, sample_pixels
from libnbl.backbones.precision import MIXED_SHARE
from libnbl.backbones.quantisation import calibrate, products_overflow, with_seven_bit_weights
from libnbl.graphs import Graph, session

# Otherwise importing it sends a usage report, and stores an id for this machine.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import openvino
from openvino import passes

# Images of 224 x 224 per batch: enough to reuse the weights, and few enough to keep the activations in cache.
_BATCH, _MOST_BATCH = 8, 32
_ALLOWED_CHANGE = 1e-3
_LAYERS = ("Convolution", "GroupConvolution", "MatMul")


class OpenVinoEncoder:
    """The `Encoder` of a network's graph. Making one raises `NotConvertible` unless it gives torch's features.

    For a quantised network, `float32` means the quantised graph on ONNX Runtime, exactly as an exported file runs it.
    """

    device_name, runtime, note, enlarges = "cpu", "OpenVINO", "", False

    def __init__(self, backbone: NetworkBackbone) -> None:
        self.backbone, self.core, size = backbone, openvino.Core(), backbone.preprocessing.size
        self.has_bfloat16 = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.batch_size = int(np.clip(_BATCH * (224 / size) ** 2, 1, _MOST_BATCH))
        self.identity, self.threads = backbone.identity(), 0
        self.compiled: dict[Precision, list[Any]] = {}
        if backbone.quantisation:
            self.widths: tuple[int, ...] = OpenVinoEncoder(backbone.quantised("")).widths
        else:
            self.widths = tuple(json.loads(cached(self._checked_widths, self.identity, "OpenVINO")))

    def _checked_widths(self) -> bytes:
        expected = sample_outputs(self.backbone.graph())
        widths = [output.shape[1] for output in expected]
        try:
            found = self(sample_pixels(self.backbone.preprocessing.size), "float32")
        except RuntimeError as error:
            raise NotConvertible(f"OpenVINO cannot run it: {str(error).strip().splitlines()[-1][:200]}") from error
        for ours, exact in zip(np.hsplit(found, np.cumsum(widths)[:-1]), expected, strict=True):
            if not np.linalg.norm(ours - exact) <= _ALLOWED_CHANGE * np.linalg.norm(exact):
                raise NotConvertible("OpenVINO gives other features than torch")
        return json.dumps(widths).encode()

    def stage(self, pixels: Array) -> Array:
        return pixels

    def __call__(self, pixels: Array, precision: Precision) -> Floats:
        if self.backbone.quantisation and precision == "float32":
            return np.stack([self._as_exported.run(None, {"image": image})[0] for image in pixels])
        if precision not in self.compiled:
            # Each holds a copy of the weights, so only float32 stays beside the one in use.
            self.compiled = {name: stages for name, stages in self.compiled.items() if "float32" in (name, precision)}
            self.compiled[precision] = self._compile(precision)
        features, size = [], self.compiled[precision][0].model_inputs[0].shape[0]
        for start in range(0, len(pixels), size):
            batch = pixels[start : start + size]
            values = [np.resize(batch, (size, *batch.shape[1:]))]  # The shapes are fixed, so a short batch repeats.
            for request in self.compiled[precision]:
                values = list(request.infer(values, share_inputs=True, share_outputs=True).to_tuple())
            features.append(values[0][: len(batch)].copy())
        return np.concatenate(features)

    @cached_property
    def _as_exported(self) -> Any:
        # The runtime fuses nodes by the shapes that it knows, and in int8 a change in the last bit grows from layer to
        # layer. So the shapes are fixed, as they are in an exported file.
        graph, size = Graph(), self.backbone.preprocessing.size
        image = graph.value("image")
        features = graph.Reshape(graph.include(self.backbone.graph(), graph.Unsqueeze(image, [0])), [-1])
        return session(graph.model(image.typed(np.uint8, [size, size, 3]), features.typed(np.float32)), self.threads)

    def _compile(self, precision: Precision) -> list[Any]:
        """Return the requests that run one after another, each on the outputs of the one before."""
        # On a CPU too old for bfloat16, OpenVINO's int8 matrix products are slower than float32, but not its
        # convolutions.
        model = self.core.read_model(graph_bytes(self.backbone, self.identity, as_convolutions=not self.has_bfloat16))
        if (shape := model.input().partial_shape).is_dynamic:
            model.reshape([self.batch_size, *shape[1:].to_shape()])
        low = "bf16" if self.has_bfloat16 and precision != "float32" else "f32"
        parts = _cut(model) if precision == "mixed" else [model]
        # Pinning would put every worker's threads on the same cores.
        options = {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False, "NUM_STREAMS": "1"}
        return [
            self.core.compile_model(part, "CPU", options | {"INFERENCE_PRECISION_HINT": kind}).create_infer_request()
            for part, kind in zip(parts, ["f32", low][-len(parts) :], strict=True)
        ]

    def fast_precisions(self) -> list[Precision]:
        return ["int8"] if self.backbone.quantisation else ["bfloat16", "mixed"] if self.has_bfloat16 else []

    def use_threads(self, count: int) -> None:
        if count != self.threads:
            self.threads, self.compiled = count, {}


def calibration_for(backbone: NetworkBackbone, pixels: Array, threads: int) -> str:
    """Calibrate the network for int8 on these images.

    Where the CPU's int8 sums can overflow, that harms some networks more than 7-bit weights do and others less. So
    both are tried there, and the one whose features are nearer to the float ones is kept.
    """
    usual = calibrate(backbone.graph(), pixels, threads)
    if not products_overflow():
        return usual

    def features(calibration: str) -> Floats:
        encoder = OpenVinoEncoder(backbone.quantised(calibration))
        encoder.use_threads(threads)
        try:
            return encoder(pixels, "int8" if calibration else "float32")
        except RuntimeError as error:
            raise NotConvertible("OpenVINO cannot run it in int8") from error

    exact = features("")
    return min(usual, with_seven_bit_weights(usual), key=lambda each: float(np.linalg.norm(features(each) - exact)))


def _cut(model: Any) -> list[Any]:
    """Cut a model after its first layers, and return the two parts. A very short one stays whole.

    OpenVINO gives a whole model one precision. Of the next few places, the one that fewest tensors cross is taken.
    """
    folding = passes.Manager()
    folding.register_pass(passes.ConstantFolding())
    folding.run_passes(model)
    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() != "Constant"]
    places = {node.get_name(): place for place, node in enumerate(nodes)}

    def readers(value: Any, cut: int) -> list[Any]:
        return [each for each in value.get_target_inputs() if places.get(each.get_node().get_name(), -1) >= cut]

    def crossing(cut: int) -> list[Any]:
        return [value for node in nodes[:cut] for value in node.outputs() if readers(value, cut)]

    layers = [
        place
        for place, node in enumerate(nodes)
        if node.get_type_name() in _LAYERS and node.input_value(1).get_node().get_type_name() == "Constant"
    ]
    if not (cuts := layers[max(1, int(MIXED_SHARE * len(layers))) :][:4]):
        return [model]
    cut = min(cuts, key=lambda place: len(crossing(place)))
    values, parameters = crossing(cut), []
    for value in values:
        parameters.append(openvino.op.Parameter(value.get_element_type(), value.get_partial_shape()))
        for reader in readers(value, cut):
            reader.replace_source_output(parameters[-1].output(0))
    return [openvino.Model(values, model.get_parameters()), openvino.Model(model.get_results(), parameters)]
