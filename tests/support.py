"""Files and processes for the tests."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import libnbl
from libnbl.curves.design import Design
from libnbl.curves.metrics import probability_statistics, score_metrics
from libnbl.curves.targets import Target
from libnbl.datasets import split

ROOT = Path(__file__).parents[1]
NBL = [sys.executable, "-m", "libnbl"]
# Long enough to be interrupted while it extracts and while it fits.
STUDY = ["demo", "--backbone", "pixels", "--set", "heads=nb,lr", "--set", "seeds=12", "--set", "sizes=[20,200,1000]"]
STUDY_RUNS = 2 * (12 + 1) + 1
_PORTS = iter(random.SystemRandom().sample(range(11_000, 20_000), 1000))


def offline(**more):
    return os.environ | {"HF_HUB_OFFLINE": "1"} | {name: str(value) for name, value in more.items()}


def run(command, *, code=0, cwd=None, env=None, timeout=400):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env or offline(), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def nbl(*arguments, **options):
    output = run([*NBL, *arguments], **options)
    assert "Traceback" not in output, output
    assert "nanobind: leaked" not in output, output
    return output


@contextmanager
def started(command, log, *, cwd=None, env=None, stop=signal.SIGTERM, **options):
    """A background process. It and its descendants end with the block."""
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=env or offline(), stdout=output, stderr=output, **options
        )
    try:
        yield process
    finally:
        family = descendants(process)
        process.send_signal(stop)
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        for member in (*family, process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def wait_for(condition, what, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, f"the process ended before {what}"
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    """A port that stays free until a slow server binds it, because the system assigns only higher ones."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def hosts_in_use(processes):
    """Every address that these processes listen on or are connected to."""
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for link in process.net_connections("tcp"):
                if link.status == psutil.CONN_LISTEN or link.raddr:
                    hosts.add((link.raddr or link.laddr).ip.removeprefix("::ffff:"))
    return hosts


def require(*programs, root=False):
    """Skip where a program is missing, unless `.ci/run` has installed it."""
    lacking = [name for name in programs if not shutil.which(name)] + ["root"] * (root and os.geteuid() != 0)
    if lacking:
        skip_for_lack_of(", ".join(lacking))


def skip_for_lack_of(what):
    (pytest.fail if os.environ.get("NBL_SKIP_NOTHING") else pytest.skip)(f"needs {what}")


def plan_of(*, study=None, out, datasets=(), backbones=("pixels",), settings=(), cache=None):
    settings = ["evaluation=holdout", *settings]
    return libnbl.plan(study, dataset=list(datasets), backbone=backbones, set=settings, out=out, cache=cache)


def results(out):
    """Without the one column that differs between equal runs."""
    return pq.read_table(out / "results.parquet").drop_columns("fit_seconds").to_pylist()


def clean_results(folder):
    nbl("run", *STUDY, "--out", folder)
    return folder


def cache_files(out, kind="*"):
    return {path: path.stat().st_mtime_ns for path in (out / "cache").glob(f"{kind}/**/*.parquet")}


def stored_keys(out, kind):
    """With repeats, if anything was computed twice."""
    column = {"features": "id", "fits": "key"}[kind]
    return [
        key
        for path in cache_files(out, kind)
        if path.parent.name != "auto"
        for key in pq.read_table(path)[column].to_pylist()
    ]


def tracked_runs(where):
    """The client and the active runs of an output folder's store, or of a URI."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{where}/mlflow.db" if isinstance(where, Path) else where)
    return client, client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def digit_files(digit, start, stop):
    data = load_digits()
    return [encoded((15 * image).astype(np.uint8)) for image in data.images[data.target == digit][start:stop]]


def digit_folder(root, classes=("zero", "one", "two"), start=0, stop=20):
    for digit, name in enumerate(classes):
        for number, content in enumerate(digit_files(digit, start, stop), start):
            write(root / name / f"{number}.png", content)
    return root


def scene(width=96, height=64, seed=0):
    """A smooth colour picture with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def sticky_sequences(count, seed=0):
    """Features, labels and lengths: three classes that overlap, and that seldom change within a sequence."""
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 9, count)
    y = np.concatenate([(random.integers(3) + np.cumsum(random.random(length) < 0.1)) % 3 for length in lengths])
    return 1.2 * np.eye(3, 5)[y] + random.normal(size=(len(y), 5)), y, lengths


def run_on(folder, parts, **keys):
    """Run a study on feature files. `parts` has each file's name, with its arrays."""
    (folder / "data").mkdir(parents=True)
    for name, arrays in parts.items():
        np.savez(folder / "data" / f"{name}.npz", **arrays)
    keys = {"heads": ["lda"], "seeds": 1, "shots": [1]} | keys
    return libnbl.run(libnbl.Study(datasets=[f"features:{folder}/data"], **keys), out=folder / "out", progress=False)


def correlated(count, seed, shares=(0.25,) * 4):
    """Overlapping classes in 6 dimensions, spread over 60 features, which makes naive Bayes far too sure."""
    mixing, random = np.random.default_rng(0).normal(size=(6, 60)), np.random.default_rng(seed)
    y = random.choice(len(shares), count, p=shares)
    return (2 * np.eye(6)[y] + random.normal(size=(count, 6))) @ mixing + 0.3 * random.normal(size=(count, 60)), y


def design_of(labels, test_labels=(), units=None, **options):
    """Rows in the order given. With no test labels they are cross-validated."""
    every = [*np.asarray(labels).tolist(), *np.asarray(test_labels).tolist()]
    target = Target(every, len(labels), np.arange(len(every), dtype=np.uint64))
    return Design(target, (len(labels), len(test_labels), 0, 0), units, **options)


def calibration_error(probabilities, truth):
    return score_metrics(probability_statistics(np.log(np.maximum(probabilities, 1e-300)), truth), truth)["ece"]


def split_by_class(units, labels, earlier, groups=()):
    """The holdout of rows whose units and labels are given by name."""
    names, numbers = np.unique(units, return_inverse=True)
    sides = np.array([earlier.get(name, split.UNPLACED) for name in names], int)
    return split.split_by_class(
        numbers, np.array(labels), pa.array(names), sides, np.isin(names, list(groups))
    ).tolist()
