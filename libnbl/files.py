"""Paths as users write them, and files that are whole or absent whenever the process dies."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# In the metadata of every Parquet file that libnbl writes.
FORMAT_KEY = b"libnbl.format"


def expand_home(path: str | Path) -> Path:
    # `Path.expanduser` raises on a name such as ~draft.
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes `path`'s place once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
