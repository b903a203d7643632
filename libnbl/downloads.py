"""Files that come from elsewhere: weights and datasets. A file that is already here costs no request."""

import hashlib
import os
import shutil
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from platformdirs import user_cache_path

from libnbl.errors import InputError, first_line


class Unavailable(InputError):
    """A file is not on this machine and could not be downloaded."""


class Download(Protocol):
    def find(self) -> Path | None:
        """The local copy, if there is one."""

    def fetch(self) -> Path:
        """The local copy, downloaded if need be."""

    def instructions(self) -> str:
        """Which file this is and where it comes from."""


def download_folder() -> Path:
    return Path(os.environ.get("NBL_DOWNLOADS") or user_cache_path("libnbl"))


@dataclass(frozen=True)
class HubFile:
    repository: str
    filename: str
    kind: str = "model"

    def find(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, self.filename, repo_type=self.kind)
        return Path(found) if isinstance(found, str) else None

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return self.find() or Path(hf_hub_download(self.repository, self.filename, repo_type=self.kind))
        except Exception as error:  # The hub client raises its own errors and its HTTP library's.
            raise Unavailable(f"could not {self.instructions()}: {first_line(error)}") from error

    def instructions(self) -> str:
        return f"download {self.filename} from {self.repository} on huggingface.co"


@dataclass(frozen=True)
class ManualFile:
    """A file that no program can download: it needs a browser or a conversion."""

    filename: str
    origin: str

    @property
    def path(self) -> Path:
        return download_folder() / self.filename

    def find(self) -> Path | None:
        return self.path if self.path.is_file() else None

    def fetch(self) -> Path:
        if found := self.find():
            return found
        raise Unavailable(self.instructions())

    def instructions(self) -> str:
        return f"get {self.filename} from {self.origin} and save it in {download_folder()}"


@dataclass(frozen=True)
class UrlFile(ManualFile):
    """A file whose origin is its URL."""

    md5_prefix: str = ""

    def fetch(self) -> Path:
        from huggingface_hub import is_offline_mode

        if self.find() or is_offline_mode():
            return super().fetch()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            partial = Path(scratch, "download")
            try:
                self._save_as(partial)
            except OSError as error:
                raise Unavailable(f"the download failed ({error}): {self.instructions()}") from error
            return partial.replace(self.path)

    def _save_as(self, path: Path) -> None:
        with urllib.request.urlopen(self.origin, timeout=30) as response, path.open("w+b") as file:
            shutil.copyfileobj(response, file)
            if file.tell() < int(response.headers.get("Content-Length", 0)):
                raise OSError("the connection closed early")
            file.seek(0)
            if not hashlib.file_digest(file, "md5").hexdigest().startswith(self.md5_prefix):
                raise OSError("wrong checksum")
