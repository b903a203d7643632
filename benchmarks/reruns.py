"""Time a study of 200 ready rows, and reruns with nothing to do, against an earlier checkout of libnbl."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from common import verdict
from PIL import Image

LEAST_SPEED_UP = 3


def timed(tree: Path, folder: Path, arguments: list[str]) -> tuple[float, float]:
    """Run a study with the code in `tree`. Returns the seconds on the clock, and the CPU seconds of all processes."""
    command, env = [sys.executable, "-m", "libnbl", "run", *arguments], os.environ | {"PYTHONPATH": str(tree)}
    started, used = time.perf_counter(), {}
    with psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as driver:
        while True:
            has_ended = driver.status() == psutil.STATUS_ZOMBIE
            for process in (driver, *driver.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    used[process.pid] = sum(process.cpu_times()[:2])
            if has_ended:
                break
            time.sleep(0.05)
        if code := driver.wait():
            sys.exit(f"nbl run failed in {tree} with code {code}")
    return time.perf_counter() - started, sum(used.values())


def write_inputs(folder: Path) -> None:
    random, labels = np.random.default_rng(0), np.arange(200) % 4
    np.savez(folder / "rows.npz", X=random.normal(size=(200, 64)) + 2 * np.eye(4, 64)[labels], y=labels)
    for number, label in enumerate(labels[:40]):
        (path := folder / "images" / str(label) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)).save(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="a checkout of the version to compare with")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="judge by CPU time, as on a busy machine")
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    given, holds = parser.parse_args(), []
    rows, heads = "--dataset=features:rows.npz", "--set=heads=nb,lr"
    images = ["--dataset=images", "--backbone=timm:resnet18.a1_in1k", heads]
    # The arguments of each case, and whether it repeats in one output folder.
    cases = {
        "200 ready rows, heads nb and lr": ([rows, heads], False),
        "200 ready rows, default heads": ([rows], False),
        "rerun on ready rows": ([rows, heads], True),
        "rerun on images with a network": (images, True),
    }
    trees = {"earlier": given.earlier.absolute(), "now": Path(__file__).absolute().parents[1]}
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch))
        timed(trees["now"], folder, [rows, heads, "--out=first"])  # The first run on a machine also fills its cache.
        for name, (arguments, is_rerun) in cases.items():
            if given.only not in name:
                continue
            times = {}
            for side, tree in trees.items():
                outs = [f"--out={name} {side} {0 if is_rerun else each}" for each in range(given.repeats + is_rerun)]
                measured = [timed(tree, folder, [*arguments, out]) for out in outs][is_rerun:]
                times[side] = clock, cpu = [median(column) for column in zip(*measured, strict=True)]
                print(f"{name}, {side}: {clock:.2f} s, {cpu:.2f} s of CPU", flush=True)
            ratio = times["earlier"][given.cpu] / times["now"][given.cpu]
            holds.append(
                verdict(f"{name} is {ratio:.1f}x as fast (at least {LEAST_SPEED_UP}x)", ratio >= LEAST_SPEED_UP)
            )
    return not all(holds)


if __name__ == "__main__":
    sys.exit(main())
