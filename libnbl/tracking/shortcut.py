"""Leaves an output folder's own store unopened when it is up to date, since loading MLflow is most of a rerun."""

import json
from collections.abc import Sequence
from importlib.metadata import version

from libnbl.hashing import digest_values
from libnbl.results.folder import OutputFolder
from libnbl.tracking.local_store import store_digest
from libnbl.tracking.run import Run
from libnbl.tracking.tracker import Tracker

# What was last logged to the folder's own store, and what the store then held.
TRACKED = "tracked.json"


def finish_tracking(tracker: Tracker, folder: OutputFolder, runs: Sequence[Run], description: str) -> str | None:
    """Do what `Tracker.finish` does, unless these very runs were logged last and the store is unchanged since."""
    if not tracker.is_own_store or folder.tracking_folder != folder.path:
        return tracker.finish(runs, description)
    where = (str(folder.path.resolve()), folder.owner, tracker.experiment, version("libnbl"), version("mlflow"))
    logged = digest_values(where, description, [(run.key, run.content_digest()) for run in runs])
    if not tracker.has_started and folder.is_ours(TRACKED):
        earlier = json.loads((folder.path / TRACKED).read_bytes())
        if earlier["runs"] == logged and earlier["store"] == store_digest(folder.tracking_folder):
            tracker.experiment = earlier["experiment"]
            return None
    problem = tracker.finish(runs, description)
    if not problem and (store := store_digest(folder.tracking_folder)):
        folder.write_text(TRACKED, json.dumps({"runs": logged, "store": store, "experiment": tracker.experiment}))
    return problem
