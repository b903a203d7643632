"""The time and memory that the driver needs for a million rows: of Parquet images, and of ready features.

Each command runs in a process of its own, whose peak resident memory the kernel reports. The study of ready features
runs on a private Ray, so that its fits are not counted as the driver's.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import verdict

_ROWS_AT_ONCE, _CLASSES = 10_000, 10
_DRIVER = """
import atexit, re, runpy, sys, time
def report():
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print("\\n", time.process_time(), int(peak) * 1024, file=sys.stderr)
atexit.register(report)
runpy.run_module("libnbl", run_name="__main__")
"""


def write_images(path: Path, count: int) -> None:
    """Write 32 x 32 grey pictures in row groups of 1,000, with no split, so that the plan must make one."""
    random, schema = np.random.default_rng(0), pa.schema({"image": pa.binary(), "label": pa.int64()})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, count))
            images = [b"P5 32 32 255\n" + random.bytes(1024) for _ in rows]
            writer.write_table(pa.table([images, rows % _CLASSES], schema=schema), row_group_size=1000)


def write_features(path: Path, count: int, width: int) -> None:
    random, labels = np.random.default_rng(0), np.arange(count) % _CLASSES
    means = random.normal(0, 2 / width**0.5, (_CLASSES, width)).astype(np.float32)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)})
        for block in np.array_split(labels, 1 + count // _ROWS_AT_ONCE):
            file.write((means[block] + random.standard_normal((len(block), width), np.float32)).data)
    np.savetxt(path.with_suffix(".csv"), labels, "%d", header="label", comments="")


def holds(what: str, *arguments: object, most_seconds: float = np.inf) -> bool:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _DRIVER, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, (cpu, peak) = time.perf_counter() - started, map(float, done.stderr.split()[-2:])
    figures = f"{seconds:.0f} s ({cpu:.0f} s of the driver's CPU) and {peak / 1e6:,.0f} MB (under 1,000)"
    return verdict(f"{what}: {figures}", seconds < most_seconds and peak < 1e9)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--only", choices=["images", "features"])
    given, verdicts = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        if given.only != "features":
            write_images(images := Path(folder, "images.parquet"), given.rows)
            study = [f"--dataset={images}", "--backbone=pixels", f"--out={out}"]
            verdicts += [holds(f"planning {given.rows:,} Parquet images (under 60 s)", "plan", *study, most_seconds=60)]
        if given.only != "images":
            write_features(features := Path(folder, "features.npy"), given.rows, given.width)
            study = [f"--dataset={features}", "--set=heads=nb", "--set=sizes=1000", "--set=seeds=1", f"--out={out}"]
            verdicts += [
                holds(f"planning {given.rows:,} x {given.width:,} features", "plan", *study),
                holds("running a study of them", "run", *study, "--address=local"),
                holds("predicting them", "predict", out, features, f"--output={folder}/labels.csv"),
            ]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
