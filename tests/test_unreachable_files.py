"""A file that cannot be reached is never taken for one that is missing, although `pathlib` answers alike for both."""

import errno
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import digit_folder, write

from libnbl.cli import main
from libnbl.locations import exists, is_dir, is_file
from libnbl.results.folder import OutputFolder
from libnbl.tracking.local_store import local_store


@pytest.fixture
def break_path(monkeypatch):
    """Root may read anything, so the system's refusal is played here."""

    def break_path(broken, code):
        def failing(real):
            def stat(path, **options):
                if not isinstance(path, int) and Path(os.fsdecode(path)).absolute().is_relative_to(broken):
                    raise OSError(code, os.strerror(code), str(path))
                return real(path, **options)

            return stat

        for name in ("stat", "lstat"):
            monkeypatch.setattr(os, name, failing(getattr(os, name)))

    return break_path


def test_only_what_is_surely_absent_is_called_so(tmp_path):
    file = write(tmp_path / "file", b"")
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path, file, file / "inner", tmp_path / "none", tmp_path / "loop", tmp_path / "a\0b"):
        assert (exists(path), is_file(path), is_dir(path)) == (path.exists(), path.is_file(), path.is_dir())
    with pytest.raises(OSError, match="too long"):
        exists(tmp_path / ("x" * 300))


@pytest.mark.parametrize(
    "arguments",
    [
        "plan --dataset locked/photos --backbone pixels",
        "plan locked/study.toml",
        "plan --dataset digits --backbone python:locked/net.py:build",
        "plan --dataset digits --backbone pixels --out locked/out",
        "report locked/out",
    ],
)
def test_a_forbidden_path_is_called_forbidden(arguments, tmp_path, monkeypatch, break_path, capsys):
    digit_folder(tmp_path / "locked" / "photos", stop=3)
    monkeypatch.chdir(tmp_path)
    break_path(tmp_path / "locked", errno.EACCES)
    assert main(arguments.split()) != 0
    assert "Permission denied" in capsys.readouterr().err


def test_a_failing_disk_does_not_cost_the_user_a_file(tmp_path, break_path):
    (folder := OutputFolder(tmp_path)).claim()
    theirs = write(tmp_path / "report.html", b"theirs")
    break_path(theirs, errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        folder.write_text("report.html", "ours")
    assert theirs.read_bytes() == b"theirs"


def test_a_failing_disk_does_not_empty_the_tracking_store(tmp_path, break_path):
    with closing(sqlite3.connect(database := tmp_path / "mlflow.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    before = database.read_bytes()
    break_path(database, errno.ESTALE)
    with pytest.raises(OSError, match="Stale file handle"), local_store(tmp_path):
        pass
    assert database.read_bytes() == before
