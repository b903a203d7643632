"""How long the labelling page keeps its user waiting for the next batch, once 10,000 images are extracted.

It starts `nbl label` on made-up images, and answers batch after batch over HTTP as the page does. The wait runs from
saving a batch's last answer to having the next batch with all its pictures. The estimate of the error runs meanwhile.
The time depends on the numbers of rows, features and classes, so a tiny network with a real one's width stands in.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import requests
from common import verdict
from PIL import Image

MOST_SECONDS = 2
NETWORK = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, {width}), torch.nn.Tanh())
"""


def write_images(folder: Path, count: int, classes: int) -> None:
    random = np.random.default_rng(0)
    patterns = random.normal(size=(classes, 16, 16, 3))
    folder.mkdir()
    for number in range(count):
        pixels = 128 + 12 * patterns[number % classes] + 40 * random.normal(size=patterns.shape[1:])
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}-c{number % classes}.png")


def label_batches(url: str, server: psutil.Process, batches: int, pause: float) -> list[float]:
    client = requests.Session()
    client.trust_env = False

    def post(route: str, **body: object) -> dict:
        (reply := client.post(url + route, json=body)).raise_for_status()
        return reply.json()

    while post("sync")["images_to_extract"] or not (questions := post("batch")["questions"]):
        time.sleep(1)
    waits = []
    for _ in range(batches):
        time.sleep(pause)
        changes = [
            {
                "row": each["row"],
                "old": each["answer"],
                "new": {"label": Path(each["name"]).stem.partition("-")[2], "status": "checked"},
            }
            for each in questions
        ]
        started, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
        labelled = post("sync", changes=changes)["labelled"]
        for each in (questions := post("batch")["questions"]):
            client.get(f"{url}image/{each['row']}/small").raise_for_status()
        waits.append(time.perf_counter() - started)
        print(f"{labelled:5} labels: {waits[-1]:.2f} s, {sum(server.cpu_times()[:2]) - cpu:.2f} s of the server's CPU")
    return waits


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"images": 10_000, "width": 512, "classes": 20, "batches": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--pause", type=float, default=3, help="seconds that a batch takes to label")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        write_images(Path(scratch, "photos"), options.images, options.classes)
        Path(scratch, "network.py").write_text(NETWORK.format(width=options.width))
        command = [sys.executable, "-m", "libnbl", "label", "photos", "--port", "0", "--cache", "cache"]
        command += ["--classes", ",".join(f"c{code}" for code in range(options.classes))]
        command += ["--set", 'backbones=[{name = "python:network.py:build", input_size = 16}]']
        with psutil.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
                waits = label_batches(url, server, options.batches, options.pause)
            finally:
                server.terminate()
                server.stdout.read()
    print(f"Median {np.median(waits):.2f} s, longest {max(waits):.2f} s")
    return verdict(f"every batch came within {MOST_SECONDS} s", max(waits) <= MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(not main())
