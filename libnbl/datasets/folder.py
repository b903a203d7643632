"""`folder:PATH`: a folder per class, optionally under `train/` and `test/` or `val/`, or with a label table."""

from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from libnbl.datasets.dataset import Dataset, arrange_parts, counted, make_rows
from libnbl.datasets.folder_tables import open_tables_in
from libnbl.datasets.image_files import read_files, scan_files
from libnbl.datasets.labels import label_text, read_labels
from libnbl.datasets.layout import Layout
from libnbl.datasets.listing import ARCHIVE_SUFFIXES, IMAGE_SUFFIXES, Listing, Route, route_name
from libnbl.datasets.options import LABEL_KEYS, ReadOptions, refuse_other_keys
from libnbl.errors import InputError, NoLabels


def open_folder(root: Path, options: ReadOptions, listing: Listing | None = None) -> Dataset:
    if not root.is_dir():
        raise InputError(f"{root} is a file; name it as table:PATH (a label table), parquet:PATH or features:PATH")
    listing = listing or Listing(root)
    # Unsupported pictures take part in the layout, so that a class that has nothing else is noticed.
    pictures, layout = listing.images + listing.unsupported, None
    with suppress(InputError):  # A label table needs no layout. If there is none, the error is raised again below.
        layout = Layout(pictures, root, options)
    given = layout.labels() if layout else {}
    if (listing.images or options.images) and (dataset := open_tables_in(listing, given, options)):
        return dataset
    refuse_other_keys(options, (*LABEL_KEYS, "class_level"), root, "a folder of images")
    if options.tag_separator:
        raise InputError(f"{root} has a folder per class, and tags need a label table; remove tag_separator")
    _refuse_missing_images(listing, root)
    layout = layout or Layout(pictures, root, options)
    if not any(label for route, label in given.items() if layout.places[route][0] == "train"):
        raise NoLabels(f"{root} has no class folders and no label table")

    routes = sorted(given)
    labels = read_labels(
        pa.array([label_text(given[route]) for route in routes], pa.string()), options, root, "folders"
    )
    kept = dict(compress(zip(routes, labels.names.to_pylist(), strict=True), ~labels.is_ignored))
    unsupported = {route: kept.pop(route) for route in listing.unsupported if route in kept}
    readable = {(layout.places[route][0], label) for route, label in kept.items()}
    for route, label in unsupported.items():
        if label and (layout.places[route][0], label) not in readable:
            raise _unsupported(root, route, f", or list {label} in ignore_labels")

    ids, locators = scan_files(str(root.joinpath(*route)) for route in kept)
    rows = make_rows(ids, list(map(route_name, kept)), list(kept.values()), "train", **locators)
    dataset = arrange_parts(rows, np.array([layout.places[route][0] for route in kept], object))
    skipped = counted("Pictures in formats that cannot be read, and are not used", list(map(route_name, unsupported)))
    notes = layout.notes + dataset.notes + labels.notes + skipped + listing.notes
    return replace(dataset, read_images=read_files, notes=notes)


def _refuse_missing_images(listing: Listing, root: Path) -> None:
    for route in listing.broken_links:
        if route[-1].lower().endswith(IMAGE_SUFFIXES):
            raise InputError(f"{root / route_name(route)} is a link to a missing file; restore or remove such links")
    if listing.images:
        return
    if listing.unsupported:
        raise _unsupported(root, listing.unsupported[0])
    if archive := _first_file(listing, ARCHIVE_SUFFIXES):
        raise InputError(f"{root} holds no images, but it has the archive {archive}; unpack it")
    raise InputError(
        " ".join(
            [f"{root} holds no images; for tables, use table:PATH, parquet:PATH or features:PATH.", *listing.notes]
        )
    )


def _unsupported(root: Path, route: Route, otherwise: str = "") -> InputError:
    return InputError(f"{root / route_name(route)} and its like cannot be read; convert them to PNG or TIFF{otherwise}")


def _first_file(listing: Listing, suffixes: tuple[str, ...]) -> str | None:
    return next((route_name(route) for route in listing.others if route[-1].lower().endswith(suffixes)), None)
