"""How busy `nbl run` keeps a device, with a stand-in network of fixed latency and a slow disk. It needs no GPU.

The network sleeps, as a process does that waits for its GPU, and each opening of an image takes 2 ms more. Ray is told
of one GPU, so the shards take a GPU's path. The device is busy while the network sleeps, counted from the first shard's
first batch to the last one's last. The network's rates are shares of what this machine's cores can decode.
"""

import argparse
import os
import sys
import tempfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from common import measured_run, verdict
from PIL import Image

from libnbl.backbones import BackboneSpec, resolve_backbone
from libnbl.backbones.torch_encoder import TorchEncoder
from libnbl.decoding import decoded_batches
from libnbl.machine import usable_cores

_SECONDS_PER_READ = 0.002
_CHECKED_IMAGES = 32  # The batches that try the network are no larger.


class StandIn(torch.nn.Module):
    """Takes `1 / rate` seconds an image, and appends the start and end of each batch to `log`."""

    def __init__(self, rate: float, log: str) -> None:
        super().__init__()
        self.rate, self.log = rate, log
        if os.environ.get("CUDA_VISIBLE_DEVICES"):
            sys.addaudithook(_read_slowly)
            # A GPU converts and normalises the batch itself. Here a core would, so it gets only a few of the pixels.
            TorchEncoder._full_size = lambda _, pixels: torch.tensor(pixels[:, ::28, ::28]).permute(0, 3, 1, 2).float()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        started = time.perf_counter()
        time.sleep(len(images) / self.rate)
        if len(images) > _CHECKED_IMAGES:
            with Path(self.log).open("a") as file:
                print(started, started + len(images) / self.rate, file=file)
        return torch.nn.functional.adaptive_avg_pool2d(images, 8).flatten(1)


def _read_slowly(event: str, arguments: tuple) -> None:
    if event == "open" and isinstance(arguments[0], bytes) and arguments[0].endswith(b".jpg"):
        time.sleep(_SECONDS_PER_READ)


def write_photos(folder: Path, count: int) -> list[bytes]:
    """Write JPEGs of ImageNet's usual size. They repeat a few pictures, with a trailer that makes each file unique."""
    random, pictures = np.random.default_rng(0), []
    for _ in range(64):
        noise = Image.fromarray(random.integers(0, 256, (125, 166, 3), np.uint8))
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(file := BytesIO(), "JPEG", quality=85)
        pictures.append(file.getvalue())
    for number in range(count):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 2) / f"{number}.jpg").write_bytes(pictures[number % 64] + str(number).encode())
    return pictures


def decoding_rate(pictures: list[bytes]) -> float:
    """Measure the images a second that all cores decode and resize from memory, with nothing else to do."""
    spec = BackboneSpec(name=f"python:{__file__}:StandIn", arguments={"rate": 1e6, "log": ""})
    preprocessing = resolve_backbone(spec, "native").preprocessing
    named = [(str(number), picture) for number, picture in enumerate(32 * pictures)]
    started = time.perf_counter()
    for _ in decoded_batches(named, preprocessing, 256, usable_cores(), {}, keep_small=False):
        pass
    return len(named) / (time.perf_counter() - started)


def busy_share(folder: Path, rate: float, find_copies: bool) -> float:
    out, log = folder / f"out-{rate}", folder / f"{rate}.log"
    arguments = f'{{ rate = {rate}, log = "{log}" }}'
    network = f'{{ name = "python:{Path(__file__).absolute()}:StandIn", arguments = {arguments} }}'
    photos = f'{{ name = "{folder}/photos", find_copies = {str(find_copies).lower()} }}'
    settings = [
        f"datasets=[{photos}]",
        f"backbones=[{network}]",
        "precision=float32",
        "heads=nb",
        "sizes=20",
        "seeds=1",
    ]
    env = os.environ | {"NBL_STAND_IN_GPU": "1", "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    measured_run(*(f"--set={each}" for each in settings), "--address=local", "--out", out, env=env)
    starts, ends = np.loadtxt(log).T
    return float((ends - starts).sum() / (ends.max() - starts.min()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=12_000)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.25, 0.5, 0.75, 1.0])
    parser.add_argument("--find-copies", action="store_true", help="search for copies too, as a run does by default")
    given, verdicts = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        most = decoding_rate(write_photos(Path(folder, "photos"), given.images))
        print(f"{usable_cores()} cores decode {most:,.0f} images/s")
        for share in given.shares:
            busy = busy_share(Path(folder), round(share * most), given.find_copies)
            what = f"a network of {share * most:,.0f} images/s is busy {busy:.0%} of the time (90%)"
            verdicts.append(verdict(f"{what}; load average {os.getloadavg()[0]:.1f}", busy >= 0.9))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
