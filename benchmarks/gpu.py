"""On a GPU: extraction beside a float32 timm `DataLoader` loop, and fits beside scikit-learn on the same tensors.

In those comparisons the images are in memory on both sides. Two studies then time `nbl run` itself: one extracts JPEG
files of ImageNet's usual size, and one fits a large head with and without the GPU.
Without a GPU it runs a small case on the CPU's tensors, which checks the script and measures nothing of a GPU.
"""

import argparse
import os
import sys
import tempfile
import time
from io import BytesIO
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # Before SciPy is imported.

import numpy as np
import pyarrow.parquet as pq
import sklearn
import timm
import torch
from common import BACKBONES, measured_run, repeated, verdict
from overlap import decoding_rate, write_photos
from PIL import Image
from single_fits import made_up, timed
from sklearn.linear_model import LogisticRegression as Peer
from sklearn.preprocessing import minmax_scale
from torch.utils.data import DataLoader

import libnbl
from libnbl import LogisticRegression
from libnbl.backbones import BackboneSpec, resolve_backbone
from libnbl.backbones.precision import first_that_agrees
from libnbl.decoding import decoded_batches, prefetched
from libnbl.machine import usable_cores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THREADS = usable_cores()
PARTS = ("networks", "solver", "files", "fit")


def extracts_faster(name: str, files: list[bytes]) -> bool:
    backbone = resolve_backbone(BackboneSpec(name=name, input_size=224), "native")
    encoder, named = backbone.load(), [(str(place), file) for place, file in enumerate(files)]
    size = {"img_size": 224} if backbone.architecture.startswith("vit") else {}
    model = timm.create_model(backbone.architecture, pretrained=True, num_classes=0, **size).eval().to(DEVICE)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)})
    loader = DataLoader(
        files,
        256,
        num_workers=THREADS,
        multiprocessing_context="fork",  # The other ways would have to pickle the function below.
        persistent_workers=True,
        pin_memory=DEVICE == "cuda",
        collate_fn=lambda batch: torch.stack([prepare(Image.open(BytesIO(file)).convert("RGB")) for file in batch]),
    )
    _, probe = next(decoded_batches(named, backbone.preprocessing, 32, 1, {}, keep_small=encoder.enlarges))
    precision = first_that_agrees(encoder, probe, encoder.fast_precisions())
    for _ in ("warm-up", "measured"):
        started = time.perf_counter()
        batches = decoded_batches(
            named, backbone.preprocessing, encoder.batch_size, THREADS, {}, keep_small=encoder.enlarges
        )
        with prefetched((encoder.stage(pixels) for _, pixels in batches), 2) as staged:
            for pixels in staged:
                encoder(pixels, precision)
        between = time.perf_counter()
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):  # torch's default.
            for images in loader:
                model(images.to(DEVICE, non_blocking=True)).cpu()
        ours, peer = len(files) / (between - started), len(files) / (time.perf_counter() - between)
    return verdict(
        f"{name} in {precision} on {DEVICE}: {ours:,.0f} images/s against {peer:,.0f} (2x)", ours >= 2 * peer
    )


def fits_faster(m: int, n: int, K: int) -> bool:
    features, labels = made_up(m, n, K)
    X, y = (torch.tensor(array, device=DEVICE) for array in (minmax_scale(features), labels))
    LogisticRegression().fit(X[: 5 * K], y[: 5 * K])  # Loads the device's libraries.
    ours = timed(LogisticRegression(), X, y)
    with sklearn.config_context(array_api_dispatch=True):
        peer = timed(Peer(max_iter=1000), X, y)
    return verdict(f"m = {m:,}, n = {n}, K = {K} on {DEVICE}: {ours:.2f} s against {peer:.2f} s (2x)", peer >= 2 * ours)


def time_extraction(name: str, images: int, folder: Path) -> None:
    print(f"{THREADS} cores decode {decoding_rate(write_photos(folder / 'photos', images)):,.0f} JPEG files a second")
    settings = [f'backbones={{ name = "{name}", input_size = 224 }}', "find_copies=false", "heads=nb", "sizes=20"]
    run = measured_run(f"--dataset={folder}/photos", *repeated("--set", settings), f"--out={folder}/extracted")
    (features,) = libnbl.load(folder / "extracted").record.feature_sets
    print(
        f"nbl run extracts {images:,} of them with {name} in {features.precision} on {features.cost.device}: "
        f"{1 / features.cost.seconds_per_image:,.0f} a second while extracting, and {run.seconds:.0f} s in all"
    )


def time_large_fit(m: int, n: int, K: int, folder: Path) -> None:
    X, y = made_up(m * 5 // 4 + K, n, K)
    np.savez(folder / "table.npz", X=X, y=y)
    settings = repeated("--set", ["heads=lr", f"sizes={m}", "seeds=1", "find_copies=false"])
    for gpus in range(1 + (DEVICE == "cuda")):
        out = folder / f"on {gpus}"
        run = measured_run(
            f"--dataset={folder}/table.npz", *settings, f"--gpus={gpus}", "--address=local", "--out", out
        )
        (fit,) = libnbl.load(out).table.to_pylist()
        print(
            f"nbl run --gpus={gpus}, m = {m:,}, n = {n}, K = {K}: the fit takes {fit['fit_seconds']:.1f} s to a log "
            f"loss of {fit['log_loss']:.4f}, and the study {run.seconds:.0f} s"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a Parquet file of CIFAR images in the Hugging Face layout")
    parser.add_argument("--backbones", nargs="+", default=[BACKBONES[name]["name"] for name in ("dinov2", "resnet50")])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given, verdicts = parser.parse_args(), []
    images, rows = (10_000, 50_000) if DEVICE == "cuda" else (8, 2000)
    files = [image["bytes"] for image in pq.read_table(given.file)["img"][:images].to_pylist()]
    if "networks" in given.only:
        verdicts += [extracts_faster(name, files) for name in given.backbones]
    if "solver" in given.only:
        verdicts += [fits_faster(rows, 2048, K) for K in (10, 100)]
    with tempfile.TemporaryDirectory() as scratch:
        if "files" in given.only:
            time_extraction(given.backbones[0], 4 * images, Path(scratch))
        if "fit" in given.only:
            time_large_fit(3 * rows, 1024, 300, Path(scratch))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
