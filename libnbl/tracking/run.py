"""What one MLflow run holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from libnbl.hashing import digest_file, digest_values
from libnbl.tracking.appearance import short_name
from libnbl.tracking.model import Model

Points = dict[int, dict[str, float]]


@dataclass(frozen=True)
class Run:
    """One MLflow run: a learning curve, the mean of such curves over the seeds, or the whole study.

    `subject` says what the run is about, such as its dataset, backbone, head and seed. `inputs_digest` covers all that
    decided its numbers. A stored run with the same subject is outdated if its inputs differ. If only its number of
    `seeds` differs, it is an earlier mean, which this one replaces.

    `points` has the metrics at each step, and `datasets` the digest of each dataset by label. `artifacts` and `models`
    give the file or the model for each path inside the run.
    """

    kind: str
    subject: dict[str, Any]
    inputs_digest: str
    settings: dict[str, Any] = field(default_factory=dict)
    points: Points = field(default_factory=dict)
    seeds: int | None = None
    datasets: Mapping[str, str] = field(default_factory=dict)
    failure: str = ""
    artifacts: Mapping[str, Path] = field(default_factory=dict)
    models: Mapping[str, Model] = field(default_factory=dict)

    @property
    def subject_digest(self) -> str:
        return digest_values(self.kind, self.subject)

    @property
    def key(self) -> str:
        return digest_values(self.subject_digest, self.inputs_digest, self.seeds)

    @property
    def data_digest(self) -> str:
        """The digest of the one dataset that a curve was fitted on. It is empty for any other run."""
        return self.datasets.get(self.subject.get("dataset", ""), "")

    def content_digest(self) -> str:
        """Return a digest that changes when the run gains a point or a metric, or when one of its files changes."""
        heads = {name: model.head for name, model in self.models.items()}
        files = {name: digest_file(file) for name, file in {**self.artifacts, **heads}.items()}
        return digest_values({step: sorted(values) for step, values in self.points.items()}, self.failure, files)

    @property
    def parameters(self) -> dict[str, str]:
        given = self.subject | self.settings | ({"seeds": self.seeds} if self.seeds else {})
        return {name: str(value)[:6000] for name, value in given.items()}  # MLflow's limit.

    @property
    def status(self) -> str:
        return "FAILED" if self.failure else "FINISHED"

    @property
    def name(self) -> str:
        """The name that MLflow shows. It often cuts a name short, so the part that differs most comes first."""
        if self.kind == "study":
            return "study"
        subject = self.subject
        others = (f"{value} {name}" for name, value in subject.items() if name not in ("dataset", "head", "seed"))
        features = short_name(subject["backbone"]) if "backbone" in subject else ", ".join(others)
        seed = "mean" if self.kind == "mean" else f"seed {subject['seed']}"
        return " / ".join([*(part[:75] for part in (subject["head"], features, short_name(subject["dataset"]))), seed])
