"""`nbl suggest` and `nbl label`."""

import csv
from pathlib import Path

import libnbl
from libnbl.cli.parameters import Repeated


def suggest(
    *,
    dataset: str,
    output: Path,
    backbone: str | None = None,
    count: int = 50,
    classes: str | None = None,
    set: Repeated = (),
    cache: str | None = None,
) -> int:
    """Write the images to label next to a table, to be filled in.

    Parameters
    ----------
    dataset
        A folder of images, which need have no labels, or any other dataset with unlabelled rows.
    output
        A CSV file: path, label, picked. If it exists, its labels are used and the new rows are added to it.
    backbone
        By default the first of a study's default backbones.
    count
        How many images to add.
    classes
        The names of the classes, with commas between them.
    set
        KEY=VALUE, a key of a study that says how to read the dataset. Repeatable.
    cache
        Where the features go; by default a cache of your own, which nbl label and nbl run reuse.
    """
    libnbl.suggest(dataset, output, backbone=backbone, count=count, classes=_names(classes), set=set, cache=cache)
    return 0


def label(
    images: str,
    /,
    *,
    classes: str | None = None,
    labels: Path | None = None,
    port: int | None = None,
    backbone: str | None = None,
    set: Repeated = (),
    cache: str | None = None,
) -> int:
    """Serve a page for labelling images, on loopback.

    Parameters
    ----------
    images
        A folder of images, a label table, or images in Parquet.
    classes
        The names of the classes, with commas between them. More can be added on the page.
    labels
        The CSV file that keeps the labels; by default IMAGES/labels.csv.
    port
        By default 8750, or any free one if that is taken.
    backbone
        By default the first of a study's default backbones.
    set
        KEY=VALUE, a key of a study that says how to read the dataset. Repeatable.
    cache
        Where the features go; by default a cache of your own, which nbl suggest and nbl run reuse.
    """
    from libnbl.labelling.server import serve

    serve(images, port, labels=labels, classes=_names(classes), backbone=backbone, set=set, cache=cache)
    return 0


def _names(classes: str | None) -> list[str]:
    """Split at commas. As in a CSV file, double quotes keep a comma within a name."""
    return [name for line in csv.reader((classes or "").splitlines(), skipinitialspace=True) for name in line]
