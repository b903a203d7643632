"""Which file each cell of a label table names, and which other images belong with those."""

# Paths are plain strings here, because a Path for each of a million files is slow.
# ruff: noqa: PTH100, PTH113

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from libnbl.datasets.dataset import Part, part_named_in
from libnbl.datasets.listing import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, Listing, is_hidden, valid_utf8
from libnbl.errors import InputError, some

_MASK_FOLDER = re.compile(r"(.*[ _.-])?(masks|segmentations?|annotations?|thumb(nail)?s|gt|ground.?truth)", re.I)
_MASK_FILE = re.compile(r"[ _.-](mask|seg|segmentation|gt|thumb(nail)?)\.\w+$", re.IGNORECASE)
_SUFFIXES = frozenset(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
_URL = re.compile(r"\w\w+://|/data/(upload|local-files)/")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts it before the name of each uploaded file.

_Files = Sequence[str]
# A folder and a file extension.
_Place = tuple[str, str]


class ImageSearch:
    """Lists each folder at most once, however many tables and columns ask about it."""

    def __init__(self, listing: Listing | None = None) -> None:
        self._listed: dict[str, list[str]] = {}
        self._indexes: dict[tuple[str, Part | None], _Index] = {}
        self.unsupported: list[str] = []
        if listing:
            self._remember(listing)

    def under(self, folder: str) -> list[str]:
        """List the images in a folder and its subfolders."""
        if folder in self._listed:
            return self._listed[folder]
        prefix = f"{folder}/"
        for root, files in self._listed.items():
            if is_within(folder, root) and (found := [file for file in files if file.startswith(prefix)]):
                return found
        return self._remember(Listing(Path(folder), strict=False))

    def match(self, cells: Sequence[str], folder: str, part: Part | None, *, only_there: bool) -> list[_Files]:
        """List the files that each cell may name: the one at its path, or else those under `folder` with its stem.

        `part` is what the table's own name says, so that the ids of `train.csv` are not looked for in `test/`.
        """
        paths = [direct_path(cell, folder, only_there=only_there) if "." in cell else None for cell in cells]
        if all(paths):
            return [(path,) for path in paths if path]
        found = list(filter(None, paths))
        if 2 * len(found) > len(cells) and not only_there:
            # The table may lie anywhere, such as in a home folder, which is too large to search.
            index = _Index(self._beside(_folders_of(found), folder), folder, part)
        elif (folder, part) in self._indexes:
            index = self._indexes[folder, part]
        else:
            index = self._indexes[folder, part] = _Index(self.under(folder), folder, part)
        # A spreadsheet that took the ids for numbers has dropped the leading zeros of all of them.
        lost_zeros = not any(cell.startswith("0") and cell[1:2].isdigit() for cell in cells)
        # If some cells' folders are right, a folder that is missing must not lend its names to another's files.
        has_folders = any(path and "/" in _as_path(cell) for cell, path in zip(cells, paths, strict=True))

        def by_stem(cell: str) -> _Files:
            files = index.find(cell, lost_zeros)
            if not found or _URL.match(cell):
                return files
            if has_folders:
                files = [file for file in files if is_in_named_folder(file, cell)]
            if cell.lower().endswith(IMAGE_SUFFIXES):
                gone = os.path.abspath(os.path.join(folder, _as_path(cell)))  # noqa: PTH118
                files = [file for file in files if not index.reuses_names(_place(gone), _place(file))]
            return files

        return [(path,) if path else by_stem(cell) for cell, path in zip(cells, paths, strict=True)]

    def _beside(self, parents: set[str], folder: str) -> list[str]:
        """List the images in these folders or, if several lie under `folder`, in the tree that they span."""
        if len(parents) > 1 and is_within(top := os.path.commonpath(list(parents)), folder):
            return self.under(top)
        return [
            entry.path
            for parent in sorted(parents)
            for entry in os.scandir(parent)
            if entry.name.lower().endswith(IMAGE_SUFFIXES) and not is_hidden(entry.name) and entry.is_file()
        ]

    def pool(self, listed: set[str], folder: str) -> set[str]:
        """Find the images of a kind with those `listed`: beside them, or in a folder such as `test/`, but no masks."""
        parents = _folders_of(listed)
        found = set(self._beside(parents, folder))
        above = {str(top) for parent in parents for top in Path(parent, "file").parents if top.is_relative_to(folder)}
        for entry in (entry for top in (above - parents) | (above & {folder}) for entry in os.scandir(top)):
            if entry.is_dir() and not is_hidden(entry.name) and part_named_in(entry.name) in ("test", "unlabelled"):
                found.update(self.under(entry.path))
        return without_masks(found - listed, folder)

    def seen(self) -> set[str]:
        """Return every image that has been listed so far."""
        return set().union(*self._listed.values())

    def _remember(self, listing: Listing) -> list[str]:
        root = os.path.abspath(listing.root)
        prefix = root.rstrip("/") + "/"
        self._listed[root] = [prefix + "/".join(route) for route in listing.images]
        self.unsupported += [route[-1] for route in listing.unsupported]
        return self._listed[root]


def direct_path(cell: str, folder: str, *, only_there: bool) -> str | None:
    """Take a cell for a path: absolute, or relative to `folder`, or else to the current folder."""
    cell = _as_path(cell)
    if not cell.lower().endswith(IMAGE_SUFFIXES):
        return None
    for base in (folder, None) if "/" in cell and not only_there else (folder,):
        path = os.path.normpath(cell if cell[0] == "/" else f"{base or Path.cwd()}/{cell}")
        if os.path.isfile(path) and (not only_there or is_within(path, folder)):
            return path
    return None


def one_file_each(cells: Sequence[str], candidates: Sequence[_Files], table: Path) -> list[str | None]:
    """Take each cell's only candidate, and refuse a cell that has several."""
    if unclear := [(cell, files) for cell, files in zip(cells, candidates, strict=True) if len(files) > 1]:
        cell, files = unclear[0]
        names = some([valid_utf8(os.path.relpath(file, table.parent)) for file in files])
        others = f", and {len(unclear) - 1:,} more names are as unclear" if unclear[1:] else ""
        raise InputError(
            f"{table}: {cell[:200]!r} could be {names}{others}; "
            "choose their folder with --set images=FOLDER, or write each file's path with its extension"
        )
    return [files[0] if files else None for files in candidates]


def is_in_named_folder(file: str, cell: str) -> bool:
    """Tell whether a file lies in the folders that a cell names: all those of a relative path, or else the last."""
    *steps, _ = _plain(_as_path(cell)).split("/")
    is_absolute = bool(steps) and (not steps[0] or steps[0].endswith(":"))
    ending = "".join(f"/{step}" for step in (steps[-1:] if is_absolute else steps) if step.strip("."))
    return _plain(file.rpartition("/")[0]).endswith(ending)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def without_masks(files: Collection[str], folder: str) -> set[str]:
    """Leave out the files whose name, or whose folder below `folder`, says that they are masks or thumbnails."""
    is_mask_folder = cache(lambda parent: any(map(_MASK_FOLDER.fullmatch, _steps_below(parent, folder))))
    return {file for file in files if not is_mask_folder(file.rpartition("/")[0]) and not _MASK_FILE.search(file[-20:])}


class _Index:
    """Image files by their stem, whatever its letter case."""

    def __init__(self, files: Sequence[str], folder: str, part: Part | None) -> None:
        below = {parent: _steps_below(parent, folder) for parent in _folders_of(files)}
        parts = {parent: set(map(part_named_in, steps)) - {None} for parent, steps in below.items()}
        has_own_folder = any(part in named for named in parts.values())
        self._folder, self._folder_names = folder, {_plain(step) for steps in below.values() for step in steps}
        self._has_masks = any(map(_MASK_FOLDER.fullmatch, self._folder_names)) and bool(without_masks(files, folder))
        if has_own_folder:
            files = [file for file in files if part in (parts[file.rpartition("/")[0] or "/"] or {part})]
        self._by_stem: dict[str, _Files] = {}
        self._reuses: dict[tuple[_Place, _Place], bool] = {}
        shared = defaultdict(list)  # Few stems are shared, and a list for every file would be slow.
        for file in files:
            name = file[file.rfind("/") + 1 :]
            stem = _split_suffix(_plain(name))[0]
            if stem in self._by_stem:
                shared[stem].append(file)
            else:
                self._by_stem[stem] = (file,)
        self._by_stem |= {stem: (*self._by_stem[stem], *more) for stem, more in shared.items()}

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        by_number: dict[str, list[str]] = defaultdict(list)
        for stem in filter(str.isdigit, self._by_stem):
            by_number[stem.lstrip("0") or "0"].extend(self._by_stem[stem])
        return by_number

    @cached_property
    def _stems_at(self) -> dict[_Place, set[str]]:
        stems = defaultdict(set)
        for stem, files in self._by_stem.items():
            for file in files if len(files) > 1 else ():
                stems[_place(file)].add(stem)
        return dict(stems)

    def reuses_names(self, one: _Place, other: _Place) -> bool:
        """Tell whether two places have stems in common, as two cameras' folders do.

        A file that is gone from one place has then not moved to the other: the file there is another picture.
        """
        if (one, other) not in self._reuses:
            first, second = (self._stems_at.get(place, set()) for place in (one, other))
            self._reuses[one, other] = one != other and not first.isdisjoint(second)
        return self._reuses[one, other]

    def find(self, cell: str, lost_zeros: bool) -> _Files:
        """List the files that a cell may name."""
        if len(files := self._by_stem.get(cell, ())) == 1 and not self._has_masks:
            return files
        path = _as_path(cell)
        *steps, name = _plain(path).split("/")
        stem, suffix = _split_suffix(name)
        files = self._by_stem.get(stem) or self._by_stem.get(name, [])
        if not files and "/upload/" in path:
            files = self._by_stem.get(_UPLOAD_PREFIX.sub("", stem), [])
        if not files and lost_zeros:
            files = self._by_number.get(stem, [])
        if steps and steps[-1] in self._folder_names:  # If cat/1.jpg is gone, dog/1.jpg is not it.
            files = [file for file in files if _plain(file).split("/")[-2] == steps[-1]]
        if len(files) == 1 and self._has_masks and not steps:
            return list(without_masks(files, self._folder))
        if len(files) < 2:
            return files

        def likeness(file: str) -> tuple[int, bool, bool]:
            *folders, own = _plain(file).split("/")
            shared = sum(folders[-depth:] == steps[-depth:] for depth in range(1, len(steps) + 1))
            same_case = _split_suffix(file)[0].endswith("/" + _split_suffix(path)[0].rpartition("/")[2])
            return shared, bool(suffix) and own.endswith(suffix), same_case

        ranks = list(map(likeness, files))
        best = max(ranks)
        return [file for file, rank in zip(files, ranks, strict=True) if rank == best]


def _folders_of(files: Collection[str]) -> set[str]:
    return {file[: file.rfind("/")] or "/" for file in files}


def _place(file: str) -> _Place:
    return file.rpartition("/")[0], _split_suffix(file)[1]


def _as_path(cell: str) -> str:
    """Turn a URL or a Windows path into a path with slashes."""
    if url := _URL.match(cell):
        address, _, query = cell.partition("?")
        cell = query[2:].partition("&")[0] if query.startswith("d=") else address.partition("#")[0]
        cell = unquote(cell.removeprefix(url[0]) if "://" in url[0] else cell)
    # The escapes that `valid_utf8` writes are no separators.
    return re.sub(r"\\(?!x[89a-f][0-9a-f])", "/", cell) if "\\" in cell else cell


def _split_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, ending) if (ending := dot + suffix.lower()) in _SUFFIXES else (name, "")


def _plain(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", valid_utf8(name)).casefold()


def _steps_below(parent: str, folder: str) -> list[str]:
    return parent[len(folder) :].split("/")[1:] if is_within(parent, folder) else [parent.rpartition("/")[2]]
