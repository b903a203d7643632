"""Networks on OpenVINO, in float and in int8, against plain torch."""

import json
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
from PIL import Image
from support import digit_folder, offline, run
from test_backbones import backbone, pixels_for, saved

import libnbl
from libnbl.backbones import graph_cache
from libnbl.backbones.backbone import NotConvertible
from libnbl.backbones.network_graph import graph_bytes
from libnbl.backbones.openvino_encoder import calibration_for
from libnbl.backbones.precision import lowest_cosine
from libnbl.backbones.quantisation import calibrate, with_seven_bit_weights
from libnbl.engine import extraction
from libnbl.engine.executor import Allocation
from libnbl.engine.int8_trial import known_verdict
from libnbl.graphs import session

NETWORKS = """
import torch
from torch import nn

def plain():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(256, 48))

class Fragile(nn.Module):
    "Half of its features are noise, and the classes show only in a faint difference that rounding wipes out."

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(192, 24), nn.Linear(48, 48, bias=False)
        self.second.weight.data = torch.eye(48) - torch.eye(48).roll(24, 1).tril()

    def forward(self, images):
        signal = self.first(images.flatten(1))
        noise = torch.sin(40 * signal)
        return self.second(torch.cat([noise, noise + 0.001 * signal], 1))

class Branching(nn.Module):
    def forward(self, images):
        return images.mean(3).flatten(1) if images.sum() > 0 else images.mean(2).flatten(1)

class OneAtATime(nn.Module):
    def forward(self, images):
        return torch.stack([image.mean(2).flatten() for image in images])
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "nets.py").write_text(NETWORKS)
    digit_folder(root / "photos", "abcd", stop=40)
    return root


@pytest.fixture(autouse=True)
def _one_graph_cache(_no_earlier_downloads, project, monkeypatch):
    monkeypatch.setenv("NBL_DOWNLOADS", str(project / "downloads"))
    monkeypatch.setattr("libnbl.backbones.backbone._IMAGES_TO_REPAY_CONVERSION", 0.1)


def network(project, name):
    return {"name": f"python:{project}/nets.py:{name}", "label": name, "input_size": 8, "preprocessing": "whole"}


def study(project, names, out, **keys):
    keys |= {"datasets": [str(project / "photos")], "heads": ["lr"], "seeds": 1, "sizes": [20]}
    backbones = [network(project, name) for name in names]
    return libnbl.run(libnbl.Study(backbones=backbones, **keys), out=out, cache=str(project / "cache"), progress=False)


def matrix(results, name):
    return np.stack(results.features(backbone=name)["features"].to_numpy(zero_copy_only=False))


@pytest.fixture(scope="module")
def vit(project):
    saved("test_vit", project / "vit.pt", img_size=32)
    return backbone("timm:test_vit", checkpoint=project / "vit.pt", input_size=32, pooling=["token", "avg"])


def test_openvino_gives_torchs_features_in_each_precision(vit):
    encoder, pixels = vit.load(on_gpu=False, convert=True), pixels_for(vit)
    exact = vit.load(on_gpu=False)(pixels, "float32")
    assert (encoder.runtime, encoder.widths) == ("OpenVINO", (64, 64))
    for rows in ([2], list(range(6)) * 7):
        np.testing.assert_allclose(encoder(pixels[rows], "float32"), exact[rows], atol=1e-4)
    for precision in ("bfloat16", "mixed"):
        rounded = encoder(pixels, precision)
        assert lowest_cosine(exact, rounded) > 0.999
        assert (np.abs(rounded - exact).max() > 1e-4) == (precision in encoder.fast_precisions())


def test_a_worker_with_a_cached_graph_imports_no_torch_and_reports_to_nobody(vit, tmp_path):
    vit.load(on_gpu=False, convert=True)
    code = f"""
import sys
contacts = []
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        contacts.append(arguments)
        raise OSError
sys.addaudithook(refuse)
import numpy, pickle
from libnbl.graphs import session
backbone, pixels = pickle.loads({pickle.dumps(vit)!r}), numpy.zeros((1, 32, 32, 3), "uint8")
backbone.load(on_gpu=False, convert=True)(pixels, "float32")
session(backbone.graph()).run(None, {{"pixels": pixels}})
print("torch" in sys.modules, contacts)"""
    hidden = ("CI", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "XDG_CACHE_HOME")
    environment = {name: value for name, value in offline(HOME=tmp_path).items() if name not in hidden}
    assert run([sys.executable, "-c", code], env=environment).strip() == "False []"
    assert not list(tmp_path.iterdir())


def test_the_cache_makes_each_entry_once_and_stays_within_its_limit(tmp_path, monkeypatch):
    def make():
        made.append(1)
        time.sleep(0.05)
        return bytes(1000)

    def fail():
        made.append(1)
        raise NotConvertible("no")

    made, folder = [], tmp_path / "graphs"
    monkeypatch.setenv("NBL_DOWNLOADS", str(tmp_path))
    monkeypatch.setattr(graph_cache, "_MOST_BYTES", 2500)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(graph_cache.cached, [make] * 4, "aaaa")) == {bytes(1000)}
    (entry,) = folder.glob("*.zip")
    entry.write_bytes(entry.read_bytes().replace(bytes(100), b"x" * 100, 1))
    assert (graph_cache.cached(make, "a"), len(made)) == (bytes(1000), 2)
    (folder / "mine.zip").write_bytes(bytes(5000))
    for key in "bacab":  # The third entry pushes out the one that was used longest ago.
        graph_cache.cached(make, key)
        time.sleep(0.02)
    assert (len(made), len(list(folder.glob("*.zip")))) == (5, 3)
    for _ in range(2):
        with pytest.raises(NotConvertible, match="no"):
            graph_cache.cached(fail, "d")
    assert len(made) == 6
    monkeypatch.setenv("NBL_DOWNLOADS", str(folder / "mine.zip"))  # Nothing can be written there.
    assert graph_cache.cached(make, "a") == bytes(1000)


def test_a_network_that_does_not_convert_runs_in_torch_and_is_named(project, tmp_path):
    results = study(project, ["Branching", "OneAtATime"], tmp_path)
    (note,) = (note for data in results.record.datasets.values() for note in data.notes if "torch" in note)
    assert note.startswith("Branching runs in plain torch")
    assert matrix(results, "Branching").shape == matrix(results, "OneAtATime").shape == (160, 24)


def test_a_precision_that_passed_only_in_torch_is_checked_again(project, tmp_path):
    keys = {"datasets": [str(project / "photos")], "backbones": [network(project, "Fragile")]}
    shard = libnbl.plan(libnbl.Study(**keys), out=tmp_path).jobs[0].extraction.sample()
    if not shard.backbone.load(on_gpu=False, convert=True).fast_precisions():
        pytest.skip("needs a CPU with bfloat16")
    assert extraction.recheck(shard, "bfloat16", True, Allocation())[0] != "bfloat16"
    assert extraction.recheck(shard, "bfloat16", False, Allocation())[0] == "bfloat16"
    extraction.unload()


def test_a_converted_network_is_reused_only_in_a_precision_that_was_checked_on_it(project, tmp_path):
    keys = {"datasets": [str(project / "photos")], "backbones": [network(project, "plain")]}
    shard = libnbl.plan(libnbl.Study(**keys), out=tmp_path).jobs[0].extraction.sample()
    checked, unchecked = (replace(shard, convert=False, computes_in=each) for each in ("float32", None))
    devices = [
        extraction.check_network(each, "float32", True, Allocation()).device for each in (shard, checked, unchecked)
    ]
    extraction.unload()
    assert devices[0] == devices[1] != devices[2]


def test_both_forms_of_an_int8_graph_are_alike_and_near_float(vit):
    pixels = pixels_for(vit)
    exact, int8 = vit.load(on_gpu=False)(pixels, "float32"), vit.quantised(calibration_for(vit, pixels, 1))
    as_convolutions = onnx.load_from_string(graph_bytes(int8, int8.identity(), as_convolutions=True))
    encoder, mean = int8.load(), exact.mean(0)
    for found in (
        encoder(pixels, "int8"),
        encoder(pixels, "float32"),
        session(as_convolutions).run(None, {"pixels": pixels})[0],
    ):
        assert 0.99 < lowest_cosine(exact - mean, found - mean) < 0.999999
    assert int8.graph().ByteSize() < 0.6 * vit.graph().ByteSize()


def test_a_calibration_has_eight_bit_weights_unless_it_says_otherwise(vit):
    usual = calibrate(vit.graph(), pixels_for(vit), 1)
    for calibration, largest in ((usual, 127), (with_seven_bit_weights(usual), 63)):
        constants = map(onnx.numpy_helper.to_array, vit.quantised(calibration).graph().graph.initializer)
        assert max(np.abs(each).max() for each in constants if each.dtype == np.int8) == largest


def test_int8_is_kept_apart_and_refused_where_it_spoils_the_heads(project, tmp_path):
    names = ["plain", "Fragile"]
    exact = study(project, names, tmp_path / "float", precision="float32")
    results = study(project, names, tmp_path / "int8", precision="int8")
    precisions = {each.backbone: each.precision for each in results.record.feature_sets}
    assert precisions["plain"] == "int8" != precisions["Fragile"]
    notes = " ".join(note for data in results.record.datasets.values() for note in data.notes)
    assert "Fragile is not run in int8, because on 160 labelled images it takes the heads' mean error from" in notes
    assert 0 < np.abs(matrix(results, "plain") - matrix(exact, "plain")).max(axis=1).min() < 0.1

    # A rerun keeps the verdicts. Other images get their own calibration, and so their own features.
    plan = libnbl.plan(results.record.study, out=tmp_path / "int8", cache=str(project / "cache"))
    tried = plan.jobs[0].extraction.data.rows
    assert not plan.has_work
    assert any("Fragile is not run in int8" in note for each in plan.notes.values() for note in each)
    other = str(digit_folder(tmp_path / "other", "abc", start=35, stop=60))
    keys = {"backbones": [network(project, "plain")], "precision": "int8"}
    plan = libnbl.plan(libnbl.Study(datasets=[other], **keys), out=tmp_path / "new", cache=str(project / "cache"))
    assert plan.table["images_cached"].to_pylist() == [0]

    # So does a dataset that has outgrown its trial.
    store, rows = plan.jobs[0].extraction.stores[0], plan.jobs[0].extraction.data.rows
    grown = [pa.concat_tables([tried, *[rows] * count]) for count in (0, 5, 10)]
    assert [bool(known_verdict(store, each)) for each in (rows, *grown)] == [False, True, True, False]

    few = str(digit_folder(tmp_path / "few", stop=6))
    plan = libnbl.plan(libnbl.Study(datasets=[few], **keys), out=tmp_path / "new")
    assert any("at least 20 labelled" in note for note in plan.notes[few])

    probe, files = results.probe(backbone="plain", trust_code=True), sorted(tmp_path.glob("other/*/*"))
    assert len(json.loads(probe.head.about["backbone"]["quantisation"])) == 2
    runtime = onnxruntime.InferenceSession(probe.export(tmp_path / "model.onnx"))
    found = np.stack([runtime.run(None, {"image": np.asarray(Image.open(file).convert("RGB"))})[0] for file in files])
    np.testing.assert_allclose(found[:32].max(1), probe.predict(files[:32])["confidence"], atol=1e-5)
    assert b"QuantizeLinear" in (tmp_path / "model.onnx").read_bytes()

    # Many images run on OpenVINO, whose rounding may move a confidence but not a label.
    labels = probe.predict(files * 4)["label"].to_pylist()
    assert labels == np.take(probe.classes, found.argmax(1)).tolist() * 4
