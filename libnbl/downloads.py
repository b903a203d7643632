"""Files that come from elsewhere: weights and datasets. A file that is already here costs no request."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

from platformdirs import user_cache_path

from libnbl.errors import InputError, first_line
from libnbl.hashing import digest_values

_RETRIES = 2
# Seconds. People set a huge HF_HUB_ETAG_TIMEOUT to mean none, but the hub's client crashes on one of over 24 days.
LONGEST_TIMEOUT = 86_400


class Unavailable(InputError):
    """A file is not on this machine and could not be downloaded."""


class Download(Protocol):
    """A published file, which may or may not be on this machine yet."""

    def find(self) -> Path | None:
        """Return the local copy if there is one, without making a request."""

    def fetch(self) -> Path:
        """Return the local copy, downloading it if need be, or raise `Unavailable`."""

    def instructions(self) -> str:
        """Say which file this is and where it comes from."""


def download_folder() -> Path:
    """Return the folder for downloads that do not come from the hub."""
    return Path(os.environ.get("NBL_DOWNLOADS") or user_cache_path("libnbl"))


@dataclass(frozen=True)
class HubFile:
    """A file on the Hugging Face hub, kept in the hub's own cache.

    If the repository has no `filename`, the first of `fallbacks` that it has is taken.
    """

    repository: str
    filename: str
    kind: str = "model"
    revision: str | None = None
    fallbacks: tuple[str, ...] = ()

    def find(self) -> Path | None:
        from huggingface_hub import is_offline_mode

        for name in (self.filename, *self.fallbacks):
            if found := self._cached(name):
                return found
            # Which file is used must not depend on what another program happened to download.
            if not is_offline_mode() and not self._absence_mark(name).exists():
                break
        return None

    def fetch(self) -> Path:
        try:
            return self.find() or self._download(self.filename, *self.fallbacks)
        except Exception as error:  # The hub client raises its own errors and its HTTP library's.
            cause = "the hub has no such file" if _is_not_found(error) else first_line(error)
            raise Unavailable(f"could not {self.instructions()}: {cause}") from error

    def instructions(self) -> str:
        return f"download {self.filename} from {self.repository} on huggingface.co"

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, name, revision=self.revision, repo_type=self.kind)
        return Path(found) if isinstance(found, str) else None

    def _absence_mark(self, name: str) -> Path:
        """Return the path of the empty file that records that the repository has no file of this name."""
        return download_folder() / "not-on-the-hub" / digest_values(self.repository, self.revision, name)

    def _download(self, name: str, *others: str) -> Path:
        from huggingface_hub import constants, hf_hub_download

        if found := self._cached(name):
            return found
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
        try:
            path = Path(hf_hub_download(self.repository, name, revision=self.revision, repo_type=self.kind))
        except Exception as error:
            if not others or not _is_not_found(error):
                raise
            path = self._download(*others)
            with suppress(OSError):  # Without the mark, the next run only asks again.
                self._absence_mark(name).parent.mkdir(parents=True, exist_ok=True)
                self._absence_mark(name).touch()
            return path
        # The cache links a large file to a blob that is named after its published SHA-256.
        published = path.readlink().name if path.is_symlink() else ""
        if re.fullmatch("[0-9a-f]{64}", published) and _checksum(path, "sha256") != published:
            for damaged in (path.resolve(), path.parent / path.readlink(), path):
                damaged.unlink(missing_ok=True)
            raise OSError("wrong checksum")
        return path


def _is_not_found(error: BaseException | None) -> bool:
    """Tell whether the server answered 404. Through a mirror, that answer is only the cause of the error raised."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return error is not None and (status == HTTPStatus.NOT_FOUND or _is_not_found(error.__cause__))


def _checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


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
    """A file whose origin is its URL.

    `md5` is as much of its MD5 checksum as its authors publish: all of it, its first digits, or nothing.
    """

    md5: str = ""

    def fetch(self) -> Path:
        from huggingface_hub import is_offline_mode

        if self.find() or is_offline_mode():
            return super().fetch()
        import pooch

        files = pooch.create(
            download_folder(),
            base_url="",
            registry={self.filename: None},  # pooch cannot check a prefix, so `_download` checks the sum.
            urls={self.filename: self.origin},
            retry_if_failed=_RETRIES,
        )
        try:
            files.fetch(self.filename, downloader=self._download)
        except (OSError, ValueError) as error:
            raise Unavailable(f"the download failed ({first_line(error)}): {self.instructions()}") from error
        return self.path

    def _download(self, url: str, partial: str, files: object) -> None:
        """Make one attempt. pooch tries again after a `ValueError` or a network error."""
        from pooch import HTTPDownloader
        from requests.exceptions import ChunkedEncodingError

        Path(partial).unlink()  # pooch made it readable by its owner alone, and the folder may be shared.
        try:
            HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16, timeout=30)(url, partial, files)
        except ChunkedEncodingError as error:
            raise ValueError("the connection closed early") from error
        if not _checksum(Path(partial), "md5").startswith(self.md5):
            raise ValueError("wrong checksum")
