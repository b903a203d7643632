"""The files under a folder, sorted into images and everything else, so that each can be accounted for."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from PIL import Image

from libnbl.datasets.dataset import check_row_count, counted
from libnbl.datasets.scanning import READING_THREADS
from libnbl.errors import InputError
from libnbl.files import is_output_folder
from libnbl.locations import Location

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")
UNSUPPORTED_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".jxl", ".exr", ".psd", ".svg"),
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".svs", ".ndpi", ".czi", ".nd2", ".lif", ".lsm", ".fits", ".pcx"),
)
# Annotations are too many to open, and a backup or a thumbnail would double its image.
_NEVER_IMAGES = (".txt", ".json", ".xml", ".bak", ".orig", "~", ".tmp", ".part", ".crdownload", ".thm")
_FORMATS_KNOWN_BY_CONTENT = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP")
_CLUTTER = re.compile(
    r"\._.*|\.DS_Store|\.git.*|\.ipynb_checkpoints|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|Thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)

# The names on the way from the root to a file.
Route = tuple[str, ...]


class Listing:
    """Everything under `root` except clutter. Links are followed, unless they lead in a circle.

    Unless it is `strict`, a subfolder that may not be read is passed over.
    """

    def __init__(self, root: Path, *, strict: bool = True) -> None:
        self.root, self._strict = root, strict
        self.images: list[Route] = []
        self.unsupported: list[Route] = []
        self.others: list[Route] = []
        self.broken_links: list[Route] = []
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self._readers = ThreadPoolExecutor(READING_THREADS)
        try:
            self._walk(root, _entries(root), (), frozenset([root.resolve()]))
        finally:
            self._readers.shutdown(cancel_futures=True)

    @property
    def notes(self) -> tuple[str, ...]:
        """Account for all that is neither an image nor in an unsupported image format."""
        skipped = {
            "Files that are not images, and are not used": list(map(route_name, self.others)),
            "Links whose target is missing": list(map(route_name, self.broken_links)),
            **self._skipped,
        }
        return tuple(note for what, names in skipped.items() for note in counted(what, names))

    def _walk(self, folder: Path, entries: list[os.DirEntry[str]], route: Route, above: frozenset[Path]) -> None:
        # The next few subfolders are listed meanwhile, since a shared disk keeps each listing waiting.
        subfolders = (each for each in entries if each.is_dir(follow_symlinks=False) and not is_hidden(each.name))
        ahead: dict[str, Future[list[os.DirEntry[str]]]] = {}
        for entry in entries:
            here = (*route, entry.name)
            if _CLUTTER.fullmatch(entry.name):
                continue
            if is_hidden(entry.name):
                if count := sum(name.lower().endswith(IMAGE_SUFFIXES) for name in _files_in(entry)):
                    what = "Hidden files and folders with images, which are not used unless renamed without the dot"
                    self._skipped[what].append(f"{route_name(here)} with {count:,}")
            elif entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 (False also for a loop of links.)
                self.broken_links.append(here)
            elif entry.is_dir():
                for each in islice(subfolders, max(0, READING_THREADS - len(ahead))):
                    ahead[each.name] = self._readers.submit(_entries, each)
                listed = ahead.pop(entry.name).result if entry.name in ahead else partial(_entries, entry)
                self._enter(Path(entry), listed, here, above)
            elif entry.name.lower().endswith(UNSUPPORTED_SUFFIXES):
                self.unsupported.append(here)
            else:
                (self.images if entry.is_file() and _is_image(entry) else self.others).append(here)
        check_row_count(len(self.images), folder)

    def _enter(
        self, folder: Path, listed: Callable[[], list[os.DirEntry[str]]], route: Route, above: frozenset[Path]
    ) -> None:
        before = len(self.images)
        if (real := folder.resolve()) in above:
            self._skipped["Links back to a folder above them, which are not followed"].append(route_name(route))
        elif is_output_folder(folder):
            self._skipped["Output folders of libnbl, which are not used"].append(route_name(route))
        elif self._strict or os.access(folder, os.R_OK | os.X_OK):
            self._walk(folder, listed(), route, above | {real})
            if len(self.images) == before:
                self._skipped["Folders that hold no usable image"].append(route_name(route))


def is_hidden(name: str) -> bool:
    """Tell whether a name is hidden or clutter. A dot before a digit, as in `.22 LR`, is a decimal point."""
    return bool(_CLUTTER.fullmatch(name)) or (name.startswith(".") and not name[1:2].isdigit())


def refuse_archive(path: Location) -> None:
    if path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file():
        raise InputError(f"{path} is an archive; unpack it, and give the path of what it holds")


def valid_utf8(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def route_name(route: Route) -> str:
    return valid_utf8("/".join(route))


def _entries(folder: os.PathLike[str]) -> list[os.DirEntry[str]]:
    return sorted(os.scandir(folder), key=lambda entry: entry.name)


def _files_in(entry: os.DirEntry[str]) -> Iterator[str]:
    yield entry.name
    for _, _, names in os.walk(entry):
        yield from names


def _is_image(file: os.DirEntry[str]) -> bool:
    """Go by a file's suffix or, where that says nothing, by its content."""
    if file.name.lower().endswith(IMAGE_SUFFIXES + _NEVER_IMAGES):
        return file.name.lower().endswith(IMAGE_SUFFIXES)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file.path, formats=_FORMATS_KNOWN_BY_CONTENT):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
