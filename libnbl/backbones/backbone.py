"""What the rest of libnbl knows of a backbone, and the part of that which all networks share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from libnbl.backbones.outputs import Output
from libnbl.backbones.preprocessing import Preprocessing
from libnbl.downloads import Download
from libnbl.errors import InputError, first_line
from libnbl.hashing import digest_file, digest_values
from libnbl.locations import is_file

if TYPE_CHECKING:
    from onnx import ModelProto

    from libnbl.backbones.encoder import Encoder
    from libnbl.backbones.layers import Layers
    from libnbl.backbones.readout import Readout

Precision = Literal["float32", "bfloat16", "mixed", "float16", "int8"]
PreprocessingName = Literal["auto", "native", "whole", "paper"]
_TORCH_MEMORY = 700 << 20
# Converting a network takes about as long as OpenVINO saves on this many images of 224 x 224.
_IMAGES_TO_REPAY_CONVERSION = 250


class NotConvertible(Exception):
    """A network has no ONNX graph. The message gives the cause."""


class Backbone(Protocol):
    """A way to turn images into features, with every choice settled. It is small, hashable and picklable."""

    @property
    def preprocessing(self) -> Preprocessing:
        """How a picture becomes the encoder's input."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the feature vectors that one pass gives. The usual single output is named ""."""

    @property
    def source(self) -> Download | None:
        """Where the weights are published. It is None for the user's own files."""

    @property
    def weights(self) -> Path | None:
        """The file of weights, once it is on this machine."""

    @property
    def files(self) -> tuple[Path, ...]:
        """The files on this machine that hold the weights and code."""

    @property
    def needs_download(self) -> bool:
        """Whether `fetched` must be called before `identity` or `load`."""

    @property
    def is_network(self) -> bool:
        """Whether it computes with torch, and so has a precision and can use a GPU."""

    @property
    def memory(self) -> int:
        """Roughly how many bytes a worker needs to run it."""

    def __hash__(self) -> int: ...

    def fetched(self) -> "Backbone":
        """Return this backbone with its weights downloaded, or raise `Unavailable`."""

    def on_this_node(self) -> "Backbone":
        """Return this backbone for a machine that may not share the disk on which it was resolved."""

    def identity(self, output: str = "") -> dict[str, Any]:
        """Return everything that decides an output's features, and nothing about where files lie.

        With no name, it describes all that the encoder returns.
        """

    def earlier_versions(self) -> Iterator["Backbone"]:
        """Yield what earlier releases built for the same name, since saved heads were fitted on that."""

    def check(self) -> None:
        """Raise `InputError` if the user's checkpoint, arguments, layers or pooling do not fit the network."""

    def graph(self) -> "ModelProto":
        """Return the ONNX graph from bytes (images, size, size, 3) to features, or raise `NotConvertible`."""

    def quantised(self, calibration: str) -> "Backbone":
        """Return this backbone in int8 with this calibration, or in float if that is empty."""

    def load(self, *, on_gpu: bool = True, convert: bool = False) -> "Encoder":
        """Build the encoder in this process, on its GPU if that is allowed and works.

        On a CPU, a network runs in plain torch. With `convert`, or in int8, it runs on OpenVINO.
        """


def repays_conversion(backbone: Backbone, images: int) -> bool:
    """Tell whether so many images are done sooner by converting the backbone first."""
    return backbone.is_network and images * (backbone.preprocessing.size / 224) ** 2 >= _IMAGES_TO_REPAY_CONVERSION


@dataclass(frozen=True, kw_only=True)
class NetworkBackbone(ABC):
    """A `Backbone` that is a torch network. A provider subclasses it, and writes `build`.

    `arguments` is JSON text, because a dictionary could not be hashed. `quantisation` is an int8 calibration.
    """

    family: ClassVar[str]
    is_network: ClassVar[bool] = True
    # Code that calls `view` on its activations fails in that memory layout.
    takes_channels_last: ClassVar[bool] = False

    architecture: str
    preprocessing: Preprocessing
    source: Download | None = None
    weights: Path | None = None
    checkpoint_part: str | None = None
    arguments: str = "{}"
    selected: tuple[Output, ...] = (Output(),)
    quantisation: str = field(default="", repr=False)

    @abstractmethod
    def build(self) -> "Layers":
        """Import the provider's library, and return the network with its weights loaded."""

    def settings(self) -> dict[str, Any]:
        """Return whatever else decides the features of this provider's networks."""
        return {}

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.selected)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.weights,) if self.weights else ()

    @property
    def needs_download(self) -> bool:
        return self.source is not None and self.weights is None

    @property
    def memory(self) -> int:
        # torch and a batch's activations, the weights, and their copies in the kernels' layouts.
        return _TORCH_MEMORY + 3 * self.weight_bytes()

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def fetched(self) -> Self:
        return replace(self, weights=self.source.fetch()) if self.source and not self.weights else self

    def on_this_node(self) -> Self:
        if not (absent := [file for file in self.files if not is_file(file)]):
            return self
        if not self.source:
            raise InputError(f"the {'checkpoint' if absent[0] == self.weights else 'file'} {absent[0]} does not exist")
        return replace(self, weights=self.source.fetch())

    def identity(self, output: str = "") -> dict[str, Any]:
        chosen = [self.selected[self.outputs.index(output)]] if output else self.selected
        # A key that is not in use is left out, so that adding an option does not rename cached features.
        optional = {"arguments": json.loads(self.arguments), "checkpoint_part": self.checkpoint_part}
        optional["quantisation"] = self.quantisation and digest_values(self.quantisation)
        return {
            "family": self.family,
            "architecture": self.architecture,
            "weights": self.weights and digest_file(self.weights),
            **(chosen[0].identity() if len(chosen) == 1 else {"outputs": [each.identity() for each in chosen]}),
            "preprocessing": asdict(self.preprocessing),
            **{key: value for key, value in (optional | self.settings()).items() if value},
        }

    def earlier_versions(self) -> Iterator[Self]:
        return iter(())

    def network(self) -> "Readout":
        """Return a frozen torch module that maps normalised images to the outputs, side by side."""
        from libnbl.backbones.readout import Readout
        from libnbl.backbones.torch_settings import exact_inference, own_random_numbers

        assert not self.needs_download, "the weights are fetched before a network is built"
        size = self.preprocessing.size
        with exact_inference("cpu"), own_random_numbers():
            try:
                layers = self.build().eval().requires_grad_(False)
            except InputError:
                raise
            except Exception as error:  # Model libraries signal a misfit with every kind of exception.
                raise InputError(f"cannot load {self.weights} into {self.architecture}: {first_line(error)}") from error
            try:
                return Readout(layers, self.selected, size)
            except InputError as error:
                raise InputError(f"{self.architecture}: {error}") from error
            except Exception as error:
                raise InputError(f"{self.architecture} fails at input size {size}: {first_line(error)}") from error

    def check(self) -> None:
        is_as_published = self.source and self.arguments == "{}" and self.selected == (Output(),)
        if self.needs_download or is_as_published:
            return
        from libnbl.backbones.torch_settings import shapes_only

        try:
            with shapes_only():
                self.network()
        except InputError:  # Some networks cannot be built from shapes alone, so a real one has the last word.
            self.network()

    def graph(self) -> "ModelProto":
        import onnx

        from libnbl.backbones.network_graph import graph_bytes

        return onnx.load_from_string(graph_bytes(self, self.identity()))

    def quantised(self, calibration: str) -> Self:
        return replace(self, quantisation=calibration)

    def load(self, *, on_gpu: bool = True, convert: bool = False) -> "Encoder":
        if on_gpu and not self.quantisation:
            from libnbl.backbones.torch_encoder import gpu_encoder

            if encoder := gpu_encoder(self):
                return encoder
        note = ""
        if convert or self.quantisation:
            from libnbl.backbones.openvino_encoder import OpenVinoEncoder

            try:
                return OpenVinoEncoder(self)
            except NotConvertible as error:
                if self.quantisation:
                    raise InputError(f"{self.architecture} can no longer run in int8, because {error}") from error
                note = f"runs in plain torch, which is slower, because {error}"
        from libnbl.backbones.torch_encoder import TorchEncoder

        return TorchEncoder(self, note=note)
