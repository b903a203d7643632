"""A study's datasets and jobs, and how much of their work is cached. The pipeline updates it as work finishes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from libnbl.analysis.metric import METRIC_NAMES, Metric, choose_metric
from libnbl.cache.features import known_unreadable
from libnbl.cache.shelf import Shelf
from libnbl.config.placement import Placement
from libnbl.config.study import Study
from libnbl.engine.class_names import serves
from libnbl.engine.data.copies import CopySearch
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.data.preparation import prepare
from libnbl.engine.data.splits import earlier_sides
from libnbl.engine.data.survey import Survey
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.names_only import is_named_pool, prepare_named_pool
from libnbl.engine.shortlist import Shortlist
from libnbl.engine.sources import Extraction, ready_output
from libnbl.engine.work import Agenda, Work
from libnbl.errors import InputError
from libnbl.heads.head import Head
from libnbl.heads.names import ClassVectors
from libnbl.machine import release_memory
from libnbl.results.folder import OutputFolder
from libnbl.results.record import DroppedBackbone

# Estimates assume this many features until some are stored.
USUAL_WIDTH = 1024


@dataclass
class Job:
    """One dataset's `extraction`, unless its features are ready, and the work on each feature set that it gives."""

    dataset: str
    extraction: Extraction | None
    agendas: list[tuple[FeatureSet, Agenda]] = field(default_factory=list)
    # There is one entry for each of the backbone's outputs.
    class_vectors: Sequence[ClassVectors | None] = (None,)

    @property
    def images_left(self) -> int:
        return self.extraction.images_left if self.extraction else 0


class Plan:
    """What a study needs, and how much of that is cached. `libnbl.plan` makes one.

    Attributes
    ----------
    table : pyarrow.Table
        For each dataset and backbone, the numbers of images and of fits that are cached and that are left.
        Until a shortlist is chosen, a backbone's row has what the full study of it would take.
    dropped : list of DroppedBackbone
        The backbones that a shortlist has dropped so far, each with the size of its sample and its margin.
    notes : dict of str to list of str
        For each dataset, how it was read and split, and what was left out.
    to_download : dict of str to str
        The datasets and weights that a run would fetch.
    missing : dict of str to str
        The backbones that cannot run, with the cause.
    has_work : bool
        Whether anything is left to compute.

    Examples
    --------
    >>> import libnbl
    >>> study = libnbl.Study(datasets=["digits"], backbones=["pixels"], heads=["nb"], sizes=[20, 100], seeds=3)
    >>> plan = libnbl.plan(study, out="runs/planned")
    >>> plan.table.select(["images_left", "fits_left"]).to_pylist()
    [{'images_left': 1797, 'fits_left': 6}]
    """

    def __init__(self, study: Study, placement: Placement, kinds: Sequence[type[Work]], *, write: bool) -> None:
        self.study, self.placement, self.kinds = study, placement, kinds
        self.folder, self.cache = OutputFolder(placement.out), Shelf(placement.cache, read_only=not write)
        self.datasets: dict[str, PreparedDataset] = {}
        self.metrics: dict[str, tuple[Metric, str]] = {}
        self.copy_searches: dict[str, CopySearch] = {}
        self.shortlists: dict[str, Shortlist] = {}
        self.jobs: list[Job] = []
        self.general = Agenda(())
        self.missing: dict[str, str] = {}
        self.to_download: dict[str, str] = {}

    @property
    def agendas(self) -> list[tuple[FeatureSet, Agenda]]:
        return [each for job in self.jobs for each in job.agendas]

    @property
    def notes(self) -> dict[str, list[str]]:
        return {label: data.notes for label, data in self.datasets.items()}

    @property
    def searches_left(self) -> dict[str, CopySearch]:
        return {label: search for label, search in self.copy_searches.items() if search.links is None}

    @property
    def shortlists_left(self) -> dict[str, Shortlist]:
        return {label: shortlist for label, shortlist in self.shortlists.items() if not shortlist.is_decided}

    @property
    def dropped(self) -> list[DroppedBackbone]:
        return [each for shortlist in self.shortlists.values() for each in shortlist.dropped]

    @property
    def has_images_for_a_network(self) -> bool:
        return any(job.extraction.backbone.is_network for job in self.jobs if job.extraction and job.images_left)

    @property
    def has_work(self) -> bool:
        if self.searches_left or self.shortlists_left:
            return True
        agendas = [self.general, *(agenda for _, agenda in self.agendas)]
        return any(job.images_left for job in self.jobs) or any(agenda.unfinished() for agenda in agendas)

    @property
    def table(self) -> pa.Table:
        rows = []
        for job in filter(self._expected_share, self.jobs):
            for feature_set, agenda in job.agendas:
                images = feature_set.data.count_distinct() if job.extraction else 0
                fits, left = (
                    sum("results" in each.tables for each in work) for work in (agenda.work, agenda.unfinished())
                )
                counts = {"images_cached": images - job.images_left, "images_left": job.images_left}
                rows.append(feature_set.names | counts | {"fits_cached": fits - left, "fits_left": left})
        return pa.Table.from_pylist(rows)

    def seconds_left(self, extractors: int = 1, workers: int = 1) -> float:
        """Estimate the time that the rest will take, with this many tasks of each kind at once."""
        extracting, working = 0.0, sum(work.cost(None, 0).seconds for work in self.general.to_run())
        for job in self.jobs:
            share = self._expected_share(job)
            extracting += share * job.images_left * job.extraction.seconds_per_image if job.extraction else 0
            for feature_set, agenda in job.agendas:
                if left := agenda.to_run():
                    width = feature_set.features.width or USUAL_WIDTH
                    working += share * sum(work.cost(feature_set.data.design, width).seconds for work in left)
        searching = sum(search.seconds_left(workers) for search in self.copy_searches.values())
        return searching + extracting / extractors + working / workers

    def _expected_share(self, job: Job) -> float:
        """Give the share of a job that is likely to be run. It is 0 only if a shortlist has dropped its backbone."""
        shortlist = self.shortlists.get(job.dataset)
        return shortlist.expected_share(job.extraction.spec.label) if shortlist and job.extraction else 1.0

    def read_shortlist(self, dataset: str) -> None:
        """Take a dataset's shortlist as far as the cache allows. Once it is chosen, only its jobs are left."""
        shortlist, data = self.shortlists[dataset], self.datasets[dataset]
        with naming_dataset(dataset):
            shortlist.read_cache(data, self.metrics[dataset][0])
        if shortlist.is_decided:
            self.jobs = [job for job in self.jobs if job.dataset != dataset or self._expected_share(job)]
            for label in shortlist.remaining:
                shortlist.extractions[label].read_cache(data)

    def drop_ready_rows(self) -> None:
        """Free the work, and the rows of every dataset without images, once the results are written."""
        self.jobs, self.datasets = [], {label: data for label, data in self.datasets.items() if data.source.read_images}
        release_memory()

    def list_work(self, job: Job) -> None:
        """List the job's feature sets and their work. That must be done again once its images are extracted."""
        data, job.agendas = self.datasets[job.dataset], []
        data.notes.extend(note for note in (job.extraction.notes if job.extraction else ()) if note not in data.notes)
        outputs = job.extraction.outputs() if job.extraction else [ready_output(data)]
        for (label, features, provenance, recipe), vectors in zip(outputs, job.class_vectors, strict=True):
            with naming_dataset(job.dataset):
                backbone = job.extraction.spec.label if job.extraction else label
                heads = dict(self._heads(data, backbone, features.width or USUAL_WIDTH, vectors))
                feature_set = FeatureSet(data, label, features, heads, self.cache, provenance, recipe, vectors)
                work = [each for kind in data.kinds_of_work(self.kinds) for each in kind.for_features(feature_set)]
            job.agendas.append((feature_set, Agenda(work)))

    def _heads(
        self, data: PreparedDataset, backbone: str, width: int, vectors: ClassVectors | None
    ) -> Iterator[tuple[str, Head]]:
        """Build the heads for a feature set. One that cannot serve it is refused, unless it is only a default."""
        names, (metric, _) = (data.spec.label, *filter(None, [data.profile])), self.metrics[data.spec.label]
        for spec in self.study.heads:
            head = self.study.make_head(spec, backbone=backbone, datasets=names, metric=metric)
            if not serves(head := head.with_names(vectors) if vectors else head, vectors, data):
                continue
            try:
                data.design.target.check_head(spec.label, head)
                head.check_size(len(data.design.labelled), width, len(data.classes))
            except InputError as error:
                if "heads" in self.study.model_fields_set:
                    raise
                if (note := f"The default head {spec.label} is left out: {error}.") not in data.notes:
                    data.notes.append(note)
            else:
                yield spec.label, head

    def prepare_dataset(self, label: str, surveyed: Survey) -> None:
        """Split a dataset, leaving out or refusing the images that are known so far to be unreadable."""
        (spec,) = (spec for spec in self.study.datasets if spec.label == label)
        with naming_dataset(label):
            sides, search = earlier_sides(self.folder, label), self.copy_searches.get(label)
            unreadable = known_unreadable(self.cache)
            if is_named_pool(spec, surveyed):
                self.datasets[label] = prepare_named_pool(spec, surveyed, self.study, unreadable)
            else:
                self.datasets[label] = prepare(spec, surveyed, self.study, sides, unreadable, search)
        metric, reason = self.metrics[label] = choose_metric(self.study.metric, self.datasets[label].design)
        if self.datasets[label].design.sizes:
            self.datasets[label].notes.append(f"The metric is the {METRIC_NAMES[metric]}, because {reason}.")


@contextmanager
def naming_dataset(dataset: str) -> Iterator[None]:
    """Put the dataset's label before the message of any `InputError` in this block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{dataset}: {error}") from error
