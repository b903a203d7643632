"""Paths as users write them, and files that are whole or absent whenever the process dies."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from libnbl.hashing import digest_values
from libnbl.locations import Location, S3Path, locate

# In the metadata of every Parquet file that libnbl writes.
FORMAT_KEY = b"libnbl.format"
# In an output folder: the list of the files that libnbl wrote there, and the record of the last study.
LEDGER, RECORD = "written.jsonl", "study.json"


def is_output_folder(folder: Location) -> bool:
    """Tell whether libnbl wrote this folder. A file that is merely called `study.json` does not make it so."""
    for name, keys in ((LEDGER, {"libnbl"}), (RECORD, {"format", "study", "feature_sets"})):
        with suppress(OSError, ValueError, TypeError, RecursionError), (folder / name).open("rb") as file:
            if keys <= set(json.loads(file.readline() if name == LEDGER else file.read())):
                return True
    return False


def expand_home(path: str | Path) -> Path:
    # `Path.expanduser` raises on a name such as ~draft.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def full_location(name: str | os.PathLike[str] | S3Path, base: Path | None = None) -> Location:
    """Read an s3:// URI, or a path that starts from `base`, which is the current folder unless it is given."""
    found = locate(name)
    return found if isinstance(found, S3Path) else (base or Path.cwd()) / expand_home(found)


def safe_name(kind: str, *names: str) -> str:
    """Make a name that is safe on any file system. Its digest keeps apart names that reduce to the same letters."""
    words = [re.sub(r"[^a-z0-9]+", "-", name.lower())[-40:].strip("-") for name in names]
    return "-".join([kind, *filter(None, words), digest_values(names)[:6]])


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a temporary path, which takes `path`'s place once it is whole and on disk."""
    if isinstance(path, S3Path):
        with path.replacing() as partial:
            yield partial
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
