"""Run, plan and load a study. This is the only place that hands the papers' additions to the other parts."""

import logging
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from libnbl import papers
from libnbl.annotation.collection import Collection
from libnbl.annotation.features import Extractor
from libnbl.annotation.session import Session
from libnbl.annotation.suggestions import add_suggestions, refuse_if_all_labelled
from libnbl.config.loading import defining_file, load_study
from libnbl.config.placement import Placement, resolve_placement
from libnbl.config.study import Study
from libnbl.datasets import holds_images
from libnbl.engine.choice import check_cap, executor_for
from libnbl.engine.data.splits import record_sides
from libnbl.engine.on_ray.settings import OWNS_PROCESS
from libnbl.engine.outputs import write_results
from libnbl.engine.pipeline import Pipeline
from libnbl.engine.plan import Plan
from libnbl.engine.planning import make_plan
from libnbl.engine.scanning import scanning_on_cluster
from libnbl.errors import InputError, some, without_secrets
from libnbl.files import expand_home, full_location, is_output_folder
from libnbl.locations import Location
from libnbl.report.page import Report
from libnbl.report.terminal import Display
from libnbl.report.thumbnails import THUMBNAILS, update_thumbnails
from libnbl.results.folder import REPORT, OutputFolder, Source
from libnbl.results.results import Results
from libnbl.tracking.live import LiveTracking
from libnbl.tracking.local_store import has_store
from libnbl.tracking.process import TrackerProcess
from libnbl.tracking.runs import all_runs
from libnbl.tracking.shortcut import TRACKED, finish_tracking
from libnbl.tracking.tracker import Tracker, check_tracking_uri
from libnbl.tracking.ui import serve

PathLike = str | os.PathLike[str]


def run(
    study: Study | PathLike | None = None,
    *,
    dataset: PathLike | Sequence[Any] = (),
    backbone: str | Sequence[Any] = (),
    set: Mapping[str, Any] | Sequence[str] = (),
    out: PathLike | None = None,
    cache: PathLike | None = None,
    address: str | None = None,
    tracking_uri: str | None = None,
    gpus: int | None = None,
    memory: int | str | None = None,
    verbose: bool = False,
    progress: bool = True,
    upload_images: bool = False,
) -> Results:
    """Run a study, or whatever is left of it, and write its output folder.

    Parameters
    ----------
    study : Study, path or str, optional
        A study, a study file, or one of the presets demo, survey, paper and simulation. With none, give `dataset`.
    dataset, backbone : str or list, optional
        These replace the study's datasets and backbones.
    set : dict, or list of "KEY=VALUE", optional
        Changes to the study's keys.
    out : path, default="runs/NAME"
        The output folder, or an s3:// URI. It must be new, empty or libnbl's own.
    cache : path or str, default="OUT/cache"
        A folder or an s3:// URI for features and finished fits, which studies may share.
    address : str, optional
        A Ray cluster to join, or "local" for a private one. The default is RAY_ADDRESS, or the caller's own
        connection. With neither, a small study runs in this process and a large one on a private Ray.
    tracking_uri : str, optional
        An MLflow store. The default is MLFLOW_TRACKING_URI, or else OUT/mlflow.db.
    gpus : int, optional
        How many GPUs to use, which an autoscaling cluster then starts. The default is all that are there.
    memory : str or int, optional
        The most that a run on this machine may use, all its processes together, such as "3G" or a number of bytes.
        The default is what is free. Features that do not fit are read in blocks. A cluster keeps its own limits.
    verbose : bool, default=False
        Print the messages of the logger "libnbl", which has the traceback of each failed fit.
    progress : bool, default=True
        Print the plan, progress bars and the answer.
    upload_images : bool, default=False
        Send the report's pictures of your images to an MLflow server too. A local store always gets them.

    Returns
    -------
    Results
        A fit that fails does not stop the others, and is listed in `Results.problems`.

    Raises
    ------
    InputError
        The study or its data cannot be used. The message names the cause and the fix.
    OSError
        A disk or a node failed. Finished work is kept, and the same call carries on.

    Examples
    --------
    >>> import libnbl
    >>> changes = {"heads": ["nb", "lr"], "seeds": 1, "sizes": [100]}
    >>> results = libnbl.run("demo", backbone="pixels", set=changes, progress=False)
    >>> results.table["head"].to_pylist(), results.problems
    (['nb', 'lr'], [])
    """
    display = Display(quiet=not progress)
    with _restoring_globals(verbose):
        loaded = _load(study, dataset, backbone, set)
        placement = resolve_placement(loaded.name, out, cache, address, tracking_uri, gpus, memory)
        plan = _plan(study, loaded, placement, display, download=True, write=True)
        if not plan.jobs and not plan.general.work:
            raise InputError(f"no backbone has its weights: {', '.join(plan.missing)}")
        plan.folder.claim(_sources(study, plan))
        plan.cache.remove(plan.cache.leave_mark())
        display.plan(plan)
        record_sides(plan.folder, plan.datasets.values())

        uri = plan.placement.tracking_uri
        with _tracker_for(plan) as tracker:
            if plan.has_work:
                with executor_for(plan) as executor, display.bars():
                    tracker.start()
                    Pipeline(plan, executor, display, LiveTracking(tracker, plan.study.seeds, papers.FIT_METRICS)).run()
            if not tracker.is_own_store:  # The folder's own may be up to date, and then need not be opened.
                tracker.start()
            results = write_results(plan)
            plan.drop_ready_rows()
            report = _report(results, plan.folder, display, plan)
            if problem := _track(results, report, plan.folder, tracker, upload_images=upload_images):
                display.say(f"MLflow is not up to date ({problem}); the same command fills it in")
            elif uri:
                display.say(f"MLflow: experiment {tracker.experiment} at {without_secrets(uri)}")
    return results


def plan(
    study: Study | PathLike | None = None,
    *,
    dataset: PathLike | Sequence[Any] = (),
    backbone: str | Sequence[Any] = (),
    set: Mapping[str, Any] | Sequence[str] = (),
    out: PathLike | None = None,
    cache: PathLike | None = None,
    address: str | None = None,
    tracking_uri: str | None = None,
    gpus: int | None = None,
    memory: int | str | None = None,
    verbose: bool = False,
    progress: bool = False,
    download: bool = False,
) -> Plan:
    """Read the data, refuse what `run` would refuse, and find what is cached. Nothing is computed or written.

    Parameters
    ----------
    study, dataset, backbone, set, out, cache, address, tracking_uri, gpus, memory, verbose
        As for `run`.
    progress : bool, default=False
        Print messages about downloads.
    download : bool, default=False
        Download the weights and data that are missing, for nodes that have no internet.

    Returns
    -------
    Plan

    Examples
    --------
    >>> import libnbl
    >>> libnbl.plan(dataset="digits", backbone="pixels", out="runs/new").has_work
    True
    """
    with _restoring_globals(verbose):
        loaded = _load(study, dataset, backbone, set)
        placement = resolve_placement(loaded.name, out, cache, address, tracking_uri, gpus, memory)
        return _plan(study, loaded, placement, Display(quiet=not progress), download=download, write=False)


def load(folder: PathLike | Location) -> Results:
    """Open the output folder of a finished study. No code that the folder names is imported.

    Parameters
    ----------
    folder : path
        It may be an s3:// URI, have been moved or copied, or have been written by an earlier version.

    Returns
    -------
    Results

    Examples
    --------
    >>> import libnbl
    >>> _ = libnbl.run("demo", backbone="pixels", set={"heads": ["nb"], "seeds": 1, "sizes": [100]}, progress=False)
    >>> libnbl.load("runs/demo").advice.datasets[0].m
    100
    """
    return Results.read(full_location(folder))


def suggest(
    dataset: PathLike | Mapping[str, Any],
    output: PathLike | None = None,
    *,
    backbone: str | Mapping[str, Any] | None = None,
    count: int = 50,
    classes: Sequence[str] = (),
    set: Mapping[str, Any] | Sequence[str] = (),
    cache: PathLike | None = None,
    progress: bool = True,
) -> pa.Table:
    """Choose the images to label next. About a quarter are picked at random, so that the error can be estimated.

    Parameters
    ----------
    dataset : str, path or dict
        A folder of images, which need have no labels, or any other dataset of a study that has unlabelled rows.
    output : path, optional
        A CSV file to fill in. If it exists, its labels are used, its rows are not asked for again, and the new rows
        are added at its end.
    backbone : str or dict, optional
        The default is the first of a study's default backbones.
    count : int, default=50
        How many rows to choose.
    classes : list of str, optional
        The names of the classes, if they are known.
    set : dict, or list of "KEY=VALUE", optional
        Keys of a study that say how to read the dataset.
    cache : path, optional
        Where the features go. The default is a cache of the user's, which `run` reuses.
    progress : bool, default=True
        Print the notes on the dataset, a progress bar, and what to do next.

    Returns
    -------
    pyarrow.Table
        `path`, an empty `label`, and `picked`, which is "random" or "model". A path starts from the folder of
        `output`, or is absolute if there is none. A row of a Parquet file or a feature table is named `FILE:NUMBER`.

    Examples
    --------
    >>> import libnbl, numpy as np
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> np.savez("partly.npz", X=X, y=np.where(np.arange(len(y)) < 20, y, -1))  # The label -1 means none.
    >>> batch = libnbl.suggest("features:partly.npz", count=8, progress=False)
    >>> batch.column_names, batch["picked"].to_pylist().count("random")
    (['path', 'label', 'picked'], 2)
    """
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count must be a whole number from 1 up, not {count!r}")
    display = Display(quiet=not progress)
    with _restoring_globals(verbose=False), TemporaryDirectory() as scratch, display.bars():
        table = expand_home(os.fspath(output or Path(scratch, "unsaved.csv"))).absolute()
        collection = _collection(_study_to_label(dataset, backbone, set), table, classes, cache, display)
        return add_suggestions(collection, int(count), display, is_saved=bool(output))


def labelling_session(
    images: PathLike,
    *,
    labels: PathLike | None = None,
    classes: Sequence[str] = (),
    backbone: str | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    cache: PathLike | None = None,
) -> Session:
    """Read the images and the labels so far, for the labelling page. Entering the session starts the extraction."""
    study, display = _study_to_label(images, backbone, set), Display()
    if not holds_images(name := study.datasets[0].name):
        raise InputError(f"{images} has features and no images to show; use nbl suggest")
    scheme, _, location = name.partition(":")
    default = {"folder": Path(location, "labels.csv"), "table": Path(location)}.get(scheme, Path("labels.csv"))
    collection = _collection(study, expand_home(os.fspath(labels or default)).absolute(), classes, cache, display)
    if scheme == "folder" and not collection.file.entries:
        refuse_if_all_labelled(collection)
    return Session(collection, Extractor(collection, display))


def _study_to_label(dataset: Any, backbone: Any, settings: Any) -> Study:
    return _load(None, [dataset], [backbone] if backbone else [], settings)


def _collection(
    study: Study, table: Path, classes: Sequence[str], cache: PathLike | None, display: Display
) -> Collection:
    collection = Collection(
        study, table, classes.split(",") if isinstance(classes, str) else classes, os.fspath(cache or "")
    )
    for note in collection.notes:
        display.say(note)
    return collection


def redraw_report(results: Results) -> None:
    """Write the report again from the tables, and print the answer."""
    (folder := OutputFolder(results.folder)).check([REPORT])
    _report(results, folder, Display())


def serve_tracking(name: PathLike, port: int | None) -> int:
    """Serve the MLflow UI until Ctrl-C. A store that is missing, damaged or apart is first filled from the tables."""
    folder = OutputFolder(full_location(name))
    path = folder.tracking_folder
    if not (is_output_folder(path) and has_store(path)):
        results = load(folder.path)
        folder.claim()
        with Tracker(None, path, results.record.study.name, folder.owner) as tracker:
            if problem := _track(results, Report(results, papers.sections(results)), folder, tracker):
                raise InputError(f"cannot build the MLflow store in {path}: {problem}")
    folder.claim()
    return serve(path, folder.owner, port, Display().say)


def _load(source: Study | PathLike | None, *changes: Any) -> Study:
    """Load a study with new datasets, backbones and settings, each of which may be one value or several."""
    listed: list[Any] = [[each] if isinstance(each, str | os.PathLike) else each for each in changes]
    return load_study(source, *listed)


def _plan(
    source: Study | PathLike | None,
    study: Study,
    placement: Placement,
    display: Display,
    *,
    download: bool,
    write: bool,
) -> Plan:
    """Make the plan, and refuse a default output folder that holds another study, or too small a `--memory`."""
    if placement.tracking_uri:
        check_tracking_uri(placement.tracking_uri)
    with scanning_on_cluster(placement.address):
        plan = make_plan(study, placement, papers.work_for(study), display, download=download, write=write)
    may_collide = placement.is_default_out and (write or not download)
    if may_collide and (others := plan.folder.other_sources(_sources(source, plan))):
        raise InputError(
            f"{placement.out} holds another study, of {some(others, 2)}; "
            f"give --out a new folder, or --out {placement.out} to run this one there"
        )
    check_cap(plan)
    return plan


def _sources(source: Study | PathLike | None, plan: Plan) -> list[Source]:
    """List the study's datasets and its file, by which an output folder tells one study from another."""
    digests = {
        label: [*data.rows["id"].take(pc.sort_indices(data.rows["id"])[:1000]).to_pylist(), data.design.digest]
        for label, data in plan.datasets.items()
    }
    sources = [Source(spec.name, spec.label, digests.get(spec.label, [])) for spec in plan.study.datasets]
    return [*sources, Source(f"study:{file}", "", [])] if (file := defining_file(source, plan.study)) else sources


def _report(results: Results, folder: OutputFolder, display: Display, plan: Plan | None = None) -> Report:
    """Write the report and print the answer. Without a plan no image is read, and the earlier thumbnails serve."""
    report = Report(results, papers.sections(results))
    if plan:
        update_thumbnails(folder, report.pictures, plan.datasets.values())
    report.write(folder)
    report.show(display)
    display.say(f"Report: {folder.path / REPORT}")
    return report


def _tracker_for(plan: Plan) -> Tracker:
    """Give a command a second process for its own store. A program keeps MLflow loaded from one study to the next.

    Under `--memory` there is no second process, since it would hold its own copy of the libraries.
    """
    uri, is_command = plan.placement.tracking_uri, OWNS_PROCESS.get() and "mlflow" not in sys.modules
    kind = TrackerProcess if is_command and not uri and not plan.placement.memory else Tracker
    return kind(uri, plan.folder.tracking_folder, plan.study.name, plan.folder.owner)


def _track(
    results: Results, report: Report, folder: OutputFolder, tracker: Tracker, *, upload_images: bool = False
) -> str | None:
    """Bring the store up to date, and return the cause if that failed. A server gets pictures only if asked."""
    with TemporaryDirectory() as scratch:
        out = folder.on_disk(Path(scratch, "copy"))
        files = {name: out / name for name in folder.files() if name != TRACKED}
        if not (tracker.is_local or upload_images):
            files.pop(THUMBNAILS, None)
            files[REPORT] = Path(scratch, REPORT)
            files[REPORT].write_text(report.html({}), encoding="utf-8")
        runs = all_runs(results, out, list(files.values()), papers.FIT_METRICS, papers.curves(results))
        return finish_tracking(tracker, folder, list(runs), report.summary)


@contextmanager
def _restoring_globals(verbose: bool) -> Iterator[None]:
    """Print the log if asked, and then put back the logger and the random state, which some imports draw from."""
    state = random.getstate()
    logger, handler = logging.getLogger("libnbl"), logging.StreamHandler()
    level = logger.level
    if verbose:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        random.setstate(state)
