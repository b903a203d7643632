"""A file that the user names for libnbl to write, such as `nbl predict --output`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path

from libnbl.errors import InputError
from libnbl.files import replacing
from libnbl.hashing import digest_bytes, digest_file
from libnbl.locations import is_file


@contextmanager
def output_file(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, whose content goes to `path` if the block ends without an error.

    Unless `overwrite` is set, a file with content is replaced only if it is still as libnbl last wrote it. A link or
    a pipe is written through.
    """
    # The record is kept per user, since any study may write to the same file.
    record = user_state_path("libnbl") / "written" / digest_bytes(os.fsencode(path.resolve()))

    def check() -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder; --output takes a file")
        if not (parent := next(filter(Path.exists, path.absolute().parents))).is_dir():
            raise InputError(f"cannot write to {path}: {parent} is a file")
        has_content = is_file(path) and path.stat().st_size and not overwrite
        if has_content and not (record.is_file() and record.read_text() == digest_file(path)):
            raise InputError(
                f"{path} exists, and is not an unchanged output of libnbl; choose another name, or pass --overwrite"
            )

    check()
    is_plain = not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1)
    with (replacing if is_plain else _writing_through)(path) as partial:
        yield partial
        check()  # The user may have saved a correction in the meantime.
        digest = digest_file(partial)
    with suppress(OSError), replacing(record) as partial:  # With a read-only home, the next run needs --overwrite.
        partial.write_text(digest)


@contextmanager
def _writing_through(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield (partial := Path(scratch, "output"))
        with partial.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
