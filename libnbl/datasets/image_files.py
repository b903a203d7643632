"""Rows whose images are files of their own."""

import os
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from libnbl.datasets.scanning import scan

_FILES_PER_PIECE = 256
_SECONDS_PER_FILE = 5e-4  # A local disk takes a tenth of this, and a shared one four times as much.


def scan_files(paths: Iterable[str]) -> tuple[pa.Array, dict[str, pa.Array]]:
    """Return the digest of each file, and the columns that a table of rows needs to reach it again."""
    files = pa.table({"file": pa.array(map(os.fsencode, paths), pa.binary())})
    # Taken and not sliced, since a slice would be pickled whole.
    cut = np.split(np.arange(len(files)), range(_FILES_PER_PIECE, len(files), _FILES_PER_PIECE))
    ids, plain = scan([partial(read_files, files.take(rows)) for rows in cut], _SECONDS_PER_FILE * len(files))
    return ids, {"file": files["file"], "plain": plain}


def read_files(rows: pa.Table) -> Iterator[bytes]:
    return map(_read, rows["file"].to_pylist())


def _read(file: bytes) -> bytes:
    with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (A Path for each of a million files is slow.)
        return stream.read()
