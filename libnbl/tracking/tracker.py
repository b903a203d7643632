"""Keeps an MLflow store in step with a study, from one background thread."""

import logging
import os
import queue
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from libnbl.errors import InputError, first_line, without_secrets
from libnbl.tracking.client import SECONDS_TO_ANSWER, Client, Stopped, quiet_mlflow
from libnbl.tracking.experiments import Experiments
from libnbl.tracking.local_store import ARTIFACTS, DATABASE, LocalStore, fast_commits, local_store
from libnbl.tracking.run import Run
from libnbl.tracking.writer import RunWriter

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_COPIES = 30
_SECONDS_TO_STOP = 2
_SERVERS = ("http", "https", "databricks")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def check_tracking_uri(uri: str) -> None:
    """Raise `InputError` for a store that no run could ever be logged to."""
    scheme = _scheme(uri)
    if scheme == "file":
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
            raise InputError(
                "the tracking URI names a folder, and MLflow no longer stores runs in one; "
                "give sqlite:///FILE.db or http://HOST:PORT, or set MLFLOW_ALLOW_FILE_STORE=true"
            )
    elif scheme == "databricks":
        if not os.environ.get("MLFLOW_EXPERIMENT_NAME", "").startswith("/"):
            raise InputError(
                "Databricks names an experiment by its path in the workspace; "
                "set MLFLOW_EXPERIMENT_NAME to one, such as /Users/you@example.com/photos"
            )
    elif scheme not in (*_SERVERS, *_DATABASES, *entry_points(group="mlflow.tracking_store").names):
        raise InputError(f"the tracking URI starts with {scheme}:, which MLflow does not know; try http://HOST:PORT")


class Tracker:
    """Logs a study's runs while it is computed. Use it as a context manager, and call `finish` inside the block.

    Nothing that goes wrong here stops the study: the store is a view of the tables, and the next run fills it in.

    Parameters
    ----------
    uri : str or None
        The MLflow store, or None for the output folder's own `mlflow.db`.
    out : Path
        The output folder.
    experiment : str
        The study's name.
    owner : str
        The output folder's random id, which must stay the same. Only runs that were logged with it are ever changed.

    Attributes
    ----------
    experiment : str
        After `finish`, the experiment that holds the runs. It has a number added if the name was taken.
    """

    def __init__(self, uri: str | None, out: Path, experiment: str, owner: str) -> None:
        self._out, self._owner, self.experiment = out.absolute(), owner, experiment
        self._uri = uri or ""
        if uri:
            check_tracking_uri(uri)
            if _scheme(uri) == "databricks":
                self.experiment = os.environ["MLFLOW_EXPERIMENT_NAME"]
            elif (file := _sqlite_file(uri)) and file.resolve() == (out / DATABASE).resolve():
                self._uri = ""
        self._queue: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="nbl-tracker", daemon=True)
        self._stop, self._settings = threading.Event(), ExitStack()
        self._client: Client | None = None
        self._description = ""
        self._problem: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether the store is the folder's own or an SQLite file, as opposed to a server."""
        return not self._uri or _scheme(self._uri) == "sqlite"

    @property
    def is_own_store(self) -> bool:
        """Whether the store is the output folder's `mlflow.db`."""
        return not self._uri

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Open the store in the background. That takes seconds, so call this before other work."""
        if not self.has_started:
            # It hides a warning while it loads. In the thread, a fit could put the old warning filters back meanwhile.
            import_module("requests")
            self._settings.enter_context(quiet_mlflow())
            self._thread.start()

    def log(self, runs: Iterable[Run]) -> None:
        """Queue runs that are complete, and return at once."""
        for run in runs if self._problem is None else ():
            self._queue.put(run)

    def finish(self, runs: Iterable[Run], description: str = "") -> str | None:
        """Store all of the study's runs and its plain-text description. Return the cause if that failed."""
        try:
            self.start()
            self._description = description
            self.log(runs)
            self._queue.put(None)
            while self._thread.is_alive():
                if (client := self._client) and not self.is_local and client.seems_dead:
                    return f"no answer in {SECONDS_TO_ANSWER} seconds"
                self._thread.join(0.1)
            return self._problem
        finally:
            self.close()

    def close(self) -> None:
        """End the thread, dropping the runs that are still queued, and undo the changes to the process's settings."""
        self._stop.set()
        self._queue.put(None)
        with self._settings:
            while self._thread.is_alive():
                # A call that hangs cannot be interrupted. It ends at its timeout, and the thread makes no other.
                asked_at = self._client.asked_at if self._client else None
                if not self.is_local and asked_at and time.monotonic() > asked_at + _SECONDS_TO_STOP:
                    break
                self._thread.join(0.1)

    def _work(self) -> None:
        try:
            self._write_runs()
        except Exception as error:
            _log.debug("MLflow tracking ended early", exc_info=True)
            self._problem = without_secrets(first_line(error))[:300]

    def _write_runs(self) -> None:
        if self._uri:
            self._write(self._uri, None)
            return
        with local_store(self._out) as store, fast_commits(store.working) as uri:
            try:
                self._write(uri, store)
            except Stopped:
                store.publish()
                raise

    def _write(self, uri: str, own_store: LocalStore | None) -> None:
        self._client = Client(uri, self._stop)
        experiments = Experiments(self._client, self._out, self._owner, bool(own_store), self._artifact_root())
        experiments.follow_move()
        writer = RunWriter(experiments, self.experiment)
        self.experiment = writer.experiment.name
        published_at = time.monotonic()
        for run in iter(self._queue.get, None):
            writer.write(run)
            if own_store and self._queue.empty() and time.monotonic() > published_at + _SECONDS_BETWEEN_COPIES:
                own_store.publish()
                published_at = time.monotonic()
        writer.finish(self._description)
        if own_store:
            own_store.publish()

    def _artifact_root(self) -> Path | None:
        """Choose where a new experiment keeps its files. Without a server, MLflow would take the current folder."""
        if file := _sqlite_file(self._uri):
            return file.with_name(f"{file.stem}-artifacts")  # Several output folders may share it.
        return self._out / ARTIFACTS if not self._uri or _scheme(self._uri) in _DATABASES else None


def _scheme(uri: str) -> str:
    if ":" not in uri:
        return "databricks" if uri == "databricks" else "file"
    return uri.partition(":")[0].partition("+")[0]


def _sqlite_file(uri: str) -> Path | None:
    return Path(unquote(uri.partition(":///")[2].partition("?")[0])).absolute() if _scheme(uri) == "sqlite" else None
