"""What runs where, without a GPU: on torch's fake CUDA tensors, or with CPU tensors standing in for a GPU's."""

import asyncio
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from support import digit_folder, plan_of, stored_keys
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import libnbl
from libnbl.backbones import BackboneSpec, gpu, resolve_backbone
from libnbl.backbones.encoder import Gpu
from libnbl.backbones.kernels import fast_precisions
from libnbl.backbones.layers import TimmLayers
from libnbl.backbones.outputs import Output
from libnbl.backbones.preprocessing import IMAGENET, stretched
from libnbl.backbones.readout import Readout
from libnbl.backbones.torch_encoder import TorchEncoder
from libnbl.cache.features import FeatureStore
from libnbl.engine import extraction, fits
from libnbl.engine.executor import Allocation, InProcess, Task
from libnbl.errors import InputError
from libnbl.solvers.logistic_path import PLACEMENT

NETWORK = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.Flatten())
"""


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setenv(gpu.STAND_IN, "1")
    gpu.find_gpu.cache_clear()
    yield
    gpu.find_gpu.cache_clear()


@pytest.fixture
def network(tmp_path):
    (tmp_path / "network.py").write_text(NETWORK)
    digit_folder(tmp_path / "photos", stop=12)
    yield {"name": f"python:{tmp_path}/network.py:build", "input_size": 8}
    extraction.unload()


def extraction_of(folder, network):
    return plan_of(out=folder / "out", datasets=[folder / "photos"], backbones=[network]).jobs[0].extraction


def run(folder, network, **options):
    keys = {"datasets": [str(folder / "photos")], "backbones": [network], "heads": ["nb"], "shots": [2], "seeds": 1}
    return libnbl.run(libnbl.Study(**keys), out=folder / "out", **options)


@pytest.mark.parametrize(("precision", "dtype"), [("float32", torch.float32), ("float16", torch.float16)])
def test_a_network_runs_whole_on_fake_cuda_tensors(precision, dtype, monkeypatch):
    def convert_weights(model, convert):
        for layer in model.modules():
            for name, weights in layer.named_parameters(recurse=False):
                setattr(layer, name, torch.nn.Parameter(convert(weights), requires_grad=False))
            for name, values in layer.named_buffers(recurse=False):
                setattr(layer, name, convert(values))
        return model

    # A fake tensor can be neither changed in place nor copied, and autocast first asks for a real card.
    monkeypatch.setattr(torch.nn.Module, "_apply", convert_weights)
    monkeypatch.setattr(FakeTensor, "__deepcopy__", lambda tensor, _: tensor, raising=False)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    backbone = SimpleNamespace(
        preprocessing=stretched(IMAGENET, 32),
        takes_channels_last=True,
        network=lambda: Readout(TimmLayers(timm.create_model("test_resnet", num_classes=0)).eval(), [Output()], 32),
    )
    seen = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder = TorchEncoder(backbone, Gpu("fake", "cuda"))
        for layer in encoder.network.modules():
            if type(layer) is torch.nn.Conv2d:
                layer.register_forward_hook(lambda _, __, made: seen.append((made.device.type, made.dtype)))
        features = encoder.forward(np.zeros((2, 8, 8, 3), np.uint8), precision)  # Small, so it is enlarged there.
    assert (features.device.type, features.dtype, features.shape) == ("cuda", torch.float32, (2, *encoder.widths))
    assert seen[0] == ("cuda", torch.float32)
    assert set(seen[1:]) == {("cuda", dtype)}


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), []), ((7, 5), ["float16"])])
def test_an_old_card_is_offered_no_precision_that_it_lacks(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert fast_precisions("cuda") == expected


def test_a_network_that_fails_on_the_gpu_runs_on_the_cpu(network, monkeypatch):
    backbone = resolve_backbone(BackboneSpec(**network), "native")
    monkeypatch.setenv(gpu.STAND_IN, "1")
    for device, name in (("cpu", "a GPU"), ("meta", "cpu")):  # Nothing can be read back from `meta`.
        monkeypatch.setattr("libnbl.backbones.torch_encoder.find_gpu", lambda device=device: Gpu("a GPU", device))
        assert backbone.load().device_name == name
        assert backbone.load(on_gpu=False).device_name == "cpu"


@pytest.mark.parametrize(("gpus", "device"), [(None, "stand-in GPU"), (0, "cpu")])
def test_a_study_in_this_process_uses_the_local_gpu_unless_told_not_to(gpus, device, network, stand_in, tmp_path):
    run(tmp_path, network, gpus=gpus, progress=False)
    assert extraction_of(tmp_path, network).features[0].cost()["device"] == device


@pytest.mark.skipif(gpu.has_gpu(), reason="needs a machine without a GPU")
def test_a_local_card_that_torch_cannot_use_is_named(monkeypatch):
    assert InProcess(on_gpu=True).current_capacity().notes == ()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # The driver's library lists it all the same.
    capacity = InProcess(on_gpu=True).current_capacity()
    assert capacity.gpus == 0
    assert capacity.notes[0].startswith("The GPU is not used, because torch cannot compute on it: ")


@pytest.mark.parametrize("gpus", [-1, 1.5, 10**6])
def test_an_impossible_number_of_gpus_is_refused(gpus, tmp_path):
    with pytest.raises(InputError, match="--gpus must be a whole number"):
        libnbl.plan(dataset="digits", backbone="pixels", out=tmp_path, gpus=gpus)


@pytest.mark.parametrize(("noise", "is_kept"), [(1e-4, True), (1.0, False)])
def test_a_cpu_carries_on_in_float32_with_features_that_a_gpu_stored_in_float16(
    noise, is_kept, network, tmp_path, monkeypatch
):
    found, precisions = extraction_of(tmp_path, network), set()
    monkeypatch.setattr(TorchEncoder, "fast_precisions", lambda _: [])
    extraction.extract(found.shard(found.missing), "float32", Allocation())
    found.precision = "float32"
    found.read_cache(found.data)
    exact, ids = found.features[0].take(np.arange(36)), found.data.rows["pixels_id"].to_pylist()
    rounded = exact * np.random.default_rng(0).normal(1, noise, exact.shape).astype(np.float32)
    found.stores[0].add("float16", ids[:30], rounded[:30], 0.0, "a GPU")

    forward = TorchEncoder.forward
    monkeypatch.setattr(TorchEncoder, "forward", lambda *given: precisions.add(given[-1]) or forward(*given))
    found.precision = extraction.check_network(found.sample(), "float16", False, Allocation()).precision
    assert found.precision == ("float16" if is_kept else "float32")
    found.read_cache(found.data)
    extraction.extract(found.shard(found.missing), found.precision, Allocation())
    found.read_cache(found.data)
    np.testing.assert_allclose(found.features[0].take(np.arange(36)), exact, rtol=1e-3, atol=1e-5)
    assert precisions == {"float32"}


def test_files_are_read_together_and_a_shard_is_written_while_the_next_runs(network, stand_in, tmp_path, monkeypatch):
    """Each wait here ends only if something else goes on meanwhile."""
    found, forward, add = extraction_of(tmp_path, network), TorchEncoder.forward, FeatureStore.add
    two_reads, is_writing, has_run_again, passes = threading.Barrier(2), threading.Event(), threading.Event(), []

    def read_in_pairs(rows):
        two_reads.wait(30)
        return found.data.source.read_images(rows)

    def wait_for_the_writer(*given):
        if passes:
            assert is_writing.wait(30)
            has_run_again.set()
        passes.append(given)
        return forward(*given)

    def wait_for_the_network(*given):
        is_writing.set()
        assert has_run_again.wait(30)
        add(*given)

    monkeypatch.setattr(TorchEncoder, "forward", wait_for_the_writer)
    monkeypatch.setattr(FeatureStore, "add", wait_for_the_network)
    shards = [replace(found.shard(found.missing[half:32:2]), read_images=read_in_pairs) for half in (0, 1)]
    tasks = [Task("", extraction.extract, (shard, "float32"), wants_gpu=True, overlaps=True) for shard in shards]

    async def both():
        await asyncio.gather(*map(InProcess(on_gpu=True).run, tasks))

    asyncio.run(both())
    assert sorted(stored_keys(tmp_path / "out", "features")) == sorted(found.missing["pixels_id"][:32].to_pylist())


def test_the_search_for_copies_leaves_a_gpu_the_cores_that_it_decodes_on(network, stand_in, tmp_path, monkeypatch):
    async def logged(executor, task, allocation):
        started.append(task.name)
        result = await execute(executor, task, allocation)
        ended.append(task.name)
        assert task.name != "make_thumbnails" or started.count("extract") == ended.count("extract") > 0
        return result

    execute, started, ended = InProcess.execute, [], []
    monkeypatch.setattr(InProcess, "execute", logged)
    assert not run(tmp_path, network, progress=False).problems
    assert "make_thumbnails" in ended


def test_a_fit_that_runs_out_of_gpu_memory_is_done_on_the_cpu(network, stand_in, tmp_path, monkeypatch):
    def move(features, _):
        tried.append(len(features))
        if len(tried) == 1:
            raise torch.OutOfMemoryError
        return torch.tensor(features)

    tried = []
    monkeypatch.setattr(fits, "_LEAST_SECONDS_FOR_A_GPU", 0)
    monkeypatch.setattr(fits, "LEAST_MULTIPLIES_FOR_A_GPU", 0)
    monkeypatch.setattr(gpu, "on_gpu_if_worthwhile", move)
    results = run(tmp_path, network, set={"heads": ["lr"]}, progress=False)
    assert tried
    assert results.problems == []
    assert results.table["converged"].to_pylist() == [True]


class PeakMemory(TorchDispatchMode):
    """Adds up the storage of all live tensors after each operation."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        for tensor in filter(torch.is_tensor, result if isinstance(result, tuple) else [result]):
            self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(("rows", "width", "classes"), [(8000, 256, 4), (4000, 256, 125), (1000, 512, 100)])
def test_the_estimate_of_a_fits_gpu_memory_is_near_its_tensors_peak(rows, width, classes):
    random, y = np.random.default_rng(0), np.arange(rows) % classes
    X = (0.1 * random.normal(size=(classes, width))[y] + random.normal(size=(rows, width)) / 3).astype(np.float32)
    tensor = torch.from_numpy(X)
    earlier = PLACEMENT.set(lambda *_: tensor.clone())
    try:
        with PeakMemory() as memory:
            libnbl.LogisticRegression().fit(X, y)
    finally:
        PLACEMENT.reset(earlier)
    assert 1 <= fits.solver_memory(rows, width, classes) / memory.peak <= 1.5
