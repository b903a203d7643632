"""Makes a study's plan, and refuses all that can be refused before any work starts."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from libnbl.backbones import Backbone, resolve_backbone
from libnbl.config.placement import Placement
from libnbl.config.study import Study
from libnbl.datasets import holds_images, missing_downloads
from libnbl.datasets.dataset import Dataset
from libnbl.datasets.images import Rendering
from libnbl.downloads import ManualFile, Unavailable
from libnbl.engine.class_names import lack_of_names, serves, vectors_by_output
from libnbl.engine.data.copies import CopySearch
from libnbl.engine.data.splits import SPLITS
from libnbl.engine.data.survey import survey
from libnbl.engine.names_only import is_named_pool, open_named
from libnbl.engine.plan import Job, Plan, naming_dataset
from libnbl.engine.progress import Progress
from libnbl.engine.reuse import labelling_cache, reusing
from libnbl.engine.shortlist import Shortlist
from libnbl.engine.sources import Extraction
from libnbl.engine.work import Agenda, Work
from libnbl.errors import InputError
from libnbl.files import RECORD
from libnbl.locations import locate
from libnbl.results.folder import ADVICE, REPORT
from libnbl.results.record import Record

MAX_FITS = 1_000_000


def make_plan(
    study: Study, placement: Placement, kinds: Sequence[type[Work]], progress: Progress, *, download: bool, write: bool
) -> Plan:
    """Check the output folder, the data and the names, and only then download or read anything large."""
    plan = Plan(study, placement, kinds, write=write)
    folders = (locate(location).resolve() for each in study.datasets if (location := each.name.partition(":")[2]))
    if placement.out.resolve() in folders:
        raise InputError(f"{placement.out} is the dataset's own folder; give --out a new or empty one")
    if write or not download:
        tables = ["rows", "predictions", *(table for kind in kinds for table in kind.tables)]
        plan.folder.check([RECORD, REPORT, ADVICE, SPLITS, *(f"{table}.parquet" for table in tables)])
    # Resolving a backbone imports torch, so bad data is refused before it.
    opened = {spec.label: open_named(spec) for spec in study.datasets if not missing_downloads(spec.name)}
    backbones = {spec.label: resolve_backbone(spec, study.preprocessing) for spec in study.backbones}
    for label, backbone in backbones.items():
        if backbone.needs_download and type(backbone.source) is ManualFile:
            plan.missing[label] = backbone.source.instructions()
            progress.say(f"{label} needs a manual download: {plan.missing[label]}")
    _survey_datasets(plan, opened, progress, download)
    _check_size(plan, backbones)
    _get_weights(plan, backbones, progress, download)

    _add_jobs(plan, backbones)
    _read_class_names(plan, progress)
    _start_shortlists(plan)
    for job in plan.jobs:
        plan.list_work(job)
    plan.general = Agenda(work for kind in kinds for work in kind.for_study(study, plan.cache))
    return plan


def _survey_datasets(plan: Plan, opened: dict[str, Dataset], progress: Progress, download: bool) -> None:
    """Survey and split each dataset. Those that are not `opened` yet are downloaded, or only listed."""
    renderings: dict[str, Rendering] = {}
    with suppress(InputError):
        renderings = {label: data.rendering for label, data in Record.read(plan.folder.path).datasets.items()}
    # A dataset that has moved has a new label, so a lone one keeps the rendering of the last run's lone one.
    of_moved = next(iter(renderings.values())) if len(renderings) == len(plan.study.datasets) == 1 else None
    for spec in plan.study.datasets:
        if downloads := missing_downloads(spec.name):
            if not download:
                plan.to_download[spec.label] = "; ".join(file.instructions() for file in downloads)
                continue
            progress.say(f"Downloading {spec.label}")
        source = opened.pop(spec.label) if spec.label in opened else open_named(spec)
        with naming_dataset(spec.label):
            surveyed = survey(source, spec, renderings.get(spec.label, of_moved))
        if surveyed.has_long_images and plan.study.preprocessing == "auto":
            surveyed = surveyed.with_note(
                "The images are long, so each is seen whole; --set preprocessing=native would crop its centre."
            )
        is_split = not is_named_pool(spec, surveyed)
        if is_split and (search := CopySearch.of(spec, surveyed, plan.cache, with_pool=plan.study.uses_pool)):
            plan.copy_searches[spec.label] = search
        plan.prepare_dataset(spec.label, surveyed)


def _add_jobs(plan: Plan, backbones: dict[str, Backbone]) -> None:
    """Add a job for each table of features, and for each backbone on each dataset of images."""
    study = plan.study
    plan.jobs = [Job(label, None) for label, data in plan.datasets.items() if not holds_images(data.spec.name)]
    # The jobs are ordered by backbone, so that a worker finishes with one network before it loads the next.
    for spec in (spec for spec in study.backbones if spec.label not in plan.missing):
        asked = spec.preprocessing or study.preprocessing
        # Resolving may build the user's network, so it is done again only for another preprocessing.
        resolved: dict[str, Backbone] = {"native" if asked == "auto" else asked: backbones[spec.label]}
        for label, data in plan.datasets.items():
            if holds_images(data.spec.name):
                name = data.survey.settled(asked)
                settled = spec.model_copy(update={"preprocessing": name})
                if name not in resolved:
                    resolved[name] = resolve_backbone(settled, name)
                build = partial(Extraction, data, settled, name, resolved[name], study.precision)
                plan.jobs.append(Job(label, reusing(build, plan.cache, labelling_cache())))


def _start_shortlists(plan: Plan) -> None:
    """Give a shortlist to each labelled dataset that has more backbones than the study wants to keep."""
    study = plan.study
    for label in plan.datasets:
        rivals = {
            job.extraction.spec.label: job.extraction for job in plan.jobs if job.extraction and job.dataset == label
        }
        if study.shortlist and study.shortlist < len(rivals) and plan.datasets[label].design.sizes:
            plan.shortlists[label] = Shortlist(rivals, study.shortlist, plan.cache)
            plan.read_shortlist(label)


def _read_class_names(plan: Plan, progress: Progress) -> None:
    """Give each job its class vectors, and drop the jobs on which no head could run without them."""
    heads = {spec.label: plan.study.make_head(spec) for spec in plan.study.heads}
    for label, data in plan.datasets.items():
        jobs, causes = [job for job in plan.jobs if job.dataset == label], []
        for job in jobs:
            if job.extraction:
                backbone = job.extraction.backbone
                job.class_vectors = [None] * len(backbone.outputs)
                try:
                    job.class_vectors = vectors_by_output(backbone, data, plan.study, plan.cache)
                except InputError as error:
                    causes.append(f"{job.extraction.spec.label} does without class names, because {error}.")
                    progress.say(causes[-1])
        needy = [name for name, head in heads.items() if not serves(head, None, data)]
        if jobs and needy and not any(vectors for job in jobs for vectors in job.class_vectors):
            raise InputError(f"{label}: {lack_of_names(needy, data)}. {' '.join(causes)}".strip(". "))
        if len(needy) == len(heads):
            plan.jobs = [job for job in plan.jobs if job.dataset != label or any(job.class_vectors)]


def _check_size(plan: Plan, backbones: dict[str, Backbone]) -> None:
    outputs = sum(len(backbone.outputs) for backbone in backbones.values())
    points = sum(
        len(data.design.sizes) * (outputs if holds_images(data.spec.name) else 1) for data in plan.datasets.values()
    )
    check_fit_count(points * len(plan.study.heads) * plan.study.seeds)


def check_fit_count(fits: int) -> None:
    if fits > MAX_FITS:
        raise InputError(f"the study has {fits:,} fits, and the limit is {MAX_FITS:,}; split it and share --cache")


def _get_weights(plan: Plan, backbones: dict[str, Backbone], progress: Progress, download: bool) -> None:
    """Check each backbone that has its weights. Download the others' and update `backbones`, or only list them."""
    for label, backbone in backbones.items():
        if label in plan.missing:
            continue
        if not backbone.needs_download or not backbone.source:
            backbone.check()
        elif not download:
            plan.to_download[label] = backbone.source.instructions()
        else:
            progress.say(f"Downloading the weights of {label}")
            try:
                backbones[label] = backbone.fetched()
            except Unavailable as error:
                plan.missing[label] = str(error)
                progress.say(f"{label} is left out: {error}")
