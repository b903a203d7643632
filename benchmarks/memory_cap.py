"""Ready features larger than `--memory`, through nb and lr, beside the same run with no cap.

The features are made up. The memory is the sum of the resident sizes of all the run's processes, 20 times a second.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from common import verdict
from pydantic import ByteSize, TypeAdapter

import libnbl

_ROWS_AT_ONCE = 20_000


def write_table(path: Path, rows: int, width: int, classes: int) -> None:
    """Write an .npz file as `np.savez` would, without ever holding its features."""
    random = np.random.default_rng(0)
    y, means = random.integers(classes, size=rows), 0.3 * random.standard_normal((classes, 64), np.float32)
    mixing = random.standard_normal((64, width), np.float32) / np.sqrt(np.arange(4, 68, dtype=np.float32))[:, None]
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("y.npy", "w") as file:
            np.save(file, y)
        with archive.open("X.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
            for codes in np.split(y, range(_ROWS_AT_ONCE, rows, _ROWS_AT_ONCE)):
                block = (means[codes] + random.standard_normal((len(codes), 64), np.float32)) @ mixing
                block += 3.5 * random.random(block.shape, np.float32) - 1.75
                file.write(np.maximum(block, 0, out=block).data)


def measured(*arguments: object) -> tuple[float, int]:
    """Run `nbl run`, and return its seconds and the most that its processes held together."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "libnbl", "run", *map(str, arguments)], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [run, *run.children(recursive=True)]))
            time.sleep(0.05)
    if run.returncode:
        sys.exit(f"nbl run failed with code {run.returncode}")
    return time.perf_counter() - started, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 1_000_000, "width": 1024, "classes": 10, "seeds": 1, "memory": "3G"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given, runs = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        write_table(table := Path(scratch, "table.npz"), given.rows, given.width, given.classes)
        print(
            f"{given.rows:,} x {given.width:,} features, {table.stat().st_size / 1e9:.1f} GB, {given.classes} classes"
        )
        study = [f"--dataset=features:{table}", "--set=heads=nb,lr", f"--set=seeds={given.seeds}"]
        for name, options in {"capped": [f"--memory={given.memory}"], "uncapped": []}.items():
            seconds, peak = measured(*study, *options, f"--out={scratch}/{name}")
            runs[name] = seconds, peak, np.array(libnbl.load(Path(scratch, name)).table["error"])
            print(f"{name:9} {seconds:6.1f} s, at most {peak / 1e9:.2f} GB", flush=True)
    (seconds, peak, errors), (free_seconds, _, free_errors) = runs.values()
    gap = np.abs(errors - free_errors).max()
    met = [
        verdict(
            f"all processes stay within {given.memory}", peak <= TypeAdapter(ByteSize).validate_python(given.memory)
        ),
        verdict(f"the cap takes {seconds / free_seconds:.2f} times as long, of at most 2", seconds <= 2 * free_seconds),
        verdict(f"the errors differ by at most {100 * gap:.3f} points", gap <= 0.002),
    ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
