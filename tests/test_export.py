"""The exported file, run by ONNX Runtime alone, against Pillow and `Probe.predict`; and the served MLflow model."""

import base64
import json
import os
import sys
import sysconfig
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import requests
import timm
import torch
import transformers
from PIL import Image
from support import correlated, digit_folder, free_port, is_listening, offline, run_on, scene, started, wait_for

import libnbl
from libnbl.backbones import BackboneSpec, resolve_backbone
from libnbl.backbones.preprocessing import IMAGENET, Preprocessing
from libnbl.backbones.resizing_graph import resized
from libnbl.cli import main
from libnbl.errors import InputError
from libnbl.graphs import Graph, session
from libnbl.results import head_graph
from libnbl.tracking.head_model import model_of
from libnbl.tracking.model import write_model

SHAPES = [(1, 1), (1, 700), (900, 2), (20, 45), (48, 48), (54, 54), (300, 200), (151, 400), (401, 100), (1203, 1601)]
BRANCHING = """
import torch
class Net(torch.nn.Module):
    def forward(self, images):
        return images.mean(3).flatten(1) if images.sum() > 0 else images.mean(2).flatten(1)
"""


def exported(probe, path, inputs):
    runtime = onnxruntime.InferenceSession(probe.export(path))
    assert json.loads(runtime.get_modelmeta().custom_metadata_map["classes"]) == probe.classes
    assert [each.name for each in runtime.get_outputs()] == ["probabilities"]
    return np.stack([runtime.run(None, {runtime.get_inputs()[0].name: each})[0] for each in inputs])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    timm.models.save_for_hf(
        timm.create_model("test_vit", depth=2, img_size=32), root / "net", {}, {"depth": 2, "img_size": 32}
    )
    (root / "net.py").write_text(BRANCHING)
    backbones = [
        {"name": "pixels", "input_size": 8},
        {"name": f"timm:local-dir:{root}/net", "label": "vit", "input_size": 32, "layers": [[0, 1]], "pooling": "max"},
        {"name": f"python:{root}/net.py:Net", "label": "branching", "input_size": 8},
    ]
    study = libnbl.Study(
        datasets=[str(digit_folder(root / "known"))], backbones=backbones, heads=["lr"], seeds=1, sizes=[9]
    )
    new = sorted(digit_folder(root / "new", start=100, stop=110).glob("*/*"))
    return libnbl.run(study, out=root / "out", progress=False), new


@pytest.mark.parametrize(
    ("mode", "interpolation", "crop_share"),
    [("center", name, 0.875) for name in ("bicubic", "bilinear", "lanczos", "hamming", "box", "nearest")]
    + [("squash", "bicubic", 1), ("squash", "bilinear", 0.9), ("border", "bicubic", 0.9), ("center", "bicubic", 1.15)],
)
def test_resizing_gives_pillows_bytes(mode, interpolation, crop_share):
    steps, image = Preprocessing(IMAGENET, 48, crop_share, mode, interpolation), Graph().value("image")
    pixels = resized(image, steps)
    runtime, random = (
        session(image.graph.model(image.typed(np.uint8), pixels.typed(np.uint8)), 1),
        np.random.default_rng(0),
    )
    for shape in SHAPES:
        noise = random.integers(0, 256, (*shape, 3), np.uint8)
        differs = runtime.run(None, {"image": noise})[0] != steps.pixels(Image.fromarray(noise))
        # These two jump at a pixel's edge, where the last bit of a coordinate decides.
        assert differs.mean() <= (0.05 if interpolation in ("box", "nearest") else 0), shape


@pytest.mark.parametrize("backbone", ["pixels", "vit layers 0,1"])
def test_the_file_gives_predicts_labels_and_confidences(backbone, photos, tmp_path):
    results, new = photos
    probe, images = results.probe(backbone=backbone), [np.asarray(Image.open(file).convert("RGB")) for file in new]
    found, expected = exported(probe, tmp_path / "model.onnx", images), probe.predict(new)
    assert np.take(probe.classes, found.argmax(1)).tolist() == expected["label"].to_pylist()
    np.testing.assert_allclose(found.max(1), expected["confidence"], atol=1e-4 if backbone == "pixels" else 0.02)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_the_other_providers_convert(tmp_path):
    import open_clip

    tower = {"image_size": 32, "layers": 2, "width": 16, "head_width": 8, "patch_size": 8}
    config = {"embed_dim": 16, "vision_cfg": tower, "text_cfg": {"vocab_size": 9, "width": 8, "heads": 1, "layers": 1}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.save(open_clip.CLIP(**config).state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(tmp_path / "hf")
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path / "hf")
    for spec in (
        BackboneSpec(name=f"open_clip:local-dir:{tmp_path}", layers=[0]),
        BackboneSpec(name=f"hf:{tmp_path}/hf", pooling=["default", "token+avg"]),
    ):
        backbone = resolve_backbone(spec, "native")
        pixels = np.stack([backbone.preprocessing.pixels(scene(seed=seed)) for seed in range(3)])
        (found,) = session(backbone.graph(), 1).run(None, {"pixels": pixels})
        np.testing.assert_allclose(found, backbone.load(on_gpu=False)(pixels, "float32"), atol=1e-4)


@pytest.mark.parametrize("shares", [(0.85, 0.15), (0.6, 0.25, 0.1, 0.05)])
def test_every_kind_of_head_keeps_its_choice_first(shares, tmp_path):
    (X, y), new = correlated(300, 0, shares), correlated(300, 1, shares)[0].astype(np.float32)
    heads = ["nb", "lda", "knn", {"name": "nb", "label": "binary", "distribution": "bernoulli"}]
    results = run_on(tmp_path, {"train": {"X": X, "y": y}}, heads=heads, metric="balanced_error")
    overruled = 0
    for probe in (results.probe(head=name) for name in ("nb", "lda", "knn", "binary")):
        heads = probe.head, replace(probe.head, calibration=None)  # Version 0.1 saved no calibration.
        for probe.head in heads:
            found, (choices, calibrated) = exported(probe, tmp_path / "model.onnx", new), probe.head.predict(new)
            is_likeliest = calibrated.argmax(1) == choices
            np.testing.assert_array_equal(found.argmax(1), choices)
            np.testing.assert_allclose(found[is_likeliest], calibrated[is_likeliest], atol=1e-3)
            np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)
            overruled += (~is_likeliest).sum()
    assert overruled > 10


def test_tags(tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 6)).astype(np.float32)
    table = pd.DataFrame(X[:200], columns=list("fedcba")).assign(rust=X[:200, 0] > 0.5, miner=X[:200, 1] > X[:200, 2])
    table.astype({"rust": int, "miner": int}).to_csv(tmp_path / "rows.csv", index=False)
    dataset = {"name": f"features:{tmp_path}/rows.csv", "label_column": ["rust", "miner"]}
    study = libnbl.Study(datasets=[dataset], heads=["lr", "knn"], seeds=1, sizes=[50])
    results = libnbl.run(study, out=tmp_path / "out", progress=False)
    for probe in (results.probe(head="lr"), results.probe(head="knn")):
        found, (flags, calibrated) = exported(probe, tmp_path / "model.onnx", X[200:]), probe.head.predict(X[200:])
        np.testing.assert_array_equal(found > 0.5, flags)
        np.testing.assert_allclose(found, calibrated, atol=1e-4)


def test_only_its_own_file_is_replaced(photos, tmp_path, capsys):
    command = ["export", str(photos[0].folder), "--backbone", "pixels", "--output", str(tmp_path / "model.onnx")]
    assert main(command) == main(command) == 0
    (tmp_path / "model.onnx").write_text("mine")
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_what_cannot_be_exported_gets_one_line_and_no_file(photos, tmp_path, monkeypatch, capfd):
    results, path = photos[0], tmp_path / "output" / "model.onnx"
    assert main(["export", str(results.folder), "--backbone", "branching", "--trust-code", "--output", str(path)]) == 2
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert "does not convert to ONNX" in line

    deep = results.probe(backbone="pixels")
    deep.head.about["backbone"]["rendering"]["intensity_range"] = [0, 4095]
    with pytest.raises(InputError, match="takes 8-bit RGB"):
        deep.export(path)
    monkeypatch.setattr(head_graph, "_linear", lambda row, scorer: row.graph.constant([0.0, 0.0, 0.0]))
    with pytest.raises(InputError, match="other probabilities"):
        results.probe(backbone="pixels").export(path)
    monkeypatch.setattr(Preprocessing, "pixels", lambda self, image: np.asarray(image.rotate(180).resize((8, 8))))
    with pytest.raises(InputError, match="other features"):
        results.probe(backbone="pixels").export(path)
    assert not list(path.parent.iterdir())


def test_the_mlflow_model_is_served_and_takes_image_bytes(photos, tmp_path):
    (results, new), port = photos, free_port()
    (entry,) = (each for each in results.record.saved_heads if each.backbone == "pixels")
    (model := tmp_path / "model").mkdir()
    write_model(model_of(results.folder / entry.file), model)
    assert "libnbl==" in (model / "requirements.txt").read_text()
    images = [base64.b64encode(file.read_bytes()).decode() for file in new]
    expected = results.probe(backbone="pixels").predict(new).to_pylist()
    serve = ["models", "serve", "-m", model, "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    env = offline(PATH=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))  # MLflow runs `uvicorn`.
    with started([sys.executable, "-m", "mlflow", *serve], tmp_path / "log", cwd=tmp_path, env=env) as server:
        wait_for(lambda: is_listening(port), "the server", server)
        url = f"http://127.0.0.1:{port}/invocations"
        for request in (
            {"inputs": images},
            {"dataframe_records": [{"image": image} for image in images]},
            {"dataframe_split": {"columns": ["image"], "data": [[image] for image in images]}},
        ):
            assert requests.post(url, json=request).json() == {"predictions": expected}
        for request in ({"inputs": [str(new[0])]}, {"inputs": [{"path": str(new[0])}]}):
            assert not requests.post(url, json=request).ok


def test_the_signature_lets_rows_of_features_through(tmp_path):
    import mlflow.pyfunc

    X, y = correlated(100, 0)
    results = run_on(tmp_path, {"train": {"X": X, "y": y}})
    (folder,) = results.folder.glob("artifacts/*/artifacts/model")
    model = mlflow.pyfunc.load_model(str(folder))
    assert model.metadata.get_output_schema().input_names() == ["label", "confidence"]
    for rows in (X, X.astype(np.float32), X.astype(int), X.tolist()):
        assert model.predict(rows).label.tolist() == results.probe().predict(rows)["label"].to_pylist()
