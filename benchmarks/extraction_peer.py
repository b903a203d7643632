"""Extraction from photos on one thread, in float and in int8, beside OpenVINO fed by a plain loader.

Ours is what a worker runs, in the precision that `auto` picks. The peer is the unchanged network, converted by
OpenVINO itself, in bfloat16 if that passes our check and otherwise in float32. They take turns, and each keeps its best
round. Times are CPU times, and leave out loading and conversion. `int8_error.py` measures what int8 does to the error.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from common import BACKBONES, verdict
from PIL import Image

from libnbl.arrays import Array, Floats
from libnbl.backbones import BackboneSpec, Precision, resolve_backbone
from libnbl.backbones.precision import agrees, first_that_agrees, lowest_cosine
from libnbl.backbones.quantisation import calibrate
from libnbl.decoding import decoded_batches

PEER_BATCH = 8
Extractor = Callable[[list[bytes]], Floats]


def peer(backbone: Any, files: list[bytes]) -> tuple[str, Extractor, Floats]:
    """Return the peer's precision, the peer, and its float32 features of these files."""
    from libnbl.backbones.openvino_encoder import openvino  # With its usage reports switched off.

    steps, core = backbone.preprocessing, openvino.Core()
    prepare = timm.data.create_transform(
        steps.size, interpolation=steps.interpolation, crop_pct=steps.crop_share,
        mean=steps.normalisation[0], std=steps.normalisation[1],
    )  # fmt: skip
    example = torch.zeros(PEER_BATCH, 3, steps.size, steps.size)
    with torch.no_grad():
        model = openvino.convert_model(torch.export.export(backbone.network().layers, (example,)))
    model.reshape(list(example.shape))

    def compiled(precision: str) -> Extractor:
        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
        network = core.compile_model(model, "CPU", options)

        def extract(files: list[bytes]) -> Floats:
            images = torch.stack([prepare(Image.open(BytesIO(file)).convert("RGB")) for file in files])
            return np.concatenate([network(batch.numpy())[0] for batch in images.split(PEER_BATCH)])

        return extract

    exact = (in_float32 := compiled("f32"))(files)
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if has_bfloat16 and agrees(exact, (rounded := compiled("bf16"))(files)):
        return "bfloat16", rounded, exact
    return "float32", in_float32, exact


def ours(backbone: Any, pixels: Array) -> tuple[Precision, Extractor]:
    encoder = backbone.load(on_gpu=False, convert=True)
    encoder.use_threads(1)
    precision = "int8" if backbone.quantisation else first_that_agrees(encoder, pixels, encoder.fast_precisions())

    def extract(files: list[bytes]) -> Floats:
        named = ((str(place), file) for place, file in enumerate(files))
        batches = decoded_batches(named, backbone.preprocessing, encoder.batch_size, 1, {}, keep_small=False)
        return np.concatenate([encoder(batch, precision) for _, batch in batches])

    encoder(pixels[:1], precision)
    return precision, extract


def timed(extract: Extractor, files: list[bytes]) -> tuple[float, Floats]:
    started = time.process_time()
    features = extract(files)
    return len(files) / (time.process_time() - started), features


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--batches", type=int, default=4, help=f"how many batches of {PEER_BATCH} photos to take")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="limit both sides to AVX2, which has no bfloat16")
    given, verdicts = parser.parse_args(), []
    if given.avx2:
        os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", OV_CPU_MAX_ISA="AVX2")
    files = [path.read_bytes() for path in sorted(given.folder.rglob("*.jpg"))[: given.batches * PEER_BATCH]]
    for name in given.backbones:
        backbone = resolve_backbone(BackboneSpec(**BACKBONES[name]), "native").fetched()
        pixels = np.stack([backbone.preprocessing.pixels(Image.open(BytesIO(file)).convert("RGB")) for file in files])
        peers_precision, theirs, exact = peer(backbone, files)
        sides = dict(
            ours(each, pixels) for each in (backbone, backbone.quantised(calibrate(backbone.graph(), pixels, 1)))
        )
        rounds = [[timed(each, files) for each in (theirs, *sides.values())] for _ in range(given.rounds)]
        peers_rate, *rates = np.max([[rate for rate, _ in each] for each in rounds], axis=0)
        for precision, rate, (_, features), needed in zip(sides, rates, rounds[0][1:], (1.0, 1.5), strict=True):
            what = (
                f"{name} in {precision}: {rate:.1f} images/s against {peers_rate:.1f} in {peers_precision}, "
                f"{rate / peers_rate:.2f}x (at least {needed}x); lowest cosine {lowest_cosine(exact, features):.4f}"
            )
            verdicts.append(verdict(what, rate >= needed * peers_rate))
    return not all(verdicts)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
