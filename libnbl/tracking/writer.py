"""Writes a study's runs to an experiment, adding only what the store lacks."""

import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from libnbl.hashing import digest_values
from libnbl.tracking.appearance import EXPERIMENT_TAGS, as_markdown, short_name
from libnbl.tracking.experiments import KEY, OWNER, Experiments, local_path
from libnbl.tracking.model import Model, holds_model, is_copy, write_model
from libnbl.tracking.run import Run

# The tags that hold a `Run`'s digests. Stored runs have these names, so they cannot change.
_SUBJECT, _INPUTS, _CONTENT, _DATA = "nbl.place", "nbl.basis", "nbl.content", "nbl.data"
_NOTE, _OUR_NOTE = "mlflow.note.content", "nbl.note"


class RunWriter:
    """Each stored run has its key as a tag, so that writing a run twice is harmless."""

    def __init__(self, experiments: Experiments, name: str) -> None:
        self._experiments, self._client = experiments, experiments.client
        self.experiment = experiments.open(name)
        self._id = self.experiment.experiment_id
        self._stored, self._stored_by_copies = self._read_runs()
        # For the runs of this study: the content by key, the inputs by subject, and the data by dataset.
        self._written: dict[str, str] = {}
        self._inputs: dict[str, str] = {}
        self._data: dict[str, str] = {}

    def write(self, run: Run) -> None:
        key, content = run.key, run.content_digest()
        if self._written.get(key) == content:
            return
        self._inputs[run.subject_digest] = run.inputs_digest
        if run.data_digest:
            self._data[run.subject["dataset"]] = run.data_digest
        if earlier := self._stored.get(key):
            self._update(self._client.get_run(earlier.info.run_id) if key in self._written else earlier, run, content)
        elif (key, content) not in self._stored_by_copies:
            self._stored[key] = self._create(run, content)
        self._written[key] = content

    def finish(self, description: str) -> None:
        """Describe the study, delete the means that it replaces, and mark the runs that it outdates."""
        for key, stored in self._read_runs()[0].items():
            run_id, tags = stored.info.run_id, stored.data.tags
            inputs, data = self._inputs.get(tags[_SUBJECT]), self._data.get(stored.data.params.get("dataset"))
            if key in self._written:
                for tag in _note_tags(tags, description).items() if tags.get("kind") == "study" else ():
                    self._client.set_tag(run_id, *tag)
            elif inputs == tags[_INPUTS]:
                self._client.delete_run(run_id)
            elif (inputs or data not in (None, tags.get(_DATA))) and "outdated" not in tags:
                self._client.set_tag(run_id, "outdated", "true")
        experiment = self._client.get_experiment(self._id)
        if self._experiments.owns_experiment(experiment):
            missing = {name: value for name, value in EXPERIMENT_TAGS.items() if name not in experiment.tags}
            for tag in (missing | _note_tags(experiment.tags, description)).items():
                self._client.set_experiment_tag(self._id, *tag)

    def _read_runs(self) -> tuple[dict[str, Any], set[tuple[str, str]]]:
        """Return this folder's runs by key, and the key and content of each run that a copy of the folder stored.

        Two drivers at once may both create a run. Each of them keeps the older one and deletes the other.
        """
        ours: dict[str, Any] = {}
        of_copies = set()
        for run in self._experiments.runs(self._id):
            tags = run.data.tags
            if not self._experiments.owns(tags):
                if run.info.status != "RUNNING" and "outdated" not in tags:
                    of_copies.add((tags[KEY], tags[_CONTENT]))
            elif ours.setdefault(tags[KEY], run) is not run:
                self._client.delete_run(run.info.run_id)
        return ours, of_copies

    def _create(self, run: Run, content: str) -> Any:
        tags = {KEY: run.key, _SUBJECT: run.subject_digest, _INPUTS: run.inputs_digest, _CONTENT: content}
        tags |= {"kind": run.kind, _DATA: run.data_digest, "failure": run.failure} | self._experiments.owner_tags
        created = self._client.create_run(
            self._id, tags={name: value for name, value in tags.items() if value}, run_name=run.name
        )
        self._fill(created.info, run, set())
        return created

    def _update(self, earlier: Any, run: Run, content: str) -> None:
        client, run_id, tags = self._client, earlier.info.run_id, earlier.data.tags
        for tag in ("outdated", *([] if run.failure else ["failure"])):
            if tag in tags:
                client.delete_tag(run_id, tag)
        if tags.get(_CONTENT) == content and earlier.info.status != "RUNNING":
            self._restore_files(earlier.info, run)
            return
        # Version 0.1 began a run's name with its dataset. A name that the user chose stays.
        if OWNER not in tags and earlier.info.run_name.startswith(f"{run.subject.get('dataset')} / "):
            client.update_run(run_id, name=run.name)
        logged = {
            (name, point.step) for name in earlier.data.metrics for point in client.get_metric_history(run_id, name)
        }
        self._fill(earlier.info, run, logged)
        if run.failure:
            client.set_tag(run_id, "failure", run.failure)
        client.set_tag(run_id, _CONTENT, content)

    def _fill(self, info: Any, run: Run, logged: set[tuple[str, int]]) -> None:
        """Write all of a run but the points in `logged`. It stays RUNNING until it is whole."""
        from mlflow.entities import Dataset, DatasetInput, Metric, Param

        client, run_id = self._client, info.run_id
        metrics = [
            Metric(name, value, info.start_time, step)
            for step, values in run.points.items()
            for name, value in values.items()
            if (name, step) not in logged
        ]
        client.log_batch(run_id, metrics, [Param(*each) for each in run.parameters.items()], synchronous=True)
        datasets = [
            Dataset(short_name(label)[:500], digest[:8] or "none", "code", '{"tags": {}}')
            for label, digest in run.datasets.items()
        ]
        client.log_inputs(run_id, [DatasetInput(dataset) for dataset in datasets])
        self._upload(run_id, run.artifacts, run.models)
        client.set_terminated(run_id, run.status)

    def _restore_files(self, info: Any, run: Run) -> None:
        """Write again those of a run's files in the folder's own store that were deleted or changed."""
        if self._experiments.is_own_store and (stored := local_path(info.artifact_uri)):
            artifacts = {name: file for name, file in run.artifacts.items() if not is_copy(stored / name, file)}
            models = {name: each for name, each in run.models.items() if not holds_model(stored / name, each.head)}
            self._upload(info.run_id, artifacts, models)

    def _upload(self, run_id: str, artifacts: Mapping[str, Path], models: Mapping[str, Model]) -> None:
        for name, file in artifacts.items():
            self._client.log_artifact(run_id, str(file), "/".join(PurePosixPath(name).parts[:-1]) or None)
        for name, model in models.items():
            with tempfile.TemporaryDirectory() as scratch:
                for file in write_model(model, Path(scratch)):
                    self._client.log_artifact(run_id, str(file), name)


def _note_tags(tags: dict[str, str], description: str) -> dict[str, str]:
    """Return the tags that set a description. There are none if it is up to date, or if the user has edited it."""
    note, current = as_markdown(description), tags.get(_NOTE)
    if not note or note == current or (current and tags.get(_OUR_NOTE) != digest_values(current)):
        return {}
    return {_NOTE: note, _OUR_NOTE: digest_values(note)}
