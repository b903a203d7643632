"""The user's own network: `python:FILE.py:FUNCTION`, where the function returns a torch module."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from libnbl.backbones.backbone import NetworkBackbone
from libnbl.backbones.preprocessing import IMAGENET, Preprocessing
from libnbl.backbones.providers.provider import Provider, as_json, common_fields
from libnbl.backbones.spec import BackboneSpec
from libnbl.errors import InputError, first_line
from libnbl.files import expand_home
from libnbl.locations import is_file

if TYPE_CHECKING:
    from libnbl.backbones.layers import Layers

# What torchvision's and most other ImageNet models expect.
_NATIVE = Preprocessing(IMAGENET, crop_share=0.875, interpolation="bilinear")


@dataclass(frozen=True, kw_only=True)
class PythonBackbone(NetworkBackbone):
    """`architecture` is the function's name.

    The function may load weights from anywhere, so `content` is a digest of the module's tensors, with the code.
    """

    family: ClassVar[str] = "python"

    file: Path
    content: str = ""
    tensor_bytes: int = 0

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.file, *super().files)

    def settings(self) -> dict[str, Any]:
        return {"content": self.content}

    def weight_bytes(self) -> int:
        return self.tensor_bytes

    def check(self) -> None:
        from libnbl.backbones.providers.python_layers import treats_images_apart

        network = self.network()  # The user's code may not expect the meta device.
        try:
            is_sound = treats_images_apart(network)
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"{self.architecture} fails on a batch of two images: {first_line(error)}") from error
        if not is_sound:
            raise InputError(
                f"{self.file}:{self.architecture} gives an image features that are random or depend on the rest of its "
                "batch; in eval mode it must use no dropout, and no statistics of the batch"
            )

    def build(self) -> "Layers":
        from libnbl.backbones.providers.python_layers import call_function

        made = call_function(self)
        if made.content != self.content:
            raise InputError(
                f"{self.file}:{self.architecture} gives other code or weights than when the study began; "
                "run it again, and have the function load the same weights each time"
            )
        return made.layers


def _resolve(model: str, spec: BackboneSpec) -> PythonBackbone:
    file, _, function = model.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise InputError(f"{spec.name} must have the form python:FILE.py:FUNCTION")
    if not is_file(Path(file)):
        raise InputError(f"backbone {spec.label!r}: the file {file} does not exist")
    from libnbl.backbones.providers.python_layers import call_function

    fields = common_fields(spec, None, _NATIVE)
    backbone = PythonBackbone(architecture=function, file=Path(file), arguments=as_json(spec.arguments), **fields)
    made = call_function(backbone)
    return replace(backbone, content=made.content, tensor_bytes=made.tensor_bytes)


def _locate(model: str, base: Path) -> str:
    file, colon, function = model.rpartition(":")
    return f"{base / expand_home(file)}:{function}" if colon else model


PROVIDER = Provider(_resolve, _locate, names_code=lambda spec: True)
