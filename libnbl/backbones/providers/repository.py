"""A model's configuration and weights, in a repository of the Hugging Face hub or in a folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libnbl.backbones.providers.provider import read_config
from libnbl.backbones.spec import BackboneSpec
from libnbl.downloads import Download, HubFile
from libnbl.errors import InputError
from libnbl.files import expand_home
from libnbl.locations import is_file

HUB, FOLDER = "hf-hub:", "local-dir:"


@dataclass(frozen=True)
class Repository:
    """`name` is a folder's path, or a name on the hub with an optional `@revision`."""

    name: str
    is_folder: bool

    @classmethod
    def named(cls, model: str) -> "Repository | None":
        """Read timm's and open_clip's way to name one. Any other name gives None."""
        if not model.startswith((HUB, FOLDER)):
            return None
        return cls(model.partition(":")[2], model.startswith(FOLDER))

    def hub_file(self, filename: str, *fallbacks: str) -> HubFile:
        name, _, revision = self.name.partition("@")
        return HubFile(name, filename, revision=revision or None, fallbacks=fallbacks)

    def path(self, filename: str) -> Path:
        """Return the path of a small file, which is downloaded if need be."""
        return Path(self.name, filename) if self.is_folder else self.hub_file(filename).fetch()

    def config(self, filename: str) -> dict[str, Any]:
        return read_config(self.path(filename))

    def weights(self, spec: BackboneSpec, *filenames: str) -> tuple[BackboneSpec, Download | None]:
        """Return the spec and the source for the first of these files. A folder's file counts as a checkpoint."""
        if spec.checkpoint:
            return spec, None
        if not self.is_folder:
            return spec, self.hub_file(*filenames)
        if not (found := [path for name in filenames if is_file(path := Path(self.name, name))]):
            raise InputError(f"{self.name} has no {' or '.join(filenames[:2])}; name its weights with checkpoint")
        return spec.model_copy(update={"checkpoint": found[0]}), None


def locate_folder(model: str, base: Path) -> str:
    """Take the path in a `local-dir:` name from the folder `base`."""
    return f"{FOLDER}{base / expand_home(model.removeprefix(FOLDER))}" if model.startswith(FOLDER) else model
