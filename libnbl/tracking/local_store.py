"""An output folder's own tracking store, `mlflow.db`, as a file: creating, checking, copying and replacing it."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil

from libnbl.downloads import download_folder
from libnbl.errors import InputError
from libnbl.files import replacing
from libnbl.hashing import digest_file, digest_values
from libnbl.locations import exists

DATABASE, ARTIFACTS = "mlflow.db", "artifacts"
# SQLite keeps unfinished writes in files that are named after the database.
_JOURNALS = ("-journal", "-wal", "-shm")
_NETWORK_DISKS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "afs", "fuse.", "9p")


@dataclass
class LocalStore:
    """`working` is the database that MLflow opens: `published` itself, or a copy of it on this node's disk."""

    working: Path
    published: Path
    _last_seen: tuple[int, int] | None

    @property
    def uri(self) -> str:
        return _uri(self.working)

    def publish(self) -> None:
        """Replace the folder's database with the working copy, unless that would undo another program's changes."""
        if self.working == self.published:
            return
        if _version(self.published) != self._last_seen:
            raise OSError(f"another program changed {self.published} meanwhile")
        _copy_whole(self.working, self.published)
        self._last_seen = _version(self.published)


def has_store(out: Path) -> bool:
    """Tell whether the folder has a database that is whole. If it has none, a `Tracker` builds one."""
    with _working_copy(out) as store:
        return _is_whole(store.working)


def store_digest(out: Path) -> str | None:
    """Name the state of the folder's store. None if the database is missing, or if a journal may hold more.

    The artifacts of every earlier run are kept, so they count by their sizes and times and are not read.
    """
    with suppress(OSError):
        if not any(Path(f"{out / DATABASE}{suffix}").exists() for suffix in _JOURNALS):
            files = {str(file): file.stat() for file in (out / ARTIFACTS).rglob("*") if file.is_file()}
            states = {name: (status.st_size, status.st_mtime_ns) for name, status in files.items()}
            return digest_values(digest_file(out / DATABASE), states)
    return None


@contextmanager
def local_store(out: Path) -> Iterator[LocalStore]:
    """Open the folder's store. A missing database is created, and a damaged one is first set aside."""
    with _working_copy(out) as store:
        if _is_whole(store.working):
            yield store
            return
    if exists(store.published):
        _set_aside(store.published)
    _create(store.published)
    with _working_copy(out) as store:
        yield store


@contextmanager
def fast_commits(database: Path) -> Iterator[str]:
    """Yield a URI through which MLflow writes to a local database without waiting for the disk at each commit.

    A run takes five commits. With SQLite's write-ahead log, a power cut can lose the last of them but damages nothing.
    """
    from sqlalchemy import Engine, event

    # The query keeps our connections apart from those of a program that has the same database open.
    uri, engines = f"{_uri(database)}?timeout=31", set()

    def on_connect(connection: Any) -> None:
        url, driver = connection.engine.url, connection.connection
        if (url.database, url.query.get("timeout")) == (str(database), "31") and not driver.info.get("nbl"):
            engines.add(connection.engine)
            driver.info["nbl"] = True
            driver.driver_connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")

    event.listen(Engine, "engine_connect", on_connect)
    try:
        yield uri
    finally:
        event.remove(Engine, "engine_connect", on_connect)
        for engine in engines:
            engine.dispose()
        # Back to a single file, which can go to any disk. That fails while another program has it open.
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(database, timeout=1)) as connection:
            connection.executescript("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA journal_mode = DELETE")


@contextmanager
def _working_copy(out: Path) -> Iterator[LocalStore]:
    """SQLite's locks are unsafe on a network disk, so there MLflow works on a copy, which is published whole."""
    published = out / DATABASE
    if not _may_be_shared(out):
        yield LocalStore(published, published, None)
        return
    with tempfile.TemporaryDirectory(prefix="nbl-") as scratch:
        store = LocalStore(Path(scratch, DATABASE), published, _version(published))
        for suffix in ("", *_JOURNALS):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{published}{suffix}", f"{store.working}{suffix}")
        yield store


def _create(database: Path) -> None:
    """Build the tables elsewhere first, because a database whose creation was cut short never opens again.

    MLflow builds them by replaying all its migrations, so the empty database is kept in the user's cache.
    """
    kept = download_folder() / f"empty-mlflow-{version('mlflow')}.db"
    with tempfile.TemporaryDirectory(prefix="nbl-") as scratch:
        with suppress(OSError):
            shutil.copyfile(kept, Path(scratch, DATABASE))
        if not _is_whole(empty := Path(scratch, DATABASE)):
            empty.unlink(missing_ok=True)
            _build_empty(empty)
            with suppress(OSError):  # Without it, the next study only builds its own.
                _copy_whole(empty, kept)
        if not exists(database):
            _copy_whole(empty, database)


def _build_empty(database: Path) -> None:
    from mlflow import MlflowClient

    with fast_commits(database) as uri:
        MlflowClient(uri).search_experiments()
    # The default experiment names the current folder. MLflow adds it again when it opens a store that has none.
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("PRAGMA secure_delete = ON; DELETE FROM experiments")


def _copy_whole(source: Path, target: Path) -> None:
    """Take a snapshot beside `source` first, so that SQLite never takes a lock on the target's disk."""
    snapshot = source.with_name("snapshot.db")
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(snapshot)) as copy:
        original.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
    with replacing(target) as partial:
        shutil.copyfile(snapshot, partial)
        for suffix in _JOURNALS:  # SQLite would apply an old journal to the new file.
            Path(f"{target}{suffix}").unlink(missing_ok=True)


def _is_whole(database: Path) -> bool:
    if not exists(database):
        return False
    try:
        with closing(sqlite3.connect(database, timeout=30)) as connection:
            (pages,), (verdict,) = (connection.execute(f"PRAGMA {x}").fetchone() for x in ("page_count", "quick_check"))
    except sqlite3.DatabaseError as error:
        # A database that is locked, or that we may not read, is not damaged.
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return False
        raise InputError(f"cannot open {database}: {error}") from error
    return bool(pages and verdict == "ok")


def _set_aside(database: Path) -> None:
    """Rename a damaged database to the first free name among `mlflow.damaged`, `mlflow.damaged-2` and so on."""
    names = (database.with_suffix(".damaged" if number == 1 else f".damaged-{number}") for number in count(1))
    free = next(name for name in names if not any(os.path.lexists(f"{name}{end}") for end in ("", *_JOURNALS)))
    for suffix in ("", *_JOURNALS):
        with suppress(FileNotFoundError):
            Path(f"{database}{suffix}").rename(f"{free}{suffix}")


def _may_be_shared(folder: Path) -> bool:
    if "SLURM_JOB_ID" in os.environ:
        return True
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_DISKS)


def _version(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_mtime_ns, file.stat().st_size) if exists(file) else None


def _uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"
