"""Where a study runs and where its files go. Nothing here changes a result."""

import os
import re
from pathlib import Path

import psutil
from pydantic import BaseModel, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError

from libnbl.cache.shelf import is_remote
from libnbl.errors import InputError
from libnbl.files import expand_home
from libnbl.locations import Location, S3Path, exists, locate

_SQLITE = "sqlite:///"
_MOST_GPUS = 4096
# What the libraries of a run take once they are imported.
_LIBRARIES = 500_000_000


class Placement(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    out: Location
    is_default_out: bool = False
    cache: str = Field(repr=False)
    address: str | None = None
    tracking_uri: str | None = Field(None, repr=False)
    gpus: int | None = None
    # The most bytes that a local run's processes may hold, counting what the calling program held before the run.
    memory: int | None = None


def resolve_placement(
    name: str,
    out: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    address: str | None = None,
    tracking_uri: str | None = None,
    gpus: int | None = None,
    memory: int | str | None = None,
) -> Placement:
    """Fill in the defaults for the study of this name, and make every path absolute."""
    if gpus is not None and gpus not in range(_MOST_GPUS + 1):
        raise InputError(f"--gpus must be a whole number from 0 to {_MOST_GPUS:,}, not {gpus!r}")
    is_default_out, cache = not out, os.fspath(cache or "")
    folder = locate(out or Path("runs", name))
    folder = folder if isinstance(folder, S3Path) else _lasting_folder(folder)
    if not is_remote(cache := cache or str(folder / "cache")):
        cache = str(_lasting_folder(Path(cache)))
    tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if tracking_uri and tracking_uri.startswith(_SQLITE):
        database = Path(tracking_uri.removeprefix(_SQLITE))
        tracking_uri = f"{_SQLITE}{_lasting_folder(database.parent) / database.name}"
    address = address or os.environ.get("RAY_ADDRESS")
    return Placement(
        out=folder,
        is_default_out=is_default_out,
        cache=cache,
        address=address,
        tracking_uri=tracking_uri,
        gpus=gpus,
        memory=_cap(memory),
    )


def _cap(size: int | str | None) -> int | None:
    if size is None:
        return None
    unclear = InputError(f"--memory must be a size such as 3G or 1500M, not {size!r}")
    if isinstance(size, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*\w*\s*", size):  # Pydantic reads 1,5G as 1.
        raise unclear
    try:
        cap = int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise unclear from None
    if cap < _LIBRARIES:
        raise InputError(f"--memory {size} is less than the 500M that the libraries take; give a size such as 3G")
    return cap + max(0, psutil.Process().memory_info().rss - _LIBRARIES)


def input_base() -> Path:
    """Give the folder that relative inputs start from.

    Each node has its own copy of a job's uploaded folder, and runs in it, so there they stay relative.
    """
    return Path() if _is_uploaded_copy(Path.cwd()) else Path.cwd()


def _lasting_folder(path: Path) -> Path:
    """Ray deletes the copy that a job runs in, so there a relative path starts where Ray was started."""
    if any(part.endswith(":") for part in path.parts[:1]):
        raise InputError(f"a place to write to must be a folder or an s3:// URI, and not start with {path.parts[0]}")
    here = Path.cwd()
    if _is_uploaded_copy(here):
        started_in = (Path(process.cwd()) for process in psutil.Process().parents())
        here = next(folder for folder in started_in if not _is_uploaded_copy(folder))
    path = here / expand_home(path)
    if _is_uploaded_copy(path):
        raise InputError(f"{path} is in Ray's temporary copy of the job's folder; write somewhere that lasts")
    existing = next(folder for folder in (path, *path.parents) if exists(folder))
    if not existing.is_dir():
        raise InputError(f"cannot write to {path}: {existing} is a file")
    return path


def _is_uploaded_copy(path: Path) -> bool:
    return "/runtime_resources/working_dir_files/" in str(path)
