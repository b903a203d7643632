"""Files and folders that are either on a disk or in S3, behind the part of `pathlib` that libnbl needs for both."""

import errno
import io
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from libnbl.errors import InputError, first_line, without_secrets

_SETTINGS = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_DEFAULT_REGION and AWS_ENDPOINT_URL"


def s3_system(uri: str) -> tuple[Any, str]:
    """Give a pyarrow file system for a URI, and the path in it.

    It is made in each process, so that credentials come from its own environment and travel with no task.
    """
    return _s3_system(uri, frozenset(each for each in os.environ.items() if each[0].startswith("AWS_")))


@cache
def _s3_system(uri: str, _settings: object) -> tuple[Any, str]:
    import pyarrow as pa
    from pyarrow import fs

    try:
        system, base = fs.FileSystem.from_uri(uri)
    except pa.ArrowInvalid as error:
        raise InputError(without_secrets(f"cannot open {uri}: {first_line(error)}")) from None
    return system, base.rstrip("/")


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix, whose `key` starts with the bucket. The methods are those of `pathlib.Path`."""

    key: PurePosixPath
    # Whether it is a folder, if a listing has told that already.
    _is_folder: bool | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.key.parent)

    def with_stem(self, stem: str) -> "S3Path":
        return S3Path(self.key.with_stem(stem))

    def relative_to(self, other: Any) -> PurePosixPath:
        return self.key.relative_to(other.key)

    def is_relative_to(self, other: Any) -> bool:
        return isinstance(other, S3Path) and self.key.is_relative_to(other.key)

    def resolve(self) -> "S3Path":
        return S3Path(PurePosixPath(posixpath.normpath(self.key)))

    def absolute(self) -> "S3Path":
        return self

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        return self._kind() == "File"

    def is_dir(self) -> bool:
        return self._kind() == "Directory"

    def exists(self) -> bool:
        return self._kind() != "NotFound"

    def iterdir(self) -> Iterator["S3Path"]:
        from pyarrow import fs

        for info in self._system.get_file_info(fs.FileSelector(str(self.key), allow_not_found=True)):
            yield S3Path(PurePosixPath(info.path), not info.is_file)

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            yield from self.glob(rest)
            first, rest = "*", pattern
        for child in self.iterdir():
            if fnmatchcase(child.name, first) and (not rest or child.is_dir()):
                yield from child.glob(rest) if rest else [child]

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(self.open_for_arrow(), 1 << 16)

    def open_for_arrow(self) -> Any:
        return self._system.open_input_file(str(self.key))

    def read_bytes(self) -> bytes:
        with self.open_for_arrow() as file:
            return bytes(file.read())

    def write_bytes(self, content: bytes) -> None:
        with self._system.open_output_stream(str(self.key), compression=None) as upload:
            upload.write(content)

    def rename(self, target: Any) -> "S3Path":
        self._system.move(str(self.key), str(target.key))
        return S3Path(target.key)

    def unlink(self) -> None:
        self._system.delete_file(str(self.key))

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield a temporary path, whose content is then uploaded. An object appears only when it is whole."""
        with tempfile.TemporaryDirectory(prefix="nbl-") as scratch:
            yield (partial := Path(scratch, "partial"))
            self.write_bytes(partial.read_bytes())

    @property
    def _system(self) -> Any:
        return s3_system(f"s3://{self.key.parts[0]}")[0]

    def _kind(self) -> str:
        if self._is_folder is not None:
            return "Directory" if self._is_folder else "File"
        return str(self._system.get_file_info(str(self.key)).type.name)


Location = Path | S3Path


def exists(path: Location) -> bool:
    """Tell whether anything is there, and raise `OSError` if that cannot be known.

    `Path.exists`, `is_file` and `is_dir` answer False for a forbidden folder or a failing disk too. Use the functions
    here wherever that answer would let a file be replaced or dropped, or would tell the user that it is missing.
    """
    return path.exists() if isinstance(path, S3Path) else _mode(path) is not None


def is_file(path: Location) -> bool:
    return path.is_file() if isinstance(path, S3Path) else stat.S_ISREG(_mode(path) or 0)


def is_dir(path: Location) -> bool:
    return path.is_dir() if isinstance(path, S3Path) else stat.S_ISDIR(_mode(path) or 0)


def _mode(path: Path) -> int | None:
    try:
        return path.stat().st_mode
    except ValueError:  # No file has a null character in its name.
        return None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def locate(name: str | os.PathLike[str] | S3Path) -> Location:
    """Read a path, or an s3:// URI. Nothing is contacted. `Path` reduces a URI's two slashes to one, so one will do."""
    text = str(name) if isinstance(name, S3Path) else os.fspath(name)
    if not (found := re.fullmatch("s3:/+(.*)", text, re.DOTALL)):
        return Path(text)
    # The URI is stored and shown, so it may hold nothing secret, and this message does not repeat it.
    if not re.fullmatch(r"[\w-][\w.-]*(/[^?#%]*)?", found[1], re.ASCII) or ".." in found[1].split("/"):
        raise InputError(f"write a place in S3 as s3://BUCKET/PREFIX alone, without ? # % or keys; set {_SETTINGS}")
    return S3Path(PurePosixPath(found[1]))
