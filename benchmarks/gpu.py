"""On a GPU: extraction beside a float32 timm `DataLoader` loop, and fits beside scikit-learn on the same tensors.

Without one it runs a small case on the CPU's tensors, which checks the script and measures nothing of a GPU.
The images are in memory on both sides. `overlap.py` times reading and writing too.
"""

import argparse
import os
import sys
import time
from io import BytesIO
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # Before SciPy is imported.

import pyarrow.parquet as pq
import sklearn
import timm
import torch
from common import verdict
from PIL import Image
from single_fits import made_up, timed
from sklearn.linear_model import LogisticRegression as Peer
from sklearn.preprocessing import minmax_scale
from torch.utils.data import DataLoader

from libnbl import LogisticRegression
from libnbl.backbones import BackboneSpec, resolve_backbone
from libnbl.backbones.precision import first_that_agrees
from libnbl.decoding import decoded_batches, prefetched
from libnbl.machine import usable_cores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THREADS = usable_cores()


def extracts_faster(name: str, files: list[bytes]) -> bool:
    backbone = resolve_backbone(BackboneSpec(name=name), "native")
    encoder, named = backbone.load(), [(str(place), file) for place, file in enumerate(files)]
    model = timm.create_model(backbone.architecture, pretrained=True, num_classes=0).eval().to(DEVICE)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    loader = DataLoader(
        files,
        256,
        num_workers=THREADS,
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
    LogisticRegression(0.2).fit(X[: 5 * K], y[: 5 * K])  # Loads the device's libraries.
    ours = timed(LogisticRegression(0.2), X, y)
    with sklearn.config_context(array_api_dispatch=True):
        peer = timed(Peer(C=0.2, max_iter=1000), X, y)
    return verdict(f"m = {m:,}, n = {n}, K = {K} on {DEVICE}: {ours:.2f} s against {peer:.2f} s (2x)", peer >= 2 * ours)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a Parquet file of CIFAR images in the Hugging Face layout")
    images, rows = (10_000, 50_000) if DEVICE == "cuda" else (8, 2000)
    files = [image["bytes"] for image in pq.read_table(parser.parse_args().file)["img"][:images].to_pylist()]
    verdicts = [extracts_faster(name, files) for name in ("resnet", "vit")]
    return not all(verdicts + [fits_faster(rows, 2048, K) for K in (10, 100)])


if __name__ == "__main__":
    sys.exit(main())
