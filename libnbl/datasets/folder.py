"""`folder:PATH`: a folder per class, optionally under `train/` and `test/` or `val/`."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import pyarrow as pa

from libnbl.datasets.dataset import (
    PART_NAMES,
    Dataset,
    Part,
    check_row_count,
    is_clutter,
    make_rows,
    part_named_in,
    read_parts,
)
from libnbl.datasets.labels import label_text
from libnbl.errors import InputError, some
from libnbl.hashing import digest_file

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
_UNSUPPORTED = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".dcm", ".jxl", ".exr", ".psd", ".svg")
_FILES_PER_THREAD_TASK = 256

# A file's path from the root.
Route = tuple[str, ...]


def open_folder(root: Path) -> Dataset:
    if not root.is_dir():
        raise InputError(f"{root} is a file; name it as parquet:PATH (images) or features:PATH")
    images, skipped = _without_unsupported(list(find_images(root)), root)
    if not images:
        raise InputError(f"{root} holds no images; for tables, use parquet:PATH or features:PATH")
    check_row_count(len(images), root)
    parts, strays = _sort_into_parts(images, root)
    if not any(label for _, label in parts.get("train", [])):
        raise InputError(f"{root} has no class folders; put each class's images in a folder named after it")

    def read(labelled: list[tuple[str, str | None]], part: Part) -> pa.Table:
        files = [os.fsencode(root / name) for name, _ in labelled]
        names = [printable(name) for name, _ in labelled]
        labels = [label for _, label in labelled]
        return make_rows(_digests(files), names, labels, part, file=pa.array(files, pa.binary()))

    rows, notes = read_parts(parts, read)
    if strays:
        notes += (f"{strays:,} images lie outside the training and test folders and are not used.",)
    return Dataset(rows, read_images=read_files, notes=notes + skipped)


def read_files(rows: pa.Table) -> Iterator[bytes]:
    return (Path(os.fsdecode(file)).read_bytes() for file in rows["file"].to_pylist())


def find_images(folder: Path, route: Route = (), above: frozenset[Path] = frozenset()) -> Iterator[Route]:
    """Links are followed, except in a circle."""
    # A study's output may lie among the images, and its figures are not a class.
    if (real := folder.resolve()) in above or (route and (folder / "study.json").exists()):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from find_images(Path(entry), (*route, entry.name), above | {real})
        elif entry.name.lower().endswith(_SUFFIXES + _UNSUPPORTED):
            if not entry.is_file():
                raise InputError(f"{printable(entry.path)} is a link to a missing file; restore or remove such links")
            yield (*route, entry.name)


def _without_unsupported(found: list[Route], root: Path) -> tuple[list[Route], tuple[str, ...]]:
    """A camera's raw file beside its JPEG is left out, but a whole class must not vanish."""
    images = [route for route in found if route[-1].lower().endswith(_SUFFIXES)]
    if len(images) == len(found):
        return images, ()
    held = {route[:depth] for route in images for depth in range(len(route))}
    # A class is a folder at the top, or one level down under a part.
    if lost := [route for route in found if route[:-1][: 2 if part_named_in(route[0]) else 1] not in held]:
        raise InputError(f"{root.joinpath(*lost[0])} and its like cannot be read; convert them to JPEG or PNG")
    return images, (
        f"Pictures in raw or other formats that cannot be read, and are not used: {len(found) - len(images):,}.",
    )


def _find_parts(images: list[Route], root: Path) -> dict[str, Part]:
    """The part that each top folder holds; none if the top folders are classes, as in plane/, ship/, train/."""
    inner: dict[str, set[str]] = {}
    for route in images:
        if len(route) > 1:
            inner.setdefault(route[0], set()).update(route[1:-1][:1])
    named = {name: part for name in inner if (part := part_named_in(name))}
    classes = {label for name in named if named[name] == "train" for label in inner[name]}
    # training_set/ is a part if its classes recur in test_set/; freight train/ and test tube/ are classes.
    is_confirmed = any(part in ("test", "validation") and inner[name] & classes for name, part in named.items())
    if not is_confirmed:
        named = {name: part for name, part in named.items() if name.lower() in PART_NAMES}
    others = [name for name in inner if name not in named]
    if not any(inner[name] for name in named if named[name] == "train"):
        if len(inner) > 1 and all(map(part_named_in, inner)):
            raise InputError(f"{root}: {some(list(inner))} look like parts of a split; give each a folder per class")
        return {}
    if others and not {"test", "validation"} & set(named.values()):
        raise InputError(
            f"{root}: with {some(others)} beside it, train may be a class or the training part; "
            "rename it if it is a class, or else give its own path"
        )
    return named


def _sort_into_parts(images: list[Route], root: Path) -> tuple[dict[Part, list[tuple[str, str | None]]], int]:
    """Each part's images with their labels, and the number that belong to no part."""
    top_folders = _find_parts(images, root)
    parts: dict[Part, list[tuple[str, str | None]]] = {}
    strays = 0
    for route in images:
        part = top_folders.get(route[0]) if top_folders else "train"
        if part is None:
            strays += 1
            continue
        within = route[1:] if top_folders else route
        unlabelled = len(within) == 1 or "unlabelled" in (part, PART_NAMES.get(within[0].lower()))
        label = None if unlabelled else label_text(printable(within[0]))
        parts.setdefault(part, []).append(("/".join(route), label))
    return parts, strays


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _digests(files: list[bytes]) -> list[str]:
    def digest_batch(start: int) -> list[str]:
        return [digest_file(Path(os.fsdecode(file))) for file in files[start : start + _FILES_PER_THREAD_TASK]]

    with ThreadPoolExecutor() as threads:
        return list(chain.from_iterable(threads.map(digest_batch, range(0, len(files), _FILES_PER_THREAD_TASK))))
