"""`nbl`: arguments in, exit code out."""

import atexit
import gc
import io
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import libnbl
from libnbl.cli import labels
from libnbl.cli.export import export
from libnbl.cli.parameters import Flag, Repeated
from libnbl.engine.on_ray.settings import OWNS_PROCESS, restore_home
from libnbl.errors import InputError, printable, some, without_secrets

_BAD_INPUT, _FAILED, _INTERRUPTED = 2, 1, 130
_StudyName = Annotated[str | None, Parameter(help="A TOML file, or one of demo, survey, paper and simulation.")]

app = App(name="nbl", help="Linear-probe learning curves: which backbone, which classifier, how many labels.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Options:
    dataset: Repeated = ()
    """A dataset to use in place of the study's: a folder, a table of labels, a built-in name, parquet:PATH or
    features:PATH. It may be repeated."""
    backbone: Repeated = ()
    """A backbone (pretrained network) to use in place of the study's, such as timm:NAME, open_clip:MODEL:TAG, hf:REPO
    or pixels. It may be repeated."""
    set: Repeated = ()
    """Changes one key of the study, written KEY=VALUE, as in seeds=10 or sizes=20,100. It may be repeated."""
    out: Path | None = None
    """The folder or s3:// URI that gets the results. The default is runs/NAME."""
    cache: str | None = None
    """The folder or s3:// URI that keeps features and finished fits. Studies may share it. The default is OUT/cache."""
    address: str | None = None
    """The Ray cluster to join. The default is RAY_ADDRESS; without that, a large study starts a private cluster."""
    tracking_uri: str | None = None
    """The MLflow store to log to. The default is MLFLOW_TRACKING_URI, or else OUT/mlflow.db."""
    gpus: int | None = None
    """How many GPUs to use. An autoscaling cluster starts that many. The default is all that are there."""
    memory: str | None = None
    """The most memory that the run's processes may use on this machine, such as 3G. The default is what is free."""
    verbose: Flag = False
    """Print the log, which has the traceback of each failed fit."""


_NO_OPTIONS = Options()


@app.command
def run(study: _StudyName = None, /, *, options: Options = _NO_OPTIONS, upload_images: Flag = False) -> int:
    """Compare backbones and classifiers on a dataset, skipping the work that is already done.

    Parameters
    ----------
    upload_images
        Send the report's pictures of your images to an MLflow server too.
    """
    results = libnbl.run(study, **vars(options), upload_images=upload_images)
    folder = printable(shlex.quote(str(results.folder)))
    if results.record.saved_heads:
        print(f"To label new data: nbl predict {folder} INPUT --output labels.csv")
    if not (options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")):
        print(f"MLflow UI: nbl ui {folder}")
    return _FAILED if results.problems else 0


@app.command
def plan(study: _StudyName = None, /, *, options: Options = _NO_OPTIONS) -> int:
    """Show how the data is read and what work is left, without running the study or downloading weights."""
    from libnbl.report.terminal import Display

    Display().plan(libnbl.plan(study, **vars(options), progress=True))
    return 0


@app.command
def fetch(study: _StudyName = None, /, *, options: Options = _NO_OPTIONS) -> int:
    """Download a study's weights and data, for nodes that have no internet."""
    plan = libnbl.plan(study, **vars(options), progress=True, download=True)
    present = [*plan.datasets, *(spec.label for spec in plan.study.backbones if spec.label not in plan.missing)]
    print(printable(f"On this machine: {', '.join(present) or 'nothing is needed'}"))
    if plan.missing:
        print(printable(f"Still missing: {', '.join(plan.missing)}"))
    return _FAILED if plan.missing else 0


@app.command
def report(folder: Path, /) -> int:
    """Write the report again from the tables in a study's output folder."""
    from libnbl.api import redraw_report

    redraw_report(libnbl.load(folder))
    return 0


@app.command
def predict(
    folder: Path,
    source: Annotated[str, Parameter(name="INPUT")],
    /,
    *,
    output: Path,
    dataset: str | None = None,
    backbone: str | None = None,
    head: str | None = None,
    top: int | None = None,
    accuracy: float | None = None,
    overwrite: Flag = False,
    trust_code: Flag = False,
) -> int:
    """Label an image, a folder of images or a feature table with the classifier that a study chose.

    Parameters
    ----------
    folder
        The study's output folder.
    source
        The image, folder of images, Parquet file or feature table to label.
    output
        The CSV file to write, with the columns path, label and confidence.
    dataset
        The dataset whose head to use. It is needed only if the study has several.
    backbone
        A backbone of the study to use in place of the one that the study chose.
    head
        A head (classifier) of the study to use in place of the one that the study chose.
    top
        Give this many labels for each row. This also adds the column unfamiliar, which marks rows that are unlike
        the training rows.
    accuracy
        The accuracy that you need, such as 0.95. This adds the column accepted, which marks a set of rows that
        should together be that accurate, and the column unfamiliar.
    overwrite
        Replace the output file even if libnbl did not write it, or you have changed it since.
    trust_code
        Run the Python file that the head's backbone names. Pass it only for a folder that you trust.
    """
    probe = libnbl.load(folder).probe(dataset, backbone, head, trust_code=trust_code)
    count = probe.write_csv(source, output, overwrite=overwrite, top=top, accuracy=accuracy)
    lines = [f"Labelled {count:,} rows with {probe.name}: {output}", *probe.notes]
    if accuracy and (share := probe.accepted_share(accuracy)):
        lines.append(f"At that accuracy, expect about {share:.0%} of rows like the labelled ones to be accepted.")
    elif accuracy:
        cause = (
            probe.head.about.get("withheld") or "the held-out labels do not support it; lower it, or label more rows"
        )
        lines.append(f"No row is accepted at that accuracy, because {cause}.")
    if causes := [f"{name} ({cause})" for name, cause in probe.unreadable.items()]:
        lines.append(f"{len(causes):,} images cannot be read, and have no label: {some(causes, 20)}")
    # The predictions themselves may be going to standard output.
    is_piped = os.path.samestat(output.stat(), os.fstat(1))
    print(*map(printable, lines), sep="\n", file=sys.stderr if is_piped else sys.stdout)
    return _FAILED if causes else 0


app.command(export)
app.command(labels.suggest)
app.command(labels.label)


@app.command
def ui(folder: Path, /, *, port: int | None = None) -> int:
    """Serve the MLflow UI for a study's output folder, to this machine only.

    Parameters
    ----------
    port
        The port to listen on. The default is 5000, or any free one if that is taken.
    """
    from libnbl.api import serve_tracking

    return serve_tracking(folder, port)


def main(arguments: Sequence[str] | None = None, *, default_study: _StudyName = None) -> int:
    restore_home()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot print.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "0")  # Arrow's allocator would keep hundreds of freed megabytes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ownership = OWNS_PROCESS.set(True)
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        if default_study and command is run and not bound.arguments.get("study"):
            bound.arguments["study"] = default_study
        if command.__module__.startswith(__name__):  # As opposed to --help.
            _import_api()
        return int(command(*bound.args, **bound.kwargs) or 0)
    except (InputError, CycloptsError) as error:
        return _fail(str(error), _BAD_INPUT)
    except OSError as error:
        return _fail(f"{error}; all finished work is kept", _FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted; the same command carries on from here", _INTERRUPTED)
    finally:
        OWNS_PROCESS.reset(ownership)


def _import_api() -> None:
    """Import without the garbage collector, which would search the libraries' objects again and again, and at exit."""
    if "libnbl.api" not in sys.modules:
        gc.disable()
        try:
            import_module("libnbl.api")
        finally:
            gc.freeze()
            gc.enable()
        atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Leave all objects to the operating system, unless triton is loaded, which lists its uncollected ones as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def _fail(message: str, code: int) -> int:
    print("nbl:", *map(printable, without_secrets(message).split("\n")), file=sys.stderr)
    return code
