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
    """Choose the images that are most worth labelling, and list them in a table for you to fill in.

    Parameters
    ----------
    dataset
        A folder of images, with or without labels, or any other dataset with unlabelled rows.
    output
        The CSV file to write, with the columns path, label and picked. If it exists, its labels are used and the new
        rows are added to it.
    backbone
        The pretrained network that computes the images' features. The default is CLIP ViT-B/32.
    count
        How many images to add.
    classes
        The names of the classes, with commas between them.
    set
        Sets a key that says how to read the dataset, written KEY=VALUE. It may be repeated.
    cache
        The folder that keeps the features. The default is in your user cache, where nbl label and nbl run find them.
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
    """Serve a web page for labelling images, to this machine only.

    Parameters
    ----------
    images
        A folder of images, a label table, or images in Parquet.
    classes
        The names of the classes, with commas between them. More can be added on the page.
    labels
        The CSV file that keeps the labels. For a folder, the default is IMAGES/labels.csv.
    port
        The port to listen on. The default is 8750, or any free one if that is taken.
    backbone
        The pretrained network that computes the images' features. The default is CLIP ViT-B/32.
    set
        Sets a key that says how to read the dataset, written KEY=VALUE. It may be repeated.
    cache
        The folder that keeps the features. The default is in your user cache, where nbl suggest and nbl run find them.
    """
    from libnbl.labelling.server import serve

    serve(images, port, labels=labels, classes=_names(classes), backbone=backbone, set=set, cache=cache)
    return 0


def _names(classes: str | None) -> list[str]:
    """Split at commas. As in a CSV file, double quotes keep a comma within a name."""
    return [name for line in csv.reader((classes or "").splitlines(), skipinitialspace=True) for name in line]
