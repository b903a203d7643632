"""ResNet-50 features through `nbl run`, beside a plain float32 timm loop on the same cores."""

import argparse
import os
import sys
import tempfile
import time
from io import BytesIO
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import timm
import torch
from common import Measured, cached_features, measured_run, verdict
from PIL import Image
from torchvision import transforms

from libnbl.backbones.precision import lowest_cosine
from libnbl.backbones.preprocessing import CLIP
from libnbl.hashing import digest_bytes

PLAIN_BATCH, PLAIN_IMAGES = 32, 320


def plain_loop(contents: list[bytes]) -> tuple[Any, float]:
    """Its features and its images per second, once the model is loaded and warm."""
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0).eval()
    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    prepare = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(*CLIP)])
    with torch.no_grad():
        model(torch.zeros(PLAIN_BATCH, 3, 224, 224))
        started, batches = time.perf_counter(), []
        for start in range(0, len(contents), PLAIN_BATCH):
            images = [Image.open(BytesIO(content)).convert("RGB") for content in contents[start : start + PLAIN_BATCH]]
            batches.append(model(torch.stack([prepare(image) for image in images])))
    return torch.cat(batches).numpy(), len(contents) / (time.perf_counter() - started)


def through_nbl(source: Path, images: int, folder: Path, workers: int) -> tuple[Measured, float]:
    """The whole command, and the images per second between its first shard and its last."""
    folder.mkdir()
    pq.write_table(pq.read_table(source).slice(0, images), folder / "images.parquet")
    study = [
        "paper",
        "--backbone=resnet",
        f"--dataset=parquet:{folder}/images.parquet",
        "--set=heads=nb",
        "--set=seeds=1",
    ]
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": f'{{"CPU": {workers}}}'}
    measured = measured_run(*study, "--out", folder / "out", "--cache", folder / "cache", env=env)
    written = [path.stat().st_mtime for path in folder.glob("cache/features/**/*.parquet")]
    rate = images / (max(written) - min(written))
    print(
        f"nbl run, {images:,} images on {workers} workers: {images / measured.seconds:.1f} images/s in all, "
        f"{rate:.1f} while extracting; worker {max(measured.worker):,.0f} MB, driver {max(measured.driver):,.0f} MB"
    )
    return measured, rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a Parquet file of CIFAR images in the Hugging Face layout")
    parser.add_argument("--images", type=int, default=5000)
    given, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    contents = [image["bytes"] for image in pq.read_table(given.file)["img"][:PLAIN_IMAGES].to_pylist()]
    exact, plain_rate = plain_loop(contents)
    print(f"plain loop, batch {PLAIN_BATCH}, {torch.get_num_threads()} threads: {plain_rate:.1f} images/s")
    with tempfile.TemporaryDirectory() as scratch:
        small, one_worker_rate = through_nbl(given.file, given.images // 10, Path(scratch, "small"), 1)
        large, rate = through_nbl(given.file, given.images, Path(scratch, "large"), cores)
        cached, _ = cached_features(f"parquet:{scratch}/large/images.parquet", "resnet", f"{scratch}/large/cache")
        rows = pc.index_in(pa.array(map(digest_bytes, contents)), cached.data.rows["id"]).to_numpy()
        ours, precision = cached.features.take(rows), cached.provenance["precision"]
    needed = 4 if torch.cpu.get_capabilities().get("avx512_bf16") else 1.7
    ratio, cosine, growth = (
        given.images / large.seconds / plain_rate,
        lowest_cosine(exact, ours),
        max(large.worker) / max(small.worker),
    )
    verdicts = [
        verdict(
            f"the whole command is {ratio:.2f}x the plain loop, in {precision} (at least {needed}x)", ratio >= needed
        ),
        verdict(f"the lowest cosine to the plain loop is {cosine:.6f} (at least 0.999)", cosine >= 0.999),
        verdict(f"ten times the images take {growth:.2f}x the memory in a worker (at most 1.15x)", growth <= 1.15),
        verdict(
            f"{cores} workers are {rate / one_worker_rate:.2f}x one (at least {0.85 * cores}x)",
            rate >= 0.85 * cores * one_worker_rate,
        ),
    ]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
