"""GPUs that are only declared to Ray. On a node with NBL_STAND_IN_GPU they work, with CPU tensors."""

import signal
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from support import NBL, cache_files, descendants, nbl, offline, require, results, started, stored_keys, wait_for

# It notes each load and each batch of a shard. With the fault "crash", a card crashes in batch 2 and hangs in batch 7.
# With "memory", every logistic fit counts as large, and runs out of memory on a card that has loaded this network.
NETWORK = """
import os, pathlib, time, torch
from libnbl.backbones import gpu
from libnbl.engine import fits

def note(event):
    with pathlib.Path(__file__).with_name("events").open("a+") as file:
        print(event, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES") or "none", file=file)
        file.seek(0)
        return file.read().count(event)

def refuse(*_):
    note("fit")
    raise torch.OutOfMemoryError

class Network(torch.nn.Flatten):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        note("load")
        if fault == "memory":
            fits._LEAST_SECONDS_FOR_A_GPU = fits.LEAST_MULTIPLIES_FOR_A_GPU = 0
            gpu.on_gpu_if_worthwhile = refuse

    def forward(self, images):
        if len(images) > 32 and os.environ.get("CUDA_VISIBLE_DEVICES"):
            count = note("batch")
            if self.fault == "crash" and count == 2:
                os._exit(1)
            if self.fault == "crash" and count == 7:
                time.sleep(1000)
        return super().forward(images[:, :1])
"""


def study(folder, fault="none"):
    (folder / "network.py").write_text(NETWORK)
    (folder / "events").touch()
    network = f'{{ name = "python:{folder}/network.py:Network", input_size = 8, arguments = {{ fault = "{fault}" }} }}'
    settings = [f"backbones=[{network}]", "heads=lr", "sizes=20", "seeds=1"]
    return ["run", "--dataset=digits", *(f"--set={each}" for each in settings), "--out", folder / "out"]


def events(folder, kind):
    """The process and the card of each."""
    return [line.split()[1:] for line in (folder / "events").read_text().splitlines() if line.startswith(kind)]


def devices(out):
    shards = (pq.read_table(path) for path in cache_files(out, "features") if path.parent.name != "auto")
    return {device for shard in shards for device in shard["device"].to_pylist()}


def test_a_card_keeps_its_network_and_a_lost_actor_or_node_costs_only_its_shards(head, tmp_path):
    command = [*NBL, *study(tmp_path, "crash"), "--address", head.address]
    with head.worker(gpus=1, stand_in=True) as node, started(command, tmp_path / "log", env=head.env) as driver:
        wait_for(lambda: len(events(tmp_path, "batch")) == 7, "the seventh batch", driver)
        wait_for(lambda: "stand-in GPU" in devices(tmp_path / "out"), "a stored shard", driver)
        for process in descendants(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert driver.wait(300) == 0, (tmp_path / "log").read_text()
    batches = Counter(process for process, _ in events(tmp_path, "batch"))
    assert list(batches.values()) == [2, 5]
    assert [process for process, card in events(tmp_path, "load") if card == "0"] == list(batches)
    assert devices(tmp_path / "out") == {"stand-in GPU", "cpu"}
    assert len(keys := stored_keys(tmp_path / "out", "features")) == len(set(keys)) == 1797


@pytest.mark.extended
def test_each_card_that_torch_cannot_use_is_named_and_every_cpu_is_used(head, tmp_path):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    with head.worker(gpus=2):
        output = " ".join(nbl(*study(tmp_path), "--address", head.address, env=head.env).split())
    for card in (0, 1):
        assert output.count(f"GPU {card} of node") == 1
    assert "is not used, because torch cannot compute on it" in output
    assert "on 2 CPUs and 0 GPUs" in output
    assert devices(tmp_path / "out") == {"cpu"}


@pytest.mark.extended
def test_an_autoscaler_starts_the_gpus_that_are_asked_for_and_a_fit_that_fails_there_goes_to_a_cpu(tmp_path):
    require("unshare", "ip", root=True)
    count = "import ray; ray.init(); print('GPUs:', ray.cluster_resources()['GPU'])"
    then_count = ["sh", "-c", f'"$@" && "$1" -c "{count}"', "sh"]
    rig = ["bash", Path(__file__).with_name("autoscaler_rig.sh"), tmp_path, sys.executable]
    command = [*rig, *then_count, *NBL, *study(tmp_path, "memory"), "--gpus=2"]
    with started(command, tmp_path / "log", env=offline(NBL_STAND_IN_GPU=1), stop=signal.SIGKILL) as process:
        assert process.wait(300) == 0, (tmp_path / "log").read_text()
    assert "GPUs: 2.0" in (tmp_path / "log").read_text()
    assert devices(tmp_path / "out") == {"stand-in GPU"}
    assert {card for _, card in events(tmp_path, "fit")} == {"0"}
    assert [row["converged"] for row in results(tmp_path / "out")] == [True]
