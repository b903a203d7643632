"""What `nbl predict` reads: an image, a folder of any shape, Parquet images, or a feature table."""

from collections.abc import Iterator
from pathlib import Path

from libnbl.datasets.columns import ID_NAME, INDEX_NAME
from libnbl.datasets.feature_files import FeatureFile, read_feature_file
from libnbl.datasets.folder import find_images, printable
from libnbl.datasets.parquet import read_embedded, scan_parquet
from libnbl.errors import InputError


def named_images(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each image's path, or its row number in a Parquet file, and its bytes."""
    if path.is_dir():
        if not (routes := list(find_images(path))):
            raise InputError(f"{path} holds no images")
        for route in routes:
            yield printable(str(path.joinpath(*route))), path.joinpath(*route).read_bytes()
    elif path.suffix.lower() == ".parquet":
        rows = scan_parquet(path, "unlabelled")
        yield from zip(map(str, range(len(rows))), read_embedded(rows), strict=True)
    else:
        yield printable(str(path)), path.read_bytes()


def named_features(path: Path, columns: list[str] | None) -> tuple[list[str], FeatureFile]:
    """Each row's id, from the table's first column that holds one, or its index, or else its number from 0."""
    table = read_feature_file(path, columns)
    names = sorted(filter(ID_NAME.fullmatch, table.others), key=lambda name: bool(INDEX_NAME.fullmatch(name)))
    ids = table.others[names[0]] if names else None
    has_ids = ids is not None and ids.null_count == 0
    return list(map(str, ids.to_pylist() if ids and has_ids else range(len(table.features)))), table
