"""What `nbl predict` reads: an image, a folder of any shape, Parquet images, or a feature table."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from libnbl.datasets.columns import INDEX_NAME, is_id_name
from libnbl.datasets.dataset import counted, map_rows
from libnbl.datasets.feature_files import FeatureFile, finite_blocks, read_raw, take_features
from libnbl.datasets.listing import Listing, refuse_archive, valid_utf8
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.parquet import images_in
from libnbl.datasets.sequences import COLUMNS as SEQUENCE_COLUMNS
from libnbl.errors import InputError


@dataclass(frozen=True)
class NamedImages:
    """Iterating gives each image's name and bytes, once. `notes` accounts for the files that are passed over."""

    images: Iterable[tuple[str, bytes]]
    count: int
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        return iter(self.images)


def named_images(path: Path, image_column: str | None = None) -> NamedImages:
    """Find the images to label. Each is named by its path, or by its row number in a Parquet file."""
    refuse_archive(path)
    if not path.is_dir() and path.suffix.lower() == ".parquet":
        count = 0
        with suppress(pa.ArrowException):  # Reading the file says what is wrong with it.
            # The training data may have been of another shape, such as a label table.
            image_column = image_column if image_column in pq.read_schema(path).names else None
            count = pq.read_metadata(path).num_rows
        return NamedImages(((str(row), content) for row, content in enumerate(images_in(path, image_column))), count)
    files, notes = [path], tuple[str, ...]()
    if path.is_dir():
        listing = Listing(path)
        # A picture in an unsupported format gets a row too, as an unreadable image.
        files, notes = [path.joinpath(*route) for route in sorted(listing.images + listing.unsupported)], listing.notes
        if not files:
            raise InputError(" ".join([f"{path} holds no images.", *notes]))
    return NamedImages(((valid_utf8(str(file)), file.read_bytes()) for file in files), len(files), notes)


def named_features(
    path: Path, columns: list[str] | None, feature_columns: tuple[str, ...] | None = None
) -> tuple[pa.Array, FeatureFile]:
    """Read the rows to label, with the training file's `columns` if it named them, and return a name for each.

    A row's name is its id, or its index, or else its number from 0. `feature_columns` is the study's key, which
    matters where it names a column of lists.
    """
    refuse_archive(path)
    options = ReadOptions(feature_columns=None if columns else feature_columns)
    raw = read_raw(path, options, columns or ["label"], is_training=False)
    if path.suffix.lower() in (".csv", ".tsv") and not columns and "label" not in raw.columns:
        # Without a known name, the first row of numbers could be taken for the header.
        raise InputError(f"{path} needs a header row with a column called label, which may be empty")
    table = take_features(raw, columns)
    for _ in finite_blocks(table.features, table.columns, path):  # So that a fault is found before any row is labelled.
        pass
    complete = [name for name, column in table.others.items() if is_id_name(name) and not column.null_count]
    # A repeating id, such as the patient, names a row less well than one that is unique.
    chosen = sorted(complete, key=lambda name: (bool(INDEX_NAME.fullmatch(name)), _repeats(table.others[name])))[:1]
    names = table.others[chosen[0]] if chosen else pa.array(np.arange(raw.count))
    unused = [repr(name) for name in table.others if name not in ("", "label", "picked", *chosen, *SEQUENCE_COLUMNS)]
    notes = counted("Columns that the head was not fitted on, and are not used", unused, most=20)
    return map_rows(str, names), replace(table, notes=notes)


def _repeats(column: pa.ChunkedArray) -> bool:
    return len(map_rows(str, column).unique()) < len(column)
