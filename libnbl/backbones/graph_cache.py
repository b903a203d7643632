"""Networks' ONNX graphs, kept on this machine so that each is made once, whichever worker or study needs it."""

import os
import re
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from filelock import FileLock

from libnbl.backbones.backbone import NotConvertible
from libnbl.downloads import download_folder
from libnbl.files import replacing
from libnbl.hashing import digest_values

# Raise it when the same network would give another graph.
_GRAPH_VERSION = 1
_LIBRARIES = ("torch", "timm", "open-clip-torch", "transformers", "onnxscript", "openvino")
_MOST_BYTES = 4 << 30
_SECONDS_TO_WAIT, _SECONDS_UNTIL_ABANDONED = 600, 86_400
_ENTRY, _LEFTOVER = re.compile(r"[0-9a-f]{32}\.zip"), re.compile(r"[0-9a-f]{32}\.lock|\.[0-9a-f]{32}\.partial")


def cached(make: Callable[[], bytes], *inputs: object) -> bytes:
    """Return what `make` gives for these inputs. If it raises `NotConvertible`, that is remembered too.

    Processes that want the same entry wait for the first one. Where nothing can be written, each makes its own.
    """
    path = download_folder() / "graphs" / f"{digest_values(inputs, _GRAPH_VERSION, _versions())}.zip"
    if not (entry := _read(path)):
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # Some network disks have no locks.
                path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(path.with_suffix(".lock"), timeout=_SECONDS_TO_WAIT))
            entry = _read(path) or _made(make, path)
    kind, content = entry
    if kind == "failure":
        raise NotConvertible(content.decode())
    return content


def _versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _read(path: Path) -> tuple[str, bytes] | None:
    """Return an entry, unless it is absent or damaged. It is a ZIP file for the sake of the checksum."""
    with suppress(OSError):
        os.utime(path)  # The entries that were used least recently are removed first.
    with suppress(OSError, zipfile.BadZipFile, EOFError, ValueError), zipfile.ZipFile(path) as archive:
        (kind,) = archive.namelist()
        return kind, archive.read(kind)
    return None


def _made(make: Callable[[], bytes], path: Path) -> tuple[str, bytes]:
    try:
        kind, content = "content", make()
    except NotConvertible as error:
        kind, content = "failure", str(error).encode(errors="replace")
    with suppress(OSError):
        with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.writestr(kind, content)
        _make_room(path.parent)
    return kind, content


def _make_room(folder: Path) -> None:
    """Remove the oldest entries beyond the limit, and what killed processes left. Any other file stays."""
    total, files = 0, {file: file.stat() for file in folder.iterdir()}
    for file, status in sorted(files.items(), key=lambda item: -item[1].st_mtime):
        is_entry = _ENTRY.fullmatch(file.name)
        total += status.st_size if is_entry else 0
        is_abandoned = _LEFTOVER.fullmatch(file.name) and status.st_mtime < time.time() - _SECONDS_UNTIL_ABANDONED
        if is_abandoned or (is_entry and total > _MOST_BYTES):
            file.unlink(missing_ok=True)
