"""Versioned, checksummed Parquet files on a disk or in S3. A file that exists is finished."""

import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from libnbl.cache.versions import FORMAT_VERSION
from libnbl.errors import InputError, RunError, without_secrets
from libnbl.files import FORMAT_KEY, replacing
from libnbl.locations import Location, s3_system
from libnbl.machine import scratch_folder

_CONCURRENT_READS = 16
# In a single page, features lie side by side, so that one row can be read without the others.
_ONE_PAGE = 2**31 - 1


class Damaged(RunError):
    """A stored file is gone, cut short or fails its checksum."""


def check_format(version: int, path: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer libnbl; upgrade to open it")


def write_table(table: pa.Table, target: Path | pa.BufferOutputStream) -> None:
    """Write Parquet with checksums and the format version."""
    # Features hardly compress, and a dictionary of their values only costs time.
    is_plain = "features" in table.column_names
    pq.write_table(
        table.replace_schema_metadata({FORMAT_KEY: str(FORMAT_VERSION)}),
        target,
        use_dictionary=not is_plain,
        compression="none" if is_plain else "snappy",
        write_page_checksum=True,
        data_page_size=_ONE_PAGE if is_plain else None,
    )


def is_our_table(path: Location) -> bool:
    with suppress(pa.ArrowException, OSError), path.open("rb") as file:
        return FORMAT_KEY in (pq.read_schema(file).metadata or {})
    return False


def is_remote(location: str) -> bool:
    return "://" in location


def _file_system(root: str) -> tuple[fs.FileSystem, str]:
    if not is_remote(root):
        return fs.LocalFileSystem(), root
    if not root.startswith("s3://"):
        raise InputError(f"the cache must be a folder or an s3:// URI, not {without_secrets(root)}")
    return s3_system(root)


@dataclass(frozen=True)
class Shelf:
    """A folder of tables under `root`, which is a path or an s3:// URI.

    Its files are named by digests, and any other file there is left alone. A damaged file counts as never computed,
    and is removed unless the shelf is `read_only`.
    """

    root: str
    folder: str = ""
    read_only: bool = False

    def __truediv__(self, name: str) -> "Shelf":
        return replace(self, folder=f"{self.folder}/{name}")

    def __str__(self) -> str:
        return _file_system(self.root)[1] + self.folder

    @property
    def _system(self) -> fs.FileSystem:
        return _file_system(self.root)[0]

    def _path(self, name: str) -> str:
        return f"{self}/{name}.parquet"

    def add(self, name: str, table: pa.Table) -> None:
        if is_remote(self.root):  # An object appears only when its upload is complete.
            write_table(table, encoded := pa.BufferOutputStream())
            with self._system.open_output_stream(self._path(name)) as upload:
                upload.write(encoded.getvalue())
        else:
            with replacing(Path(self._path(name))) as partial:
                write_table(table, partial)

    def open(self, name: str, suffix: str = ".parquet") -> pa.NativeFile:
        return self._system.open_input_file(f"{self}/{name}{suffix}")

    @contextmanager
    def temporary(self, name: str, suffix: str, write: Callable[[BinaryIO], None]) -> Iterator[None]:
        """Keep a file that is no table on the shelf while the block runs. `write` fills it, and may seek in it."""
        path = f"{self}/{name}{suffix}"
        try:
            if is_remote(self.root):
                with TemporaryFile(dir=scratch_folder()) as file:
                    write(file)
                    file.seek(0)
                    with self._system.open_output_stream(path) as upload:
                        copyfileobj(file, upload, 1 << 22)
            else:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with Path(path).open("wb") as file:
                    write(file)
            yield
        finally:
            with suppress(OSError):
                self._system.delete_file(path)

    def has(self, name: str) -> bool:
        return bool(self._system.get_file_info(self._path(name)).is_file)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.delete_file(self._path(name))

    def read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        path = self._path(name)
        try:
            with (
                self._system.open_input_file(path) as stream,
                pq.ParquetFile(stream, page_checksum_verification=True) as file,
            ):
                check_format(int((file.schema_arrow.metadata or {}).get(FORMAT_KEY, FORMAT_VERSION)), path)
                return file.read(columns, use_threads=False).replace_schema_metadata(None)
        except (pa.ArrowInvalid, OSError) as error:
            # Parquet's complaints are OSErrors too, but a failing disk's have a number and S3's name AWS.
            is_outage = getattr(error, "errno", None) or "AWS Error" in str(error)
            if is_outage and not isinstance(error, FileNotFoundError):
                raise
            if not self.read_only:
                self.remove(name)
            raise Damaged(f"{path} is missing or damaged") from error

    def tables(self, columns: list[str] | None = None) -> Iterator[tuple[str, pa.Table]]:
        """Yield each whole file's name and table, in the order of the names. Absent `columns` are left out."""

        def read_if_whole(name: str) -> tuple[str, pa.Table] | None:
            with suppress(Damaged):
                return name, self.read(name, columns)
            return None

        with ThreadPoolExecutor(_CONCURRENT_READS if is_remote(self.root) else 1) as readers:
            yield from filter(None, readers.map(read_if_whole, self.names()))

    def names(self) -> list[str]:
        files = self._system.get_file_info(fs.FileSelector(str(self), allow_not_found=True))
        names = [file.base_name.removesuffix(".parquet") for file in files if file.extension == "parquet"]
        return sorted(name for name in names if re.fullmatch("[0-9a-f]{32}", name))

    def rows(self) -> Iterator[dict[str, Any]]:
        for _, table in self.tables():
            yield from table.to_pylist()

    def leave_mark(self) -> str:
        """Write an empty table under a new name, to show that writing works."""
        name = f".{uuid.uuid4().hex}"
        self.add(name, pa.table({"mark": pa.nulls(0)}))
        return name
