"""Time copies, tags, layers, the galleries, `suggest` and `export`, through Python and through the command line.

The images are made up, and come in the usual number and in ten times that. The backbones are tiny, so that the times
are libnbl's own and not a network's. The Python calls are made in a process that has already imported libnbl.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
from common import repeated, verdict
from PIL import Image
from single_fits import made_up

import libnbl
from libnbl.api import redraw_report

CLASSES = 10
PIXELS, LAYERS = "{name='pixels', input_size=8}", "{name='timm:resnet18.a1_in1k', input_size=32, layers=[-2, -1]}"
QUICK = ["heads=nb", "seeds=1", "sizes=100"]


def write_images(count: int, folder: Path) -> None:
    """Write a flat folder of JPEG files, and beside it a table with their classes and one with their tags."""
    values, codes = made_up(count, 8 * 8 * 3, CLASSES)
    (folder / "images").mkdir()
    for row, small in enumerate((40 * values).clip(0, 255).astype(np.uint8).reshape(count, 8, 8, 3)):
        Image.fromarray(small).resize((96, 96)).save(folder / "images" / f"{row}.jpg")
    for name, label in {"classes": "c{0}", "tags": "a{1};b{2}"}.items():
        rows = (f"images/{row}.jpg,{label.format(code, *divmod(code, 3))}" for row, code in enumerate(codes))
        (folder / f"{name}.csv").write_text("\n".join(["path,label", *rows]))


def calls(data: Path, out: Path) -> dict[str, tuple[Callable[[], object], list[str]]]:
    """Give each feature as a Python call and as a command. The last ones use the outputs of the first."""

    def study(name: str, table: str, *settings: str) -> tuple[Callable[[], object], list[str]]:
        dataset, folder, keys = data / f"{table}.csv", out / name, [*QUICK, *settings]
        command = ["run", f"--dataset={dataset}", f"--out={folder}", *repeated("--set", keys)]
        return partial(libnbl.run, dataset=dataset, out=folder, set=keys, progress=False), command

    images, batch, cache, model = data / "images", out / "batch.csv", out / "cache", out / "model.onnx"
    return {
        "a plain study": study("plain", "classes", f"backbones={PIXELS}", "find_copies=false"),
        "with the search for copies": study("copies", "classes", f"backbones={PIXELS}"),
        "with tags": study("tags", "tags", f"backbones={PIXELS}", "find_copies=false", "tag_separator=;"),
        "with two layers of ResNet-18": study("layers", "classes", f"backbones={LAYERS}", "find_copies=false"),
        "the report with its galleries": (
            lambda: redraw_report(libnbl.load(out / "plain")),
            ["report", str(out / "plain")],
        ),
        "suggest": (
            partial(libnbl.suggest, images, batch, backbone="pixels", cache=cache, progress=False),
            ["suggest", f"--dataset={images}", f"--output={batch}", "--backbone=pixels", f"--cache={cache}"],
        ),
        "export of ResNet-18": (
            lambda: libnbl.load(out / "layers").probe().export(model),
            ["export", str(out / "layers"), f"--output={model}"],
        ),
    }


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    with redirect_stdout(StringIO()):
        work()
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500)
    usual, times = parser.parse_args().images, {}
    for count in (usual, 10 * usual):
        with tempfile.TemporaryDirectory() as scratch:
            write_images(count, data := Path(scratch))
            for out in (data / "python", data / "command"):
                out.mkdir()
            for name, (call, _) in calls(data, data / "python").items():
                times.setdefault(name, []).append(seconds(call))
            for name, (_, command) in calls(data, data / "command").items():
                nbl = [sys.executable, "-m", "libnbl", *command]
                times[name].append(seconds(partial(subprocess.run, nbl, stdout=subprocess.DEVNULL, check=True)))
    print(f"Seconds in Python and by command, for {usual:,} images and then for {10 * usual:,}")
    for name, row in times.items():
        print(f"{name:32}", *(f"{each:7.1f}" for each in row))
    growth = max(row[3] / row[1] for row in times.values())
    return not verdict(f"ten times the images take at most {growth:.1f} times as long, of 12", growth <= 12)


if __name__ == "__main__":
    sys.exit(main())
