"""A tracker for the output folder's own store, in a process of its own.

Loading MLflow and writing to SQLite take as long as all the rest of a small study, and a thread does them under the
same interpreter lock. The child is quick only while it imports neither scikit-learn nor the engine.
"""

import gc
import logging
import os
import signal
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection

from libnbl.child_process import in_child
from libnbl.tracking.run import Run
from libnbl.tracking.tracker import Tracker

_log = logging.getLogger("libnbl.tracking")

_ALLOCATIONS_PER_COLLECTION = 100_000  # Importing MLflow makes many objects, and hardly any garbage.


class TrackerProcess(Tracker):
    """Its thread passes the runs on to a `Tracker` in the child, which stops as soon as the connection is closed."""

    def start(self) -> None:
        if not self.has_started:
            self._thread.start()

    def _write_runs(self) -> None:
        with in_child(serve) as child, closing(child):
            try:
                self._forward(child)
            except (EOFError, ConnectionError) as error:
                raise OSError("the process that writes to it has died") from error

    def _forward(self, child: Connection) -> None:
        child.send((self._out, self.experiment, self._owner, _log.isEnabledFor(logging.DEBUG)))
        while (run := self._queue.get()) and not self._stop.is_set():
            child.send(run)
        if not self._stop.is_set():
            child.send(self._description)
        while not self._stop.is_set():
            if child.poll(0.1):
                self.experiment, self._problem = child.recv()
                return


def serve(parent: Connection) -> None:
    """Run the child's side: log runs until the description comes, and answer with the experiment and any problem."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process. The parent then ends this one.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)

    def close_once_abandoned() -> None:
        parent.poll(None)
        tracker.close()

    with suppress(EOFError, OSError):
        out, experiment, owner, is_verbose = parent.recv()
        if is_verbose:
            _log.addHandler(logging.StreamHandler())
            _log.setLevel(logging.DEBUG)
        with Tracker(None, out, experiment, owner) as tracker:
            tracker.start()
            while isinstance(message := parent.recv(), Run):
                tracker.log([message])
            threading.Thread(target=close_once_abandoned, daemon=True).start()
            problem = tracker.finish([], message)
        parent.send((tracker.experiment, problem))
    os._exit(0)  # The store is closed, and the parent need not wait for the libraries to unload.
