"""`folder:PATH`: a folder per class, optionally under `train/` and `test/` or `val/`."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import pyarrow as pa

from libnbl.datasets.dataset import PART_NAMES, Dataset, Part, check_row_count, is_clutter, make_rows, read_parts
from libnbl.datasets.labels import label_text
from libnbl.errors import InputError
from libnbl.hashing import digest_file

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
_FILES_PER_THREAD_TASK = 256


def open_folder(root: Path) -> Dataset:
    if not root.is_dir():
        raise InputError(f"{root} is a file; name it as parquet:PATH (images) or features:PATH")
    images = list(_find_images(root, (), frozenset()))
    if not images:
        raise InputError(f"{root} holds no images; for tables, use parquet:PATH or features:PATH")
    check_row_count(len(images), root)
    parts, strays = _sort_into_parts(images)
    if not any(label for _, label in parts.get("train", [])):
        raise InputError(f"{root} has no class folders; put each class's images in a folder named after it")

    def read(labelled: list[tuple[str, str | None]], part: Part) -> pa.Table:
        files = [os.fsencode(root / name) for name, _ in labelled]
        names = [_printable(name) for name, _ in labelled]
        labels = [label for _, label in labelled]
        return make_rows(_digests(files), names, labels, part, file=pa.array(files, pa.binary()))

    rows, notes = read_parts(parts, read)
    if strays:
        notes += (f"{strays:,} images lie outside the training and test folders and are not used.",)
    return Dataset(rows, read_images=read_files, notes=notes)


def read_files(rows: pa.Table) -> Iterator[bytes]:
    return (Path(os.fsdecode(file)).read_bytes() for file in rows["file"].to_pylist())


def _find_images(folder: Path, route: tuple[str, ...], above: frozenset[Path]) -> Iterator[tuple[str, ...]]:
    """Each image's path from the root, as a tuple. Links are followed, except in a circle."""
    # A study's output may lie among the images, and its figures are not a class.
    if (real := folder.resolve()) in above or (route and (folder / "study.json").exists()):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _find_images(Path(entry), (*route, entry.name), above | {real})
        elif entry.name.lower().endswith(_SUFFIXES):
            yield (*route, entry.name)


def _sort_into_parts(images: list[tuple[str, ...]]) -> tuple[dict[Part, list[tuple[str, str | None]]], int]:
    """Each part's images with their labels, and the number that belong to no part."""
    # A folder called train that holds no class folders is itself a class, as in plane/, ship/, train/.
    is_split = any(len(route) > 2 and PART_NAMES.get(route[0].lower()) == "train" for route in images)
    parts: dict[Part, list[tuple[str, str | None]]] = {}
    strays = 0
    for route in images:
        part = PART_NAMES.get(route[0].lower()) if is_split else "train"
        if part is None:
            strays += 1
            continue
        within = route[1:] if is_split else route
        unlabelled = len(within) == 1 or "unlabelled" in (part, PART_NAMES.get(within[0].lower()))
        label = None if unlabelled else label_text(_printable(within[0]))
        parts.setdefault(part, []).append(("/".join(route), label))
    return parts, strays


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _digests(files: list[bytes]) -> list[str]:
    def digest_batch(start: int) -> list[str]:
        return [digest_file(Path(os.fsdecode(file))) for file in files[start : start + _FILES_PER_THREAD_TASK]]

    with ThreadPoolExecutor() as threads:
        return list(chain.from_iterable(threads.map(digest_batch, range(0, len(files), _FILES_PER_THREAD_TASK))))
