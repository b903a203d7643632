"""Writes small ONNX graphs as ordinary expressions, and runs them on ONNX Runtime."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, _IR_VERSION = 20, 10
# One ONNX file is one Protocol Buffers message, which must be smaller than 2 GiB.
MOST_BYTES = 2_100_000_000


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. Arithmetic on it adds a node to the graph."""

    graph: "Graph"
    name: str

    def _apply(self, operation: str, other: Any) -> "Value":
        return self.graph.node(operation, self, other)

    def __add__(self, other: Any) -> "Value":
        return self._apply("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._apply("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._apply("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._apply("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self._apply("MatMul", other)

    def __lt__(self, other: Any) -> "Value":
        return self._apply("Less", other)

    def __gt__(self, other: Any) -> "Value":
        return self._apply("Greater", other)

    def to(self, dtype: Any) -> "Value":
        """Convert to a NumPy type. A fraction is dropped when a number becomes an integer."""
        return self.graph.node("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def typed(self, dtype: Any, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
        """Describe this value as an input or an output."""
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


class Graph:
    """A list of ONNX nodes. Every operator is a method, as in `graph.Softmax(scores, axis=0)`.

    An argument that is not a `Value` becomes a constant with NumPy's type, so 1 is int64 and 1.0 is float64.
    The names that it makes up start with `prefix`.
    """

    def __init__(self, prefix: str = "step", numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix, self._numbers = prefix, numbers or count()

    def __getattr__(self, operation: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(operation, *inputs, **attributes)

    def value(self, name: str = "") -> Value:
        """Refer to the tensor of this name, or to a new one."""
        return Value(self, name or f"{self._prefix}_{next(self._numbers)}")

    def constant(self, numbers: Any) -> Value:
        self.constants.append(numpy_helper.from_array(np.asarray(numbers), (value := self.value()).name))
        return value

    def node(self, operation: str, *inputs: Any, output: str = "", **attributes: Any) -> Value:
        """Add a node with one output, which may be given a name."""
        return self.node_with(operation, inputs, [self.value(output)], **attributes)[0]

    def node_with(self, operation: str, inputs: Sequence[Any], outputs: list[Value], **attributes: Any) -> list[Value]:
        """Add a node with these outputs, and return them."""
        names = [(each if isinstance(each, Value) else self.constant(each)).name for each in inputs]
        self.nodes.append(helper.make_node(operation, names, [each.name for each in outputs], **attributes))
        return outputs

    def largest(self, values: Value, how_many: int) -> list[Value]:
        """Return a vector's largest values in descending order, and their indices."""
        return self.node_with("TopK", [values, [how_many]], [self.value(), self.value()])

    def include(self, model: onnx.ModelProto, given: Value) -> Value:
        """Apply a whole model, which has one input and one output."""
        self.Identity(given, output=model.graph.input[0].name)
        self.nodes += model.graph.node
        self.constants += model.graph.initializer
        return self.value(model.graph.output[0].name)

    def inner(self) -> "Graph":
        """Start the body of a loop or a branch, which can read this graph's values."""
        return Graph(self._prefix, self._numbers)

    def body(self, inputs: Sequence[onnx.ValueInfoProto], *outputs: onnx.ValueInfoProto) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, self._prefix, inputs, outputs, self.constants)

    def model(self, given: onnx.ValueInfoProto, *outputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        body = self.body([given], *outputs)
        return helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="libnbl")


def session(model: onnx.ModelProto, threads: int = 0) -> Any:
    """Load a model into ONNX Runtime, on the CPU. By default it uses every core."""
    # Otherwise it sends usage reports and stores an id for this machine. It reads this once, as it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
