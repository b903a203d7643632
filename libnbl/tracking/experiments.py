"""Which experiments and runs of a store belong to an output folder, and which experiment its study goes to."""

from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from libnbl.files import is_output_folder
from libnbl.hashing import digest_values
from libnbl.tracking.client import Client, every_page
from libnbl.tracking.local_store import ARTIFACTS

KEY, OWNER, FOLDER = "nbl.key", "nbl.owner", "nbl.folder"
_NAME_BEFORE_MOVE, _COPY_OF = "nbl.name", "nbl.copy_of"


@dataclass(frozen=True)
class Experiments:
    """A tracking store as one output folder sees it.

    What libnbl writes is tagged with the folder's random id, `owner`. A copy of the folder has the same id, so in a
    store that they may share, the folder's path has to match as well. `is_own_store` marks the folder's `mlflow.db`.
    New experiments keep their files in `artifact_root`, or where the server chooses if that is None.
    """

    client: Client
    out: Path
    owner: str
    is_own_store: bool
    artifact_root: Path | None

    @property
    def owner_tags(self) -> dict[str, str]:
        return {OWNER: digest_values(self.owner), FOLDER: digest_values(str(self.out.resolve()))}

    def owns(self, tags: dict[str, str]) -> bool:
        """Tell from a run's or an experiment's tags whether this folder wrote it, and so may change it."""
        ours = self.owner_tags
        if not self.is_own_store:
            return ours.items() <= tags.items()
        # Version 0.1 gave its runs a key but no owner.
        return tags[OWNER] == ours[OWNER] if OWNER in tags else KEY in tags

    def owns_experiment(self, experiment: Any) -> bool:
        if OWNER in experiment.tags or not self.is_own_store:
            return self.owns(experiment.tags)
        # Version 0.1 did not tag its experiments. They hold its runs, and keep their files in a folder's artifacts/.
        location = local_path(experiment.artifact_location)
        return bool(location and location.name == ARTIFACTS) and any(
            self.owns(run.data.tags) for run in self._all_runs(experiment)
        )

    def owned(self) -> list[Any]:
        """Return this folder's experiments that are not deleted."""
        return [each for each in every_page(self.client.search_experiments) if self.owns_experiment(each)]

    def runs(self, experiment_id: str) -> list[Any]:
        """Return the runs that this folder, or a copy of it, has in an experiment, oldest first."""
        if self.is_own_store:
            runs = [run for run in every_page(self.client.search_runs, [experiment_id]) if self.owns(run.data.tags)]
        else:
            runs = every_page(self.client.search_runs, [experiment_id], f"tags.`{OWNER}` = '{self.owner_tags[OWNER]}'")
        return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def open(self, name: str) -> Any:
        """Return the experiment to log to: `name`, or else the first usable one of `name (2)`, `name (3)` and so on."""
        names = chain([name], (f"{name} ({number})" for number in count(2)))
        return next(filter(None, map(self._open_if_usable, names)))

    def left_behind(self) -> list[Any]:
        """Return our experiments that still point at where the folder was before it was moved or copied."""
        elsewhere = [each for each in self.owned() if not self._is_here(each)] if self.is_own_store else []
        return [each for each in elsewhere if _NAME_BEFORE_MOVE not in each.tags or self.runs(each.experiment_id)]

    def follow_move(self) -> None:
        """Make the runs of a moved or copied folder point at its own artifacts.

        MLflow stores absolute paths and has no call that changes them. So our runs go to a new experiment, which takes
        over the name. Anything else that the old experiment holds stays there.
        """
        for old in self.left_behind():
            # Every step can be repeated, in case the process dies here.
            name = old.tags.get(_NAME_BEFORE_MOVE, old.name)
            self.client.set_experiment_tag(old.experiment_id, _NAME_BEFORE_MOVE, name)
            self.client.rename_experiment(old.experiment_id, f"{name} (before move {old.experiment_id})")
            new_id = self.open(name).experiment_id
            for key in old.tags.keys() - {_NAME_BEFORE_MOVE, OWNER, FOLDER}:
                self.client.set_experiment_tag(new_id, key, old.tags[key])
            copies = {run.data.tags.get(_COPY_OF): run for run in self.runs(new_id)}
            for run in self.runs(old.experiment_id):
                self._move_run(run, new_id, copies.get(run.info.run_id))

    def _open_if_usable(self, name: str) -> Any:
        found = self.client.get_experiment_by_name(name) or self._create(name)
        if found.lifecycle_stage == "active":
            return found if self._may_log_to(found) else None
        # Restoring an experiment restores every run in it, so all of them must be ours.
        if self.owns_experiment(found) and all(self.owns(run.data.tags) for run in self._all_runs(found)):
            self.client.restore_experiment(found.experiment_id)
            self.follow_move()
            return self._open_if_usable(name)
        return None

    def _move_run(self, run: Any, experiment_id: str, unfinished_copy: Any) -> None:
        from mlflow.entities import Param

        client, old_id = self.client, run.info.run_id
        tags = run.data.tags | {_COPY_OF: old_id}
        new_id = (unfinished_copy or client.create_run(experiment_id, run.info.start_time, tags)).info.run_id
        metrics = [point for name in run.data.metrics for point in client.get_metric_history(old_id, name)]
        client.log_batch(new_id, metrics, [Param(*each) for each in run.data.params.items()], synchronous=True)
        if run.inputs.dataset_inputs:
            client.log_inputs(new_id, run.inputs.dataset_inputs)
        if (files := self.out / ARTIFACTS / old_id / "artifacts").is_dir():
            client.log_artifacts(new_id, str(files))
        client.set_terminated(new_id, run.info.status, run.info.end_time)
        client.delete_run(old_id)

    def _create(self, name: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            self.client.create_experiment(name, self.artifact_root and self.artifact_root.as_uri(), self.owner_tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another study may have just created it.
                raise
        return self.client.get_experiment_by_name(name)

    def _may_log_to(self, experiment: Any) -> bool:
        """Studies share an experiment of a shared store, unless its files would land in another output folder."""
        if self.is_own_store:
            return self._is_here(experiment) and self.owns_experiment(experiment)
        location = local_path(experiment.artifact_location)
        if not self.artifact_root or not location or location.name != ARTIFACTS or self._is_here(experiment):
            return True
        return OWNER not in experiment.tags and location.parent.exists() and not is_output_folder(location.parent)

    def _is_here(self, experiment: Any) -> bool:
        location = local_path(experiment.artifact_location)
        return location is not None and location.resolve() == (self.out / ARTIFACTS).resolve()

    def _all_runs(self, experiment: Any) -> list[Any]:
        from mlflow.entities import ViewType

        return every_page(self.client.search_runs, [experiment.experiment_id], run_view_type=ViewType.ALL)


def local_path(uri: str) -> Path | None:
    """Return the path that a `file:` URI names, or None for any other URI."""
    parts = urlparse(uri)
    return Path(url2pathname(parts.path)) if parts.scheme == "file" else None
