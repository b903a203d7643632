"""Converts a torch network to the ONNX graph that CPUs run and `nbl export` writes."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx
import torch
from torch import nn

from libnbl.arrays import Array, Floats
from libnbl.backbones.backbone import NetworkBackbone, NotConvertible
from libnbl.backbones.preprocessing import Normalisation
from libnbl.backbones.shortcuts import with_shortcuts
from libnbl.backbones.torch_settings import exact_inference
from libnbl.errors import first_line
from libnbl.graphs import MOST_BYTES, OPSET


class _FromPixels(nn.Module):
    """Normalises bytes (images, size, size, 3), and passes them through a network."""

    def __init__(self, network: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.network = network
        self.mean, self.deviation = (
            nn.Buffer(255 * torch.tensor(channels).view(3, 1, 1)) for channels in normalisation
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        images = (pixels.permute(0, 3, 1, 2).float().contiguous() - self.mean) / self.deviation
        features: torch.Tensor = self.network(images).float()
        return features


def convert(backbone: NetworkBackbone, pixels: Array) -> tuple[onnx.ModelProto, list[Floats]]:
    """Return the graph from `pixels` to `features`, and each output's features for these images, as torch gives them.

    The graph takes any number of images or, if the network's code does not allow that, one at a time.
    """
    network, images = backbone.network(), torch.from_numpy(pixels).contiguous()
    if sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers())) > MOST_BYTES:
        raise NotConvertible("its weights pass the 2 GB that one ONNX file can hold")
    with exact_inference("cpu"), _quietly():
        quick = with_shortcuts(network, network.sample, network.sample_features)
        module = _FromPixels(quick, backbone.preprocessing.normalisation).eval()
        outputs = [output.numpy() for output in torch.split(module(images), list(network.widths), 1)]
        try:
            return _exported(module, images, {0: torch.export.Dim.DYNAMIC}), outputs
        except NotConvertible:
            return _exported(module, images[:1], None), outputs


def _exported(module: nn.Module, images: torch.Tensor, free_axes: dict[int, Any] | None) -> onnx.ModelProto:
    names: dict[str, Any] = {"input_names": ["pixels"], "output_names": ["features"]}
    try:
        program = torch.onnx.export(
            module, (images,), dynamic_shapes=(free_axes,), opset_version=OPSET, verbose=False, **names
        )
    except Exception as error:  # Tracing runs the network's own code, which can raise anything.
        if isinstance(cause := error.__cause__ or error, MemoryError | OSError):  # Another try may succeed.
            raise cause from None
        raise NotConvertible(f"torch cannot export it: {first_line(cause)[:160]}") from error
    assert program is not None
    # The exporter notes a stack trace on each node, which would give away this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    model: onnx.ModelProto = program.model_proto
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's advice and its dumps of a failed graph, neither of which is meant for our users."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
