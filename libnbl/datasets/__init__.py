"""Sources of labelled images or ready features. Each file reads one kind into a `Dataset`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libnbl.datasets.builtin import BUILTIN
from libnbl.datasets.dataset import TAG_JOINER, Dataset
from libnbl.datasets.extra_labels import batch_tables, open_folder_to_label, with_extra_labels
from libnbl.datasets.feature_files import SUFFIXES as FEATURE_SUFFIXES
from libnbl.datasets.features import open_features
from libnbl.datasets.folder import open_folder
from libnbl.datasets.listing import TABLE_SUFFIXES, refuse_archive
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.parquet import open_parquet
from libnbl.datasets.table import open_table
from libnbl.downloads import Download
from libnbl.errors import InputError, unknown_name
from libnbl.files import expand_home, full_location
from libnbl.locations import S3Path, exists, locate

__all__ = ["TAG_JOINER", "Dataset", "full_name", "holds_images", "locate_input", "missing_downloads", "open_dataset"]


@dataclass(frozen=True)
class Source:
    """One kind of dataset. A file named with no scheme belongs to the first source that has its suffix."""

    open: Callable[[Any, ReadOptions], Dataset]
    holds_images: bool
    suffixes: tuple[str, ...] = ()


_SCHEMES = {
    "folder": Source(open_folder, holds_images=True),
    "table": Source(open_table, holds_images=True, suffixes=TABLE_SUFFIXES),
    "parquet": Source(open_parquet, holds_images=True, suffixes=(".parquet",)),
    "features": Source(open_features, holds_images=False, suffixes=FEATURE_SUFFIXES),
}


def full_name(name: str, base: Path) -> str:
    """Return a dataset's name with its scheme, and with a relative path taken from `base`."""
    if name in BUILTIN:
        return name
    scheme, location = _split_scheme(name)
    if not location:
        raise InputError(f"the dataset {name!r} needs a path")
    if isinstance(path := full_location(location, base), S3Path):
        if scheme not in (None, "parquet"):
            raise InputError(f"only parquet: reads from S3; copy {path} to a disk")
        return f"parquet:{path}"
    if exists(path):
        return f"{scheme or next(iter(_schemes_for(path)), 'folder')}:{path}"
    if location != name or (":" not in name and "/" in name):
        raise InputError(f"dataset {name!r}: {path} does not exist")
    spelt_right = [f"{scheme}:{name.partition(':')[2] or 'PATH'}" for scheme in _SCHEMES]
    raise unknown_name("dataset or folder", name, [*BUILTIN, *spelt_right])


def open_dataset(name: str, options: ReadOptions | None = None) -> Dataset:
    """Read the dataset with this full name, downloading it if need be."""
    options = options or ReadOptions()
    tables, root = added_tables(name, options), Path(name.partition(":")[2])
    # A folder's only table is read as a label table, with all its columns, unless there are other labels to add it to.
    is_alone = len(tables) == 1 and not options.extra_labels
    if not tables or (is_alone and not any(root.glob("*/"))):
        return _open_source(name, options)
    dataset = open_to_label(name, options, tables)
    if is_alone and dataset.rows["label"].null_count == len(dataset.rows):
        return open_table(tables[0], options)
    return with_extra_labels(dataset, tables, options)


def added_tables(name: str, options: ReadOptions) -> list[Path]:
    """List the tables whose labels are laid over a dataset's own: the batches in its folder, and `extra_labels`."""
    scheme, _, location = name.partition(":")
    found = batch_tables(Path(location), options) if scheme == "folder" else []
    named = {table.resolve(): table for table in map(Path, options.extra_labels or ())}
    return list(({table.resolve(): table for table in found if table.resolve() not in named} | named).values())


def open_to_label(name: str, options: ReadOptions, tables: Sequence[Path], classes: Collection[str] = ()) -> Dataset:
    """Read a dataset, which may have no labels yet, without those of these tables. `classes` are the user's names."""
    scheme, _, location = name.partition(":")
    if scheme == "folder" and Path(location).is_dir():
        return open_folder_to_label(Path(location), options, tables, classes)
    return _open_source(name, options)


def _open_source(name: str, options: ReadOptions) -> Dataset:
    if name in BUILTIN:
        return BUILTIN[name].open(name, options)
    scheme, _, location = name.partition(":")
    refuse_archive(path := locate(location))
    return _SCHEMES[scheme].open(path, options)


def holds_images(name: str) -> bool:
    """Tell whether the dataset with this full name holds images, and not ready features."""
    return _SCHEMES[_split_scheme(name)[0] or "folder"].holds_images


def locate_input(name: str, *, expects_images: bool) -> tuple[Path, bool]:
    """Return the path of something to be labelled, and whether it holds images and not ready features.

    A Parquet file may hold either. With no scheme before it, it is taken to hold what is expected.
    """
    scheme, location = _split_scheme(name)
    if isinstance(remote := locate(location), S3Path):
        raise InputError(f"what is to be labelled must be on a disk; copy {remote} there")
    if not exists(path := expand_home(location)):
        raise InputError(f"{path} does not exist")
    kinds = {_SCHEMES[each].holds_images for each in ([scheme] if scheme else _schemes_for(path))}
    has_images = expects_images if len(kinds) > 1 else False not in kinds
    if has_images and path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(f"{path} is a table, and this head takes images; give their folder, and not a feature table")
    return path, has_images


def missing_downloads(name: str) -> list[Download]:
    """List the files that opening this dataset would have to download."""
    return [file for file in BUILTIN[name].files() if not file.find()] if name in BUILTIN else []


def _split_scheme(name: str) -> tuple[str | None, str]:
    scheme, _, location = name.partition(":")
    return (scheme, location) if scheme in _SCHEMES else (None, name)


def _schemes_for(path: Path) -> list[str]:
    return [name for name, source in _SCHEMES.items() if path.suffix.lower() in source.suffixes and not path.is_dir()]
