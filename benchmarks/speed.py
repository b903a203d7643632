"""Runs each speed benchmark beside its peer, one after another. `peers.txt` lists what to install first."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from common import measured_run, repeated

from libnbl.engine.on_ray.settings import ALLOCATOR

# Fashion-MNIST at a small input size gives 50,000 real rows of 2,048 features in minutes.
SMALL_RESNET = '{name="resnet", input_size=64}'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="a folder of its images in the Hugging Face layout")
    parser.add_argument("cifar100", type=Path)
    parser.add_argument("--letters", type=Path, help="a folder of the OCR letters, for the chains")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photos, for the comparison with OpenVINO")
    parser.add_argument("--only", nargs="+", help="the names of some scripts, without .py")
    parser.add_argument("--cache", default="runs/benchmarks/cache")
    given = parser.parse_args()
    cifars, cache = [f"parquet:{given.cifar10}", f"parquet:{given.cifar100}"], f"--cache={given.cache}"
    images = min(given.cifar10.glob("train*.parquet"))
    rows = [
        ["fits", *cifars, cache],
        ["fits", "fashion-mnist", f"--backbone={SMALL_RESNET}", cache],
        ["single_fits"],
        *([["chains", given.letters]] if given.letters else []),
        ["extraction", images],
        *([["extraction_peer", given.photos]] if given.photos else []),
        ["whole_study", given.cifar10],
        ["fan_out", cifars[0], cache],
        ["waits"],
        ["commands"],
        ["next_batch"],
        ["large_inputs"],
        ["memory_cap"],
        ["two_nodes"],
        ["sizing"],
        ["overlap"],
        ["gpu", images],
    ]
    rows = [row for row in rows if not given.only or row[0] in given.only]
    # A pinned OpenBLAS kernel can halve every matrix product, for both sides.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    if any(cache in row for row in rows):
        for datasets, backbone in ((cifars, "resnet"), (["fashion-mnist"], SMALL_RESNET)):
            chosen = [*repeated("--dataset", datasets), f"--set=backbones={backbone}", "--set=heads=nb"]
            measured_run("paper", *chosen, "--out=runs/benchmarks/speed", cache, env=environment)
    missed = []
    for name, *arguments in rows:
        print(f"\n{name}", flush=True)
        as_a_worker = ALLOCATOR if name == "extraction_peer" else {}
        script = Path(__file__).with_name(f"{name}.py")
        if subprocess.run([sys.executable, script, *arguments], env=environment | as_a_worker).returncode:
            missed.append(name)
    print(f"\nWith a missed target: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
