"""An output folder, in which libnbl replaces or deletes only what it recorded writing."""

import base64
import json
import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import compress, count
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from platformdirs import user_cache_path

from libnbl.cache.shelf import is_our_table, write_table
from libnbl.cache.versions import FORMAT_VERSION
from libnbl.errors import InputError, some
from libnbl.files import LEDGER, RECORD, is_output_folder, replacing
from libnbl.hashing import digest_file, digest_values
from libnbl.locations import Location, S3Path, exists, locate

REPORT, ADVICE, HEADS = "report.html", "advice.json", "heads"
_SAMPLE = 15
_READERS = 8
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_log = logging.getLogger(__name__)


class Source(NamedTuple):
    """A dataset or a study file: its full name, its label, and some digests of its content."""

    name: str
    label: str
    digests: list[str]

    def continues(self, earlier: "Source") -> bool:
        """Tell whether this is the earlier source: at the same path, or moved, or in a copy of the whole project."""
        path, earlier_path = (locate(source.name.split(":", 1)[-1]) for source in (self, earlier))
        has_same_content = 2 * len({*self.digests} & {*earlier.digests}) > len(earlier.digests)
        return path.resolve() == earlier_path.resolve() or (
            has_same_content and (self.label == earlier.label or not exists(earlier_path))
        )


class OutputFolder:
    """The folder's ledger has a line of JSON for each file written, with its digest, and one for each dataset.

    A line is added before its file appears, so a crash cannot leave a file of ours unrecorded. Making this
    object writes nothing.
    """

    def __init__(self, path: Location) -> None:
        self.path = path
        self._entries = _read_ledger(path)
        self._unsaved: list[dict[str, Any]] = []
        if not self._entries:
            self._entries = [{"libnbl": FORMAT_VERSION, "owner": uuid.uuid4().hex}, *_entries_without_ledger(path)]
            self._unsaved = list(self._entries)

    @property
    def owner(self) -> str:
        """A random id that marks this folder's runs in a tracking store."""
        return str(self._entries[0]["owner"])

    @property
    def tracking_folder(self) -> Path:
        """Where the folder's own MLflow store is. SQLite needs a disk, so for S3 that is in the user's cache."""
        if isinstance(self.path, Path):
            return self.path
        return user_cache_path("libnbl") / "tracking" / digest_values(str(self.path), self.owner)

    def check(self, names: Iterable[str]) -> None:
        """Refuse a folder of someone else's, or one in which a file of someone else's has one of these names."""
        if not is_output_folder(self.path) and self.path.is_file():
            raise InputError(f"{self.path} is a file; give --out a new or empty folder")
        if not is_output_folder(self.path) and (foreign := _foreign_entries(self.path)):
            raise InputError(
                f"{self.path} holds files that libnbl did not write ({some(foreign, 3)}); "
                "give --out a new or empty folder"
            )
        for name in names:
            if _is_taken(self.path / name) and not self._digests(name):
                raise InputError(f"libnbl did not write {self.path / name}, and would have to replace it; move it")

    def other_sources(self, sources: Sequence[Source]) -> list[str]:
        """Name what this folder's study reads, unless a study of these sources is the same one."""
        earlier = [
            Source(entry["source"], entry["label"], entry["sample"]) for entry in self._entries if "source" in entry
        ]
        is_same = any(new.continues(old) for old in earlier for new in sources)
        return [] if is_same else list(dict.fromkeys(source.name for source in earlier))

    def claim(self, sources: Sequence[Source] = ()) -> None:
        """Create the folder, and record what its study reads."""
        self._record(
            *({"source": name, "label": label, "sample": digests[:_SAMPLE]} for name, label, digests in sources)
        )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes the file `name`. A version that a user has changed is set aside."""
        path = self.path / name
        with replacing(path) as partial:
            yield partial
            self._record({"file": name, "digest": digest_file(partial)})
            if _is_taken(path) and not self.is_ours(name):
                names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
                kept: Any = next(name for name in names if not _is_taken(name))
                path.rename(kept)
                _log.warning("%s is not as libnbl wrote it, so it is kept as %s", path, kept.name)

    def write_table(self, name: str, table: pa.Table) -> None:
        with self.writing(name) as partial:
            write_table(table, partial)

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as partial:
            partial.write_text(text, encoding="utf-8")

    def is_ours(self, name: str) -> bool:
        """Tell whether the file is there, byte for byte as libnbl wrote it."""
        path = self.path / name
        return path.is_file() and not path.is_symlink() and digest_file(path) in self._digests(name)

    def recorded(self) -> list[str]:
        """List the files that libnbl has ever written here."""
        return list(dict.fromkeys(entry["file"] for entry in self._entries if "file" in entry))

    def files(self, prefix: str = "") -> list[str]:
        """List the files, of those whose names start so, that libnbl wrote and that are still as it wrote them."""
        wanted = [name for name in self.recorded() if name.startswith(prefix)]
        with ThreadPoolExecutor(_READERS) as readers:
            return list(compress(wanted, readers.map(self.is_ours, wanted)))

    def on_disk(self, scratch: Path) -> Path:
        """Give a folder on a disk that has libnbl's files: this one, or else `scratch` with copies of them."""
        if isinstance(self.path, Path):
            return self.path
        for name in self.recorded():
            with suppress(FileNotFoundError), replacing(scratch / name) as partial:
                partial.write_bytes((self.path / name).read_bytes())
        return scratch

    def remove(self, names: Iterable[str]) -> None:
        for name in filter(self.is_ours, names):
            (self.path / name).unlink()

    def _digests(self, name: str) -> set[str]:
        return {entry["digest"] for entry in self._entries if entry.get("file") == name}

    def _record(self, *entries: dict[str, Any]) -> None:
        new = [entry for entry in entries if entry not in self._entries]
        self._entries += new
        if lines := self._unsaved + new:
            _append(self.path / LEDGER, "\n".join(map(json.dumps, lines)).encode())
            self._unsaved = []


def _append(ledger: Location, lines: bytes) -> None:
    if isinstance(ledger, S3Path):  # An object can only be replaced whole.
        ledger.write_bytes(ledger.read_bytes() + b"\n" + lines if ledger.exists() else lines)
        return
    ledger.parent.mkdir(parents=True, exist_ok=True)
    with ledger.open("ab") as file:
        file.write(b"\n" * bool(file.tell()) + lines)  # A new line first, in case a crash cut the last one short.


def _is_taken(path: Location) -> bool:
    return exists(path) or path.is_symlink()


def _read_ledger(folder: Location) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    with suppress(FileNotFoundError, NotADirectoryError), (folder / LEDGER).open("rb") as ledger:
        for line in ledger:
            with suppress(ValueError, AttributeError):
                entry = json.loads(line)
                # A folder may come from someone else, and must not lead outside itself.
                name = entry.get("file", "")
                file: Any = (folder / name).resolve()
                if file.is_relative_to(folder.resolve()) and ".." not in Path(name).parts:
                    entries.append(entry)
        if not entries or "owner" not in entries[0]:
            raise InputError(f"{folder / LEDGER} is damaged, or is not libnbl's; move it away")
    return entries


def _entries_without_ledger(folder: Any) -> Iterator[dict[str, Any]]:
    """Recognise libnbl's files by their content, in a folder of format 1 or one that has lost its ledger."""
    files = [path for pattern in ("*.parquet", f"{HEADS}/*.parquet") for path in folder.glob(pattern)]
    files = list(filter(is_our_table, files))
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / RECORD).read_bytes())
        for spec in record["study"]["datasets"]:
            yield {
                "source": spec["name"],
                "label": spec["label"],
                "sample": [record["datasets"][spec["label"]]["digest"]],
            }
        files += [folder / RECORD, *[folder / ADVICE] * (record["format"] > 1)]
        if b": libnbl report</title>" in (page := (folder / REPORT).read_bytes()):
            shown = [path for path in folder.glob("figures/*.png") if base64.b64encode(path.read_bytes()) in page]
            files += [*shown, *(path.parent / f"{path.stem}.pdf" for path in shown)]
            # The folder's MLflow store has the page as it was written, which shows whether it has been edited since.
            for copy in [*folder.glob(f"artifacts/*/artifacts/{REPORT}")] or [folder / REPORT]:
                yield {"file": REPORT, "digest": digest_file(copy)}
    for path in (each for each in files if each.is_file()):
        yield {"file": path.relative_to(folder).as_posix(), "digest": digest_file(path)}


def _foreign_entries(folder: Location) -> list[str]:
    """Name what the folder holds, unless it is only empty folders or what an unfinished run of format 1 left."""

    def has_files(path: Location) -> bool:
        return path.name not in _CLUTTER and (not path.is_dir() or any(not each.is_dir() for each in path.glob("**/*")))

    names = sorted(path.name for path in folder.glob("*") if has_files(path))
    tables = (path for pattern in ("cache/**/*.parquet", "splits.parquet") for path in folder.glob(pattern))
    if (table := next(tables, None)) and is_our_table(table):
        names = [name for name in names if not name.startswith(("cache", "splits.parquet", "mlflow.db", "artifacts"))]
    return names
